"""One job's tokens on their way through the scheduler."""

from inferq_shared.errors import InferqError
from inferq_shared.requests import ChatRequest, Request
from inferq_shared.results import Answer
from inferq_worker.engines.base import Logits, TextModel
from inferq_worker.text.output import Output
from inferq_worker.text.sampler import Sampler
from inferq_worker.vision.picture import Tile


class Sequence:
    def __init__(self, model: TextModel, request: Request, prompt: list[int], priority: int = 0) -> None:
        self.priority = priority
        # The prompt, then the answer so far.
        self.tokens = list(prompt)
        self.prompt_tokens = len(prompt)
        context = model.engine.context_tokens
        self.max_length = min(len(prompt) + (request.token_limit or context), context)
        self.tiles: dict[int, Tile] = {}
        self.text = ""
        self.finish_reason: str | None = None
        self.error: InferqError | None = None

        # The scheduler's bookkeeping.
        self.arrival = 0
        self.slot = -1
        self.computed = 0
        # Lengths at which to keep a copy of the slot, on an engine that cannot rewind to them.
        self.snapshots: set[int] = set()
        self.cached_tokens = 0
        self.started_at: float | None = None

        self._vocabulary = model.vocabulary
        self._starts_message = isinstance(request, ChatRequest)
        self._sampler = Sampler(request)
        self._output = Output(request.stop)

    @property
    def order(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    def advance(self, logits: Logits) -> None:
        """Add one token to the answer."""
        token = self._sampler.pick(logits)
        first = self._starts_message and len(self.tokens) == self.prompt_tokens
        self.tokens.append(token)
        at_end = token in self._vocabulary.end_tokens
        at_limit = len(self.tokens) >= self.max_length
        silent = at_end or token in self._vocabulary.controls or token >= len(self._vocabulary.pieces)
        piece = b"" if silent else self._vocabulary.pieces[token]
        if first and self._vocabulary.pads_first_word:
            piece = piece.removeprefix(b" ")
        self.text += self._output.push(piece, last=at_end or at_limit)
        if at_end or self._output.stopped:
            self.finish_reason = "stop"
        elif at_limit:
            self.finish_reason = "length"

    def answer(self) -> Answer:
        assert self.finish_reason
        completion_tokens = len(self.tokens) - self.prompt_tokens
        return Answer(self.text, self.finish_reason, self.prompt_tokens, self.cached_tokens, completion_tokens)
