"""One answer's tokens on their way through the scheduler."""

import copy
from collections.abc import Callable, Collection, Iterable

import numpy as np

from inferq_shared.protocol.fair_share import Flow
from inferq_shared.protocol.jobs import DEFAULT_OWNER, Json
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, TextRequest
from inferq_worker.text.decoding.grammar import Grammar
from inferq_worker.text.decoding.logprobs import Logprobs
from inferq_worker.text.decoding.penalties import Penalties
from inferq_worker.text.decoding.sampler import Sampler
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.model import Logits, TextModel
from inferq_worker.text.output.parser import Output
from inferq_worker.text.picture import Tile
from inferq_worker.text.shortlist import Shortlist


class Sequence(Scheduled):
    def __init__(
        self,
        model: TextModel,
        request: TextRequest,
        prompt: list[int],
        priority: int = 0,
        *,
        index: int = 0,
        owner: str = DEFAULT_OWNER,
        tiles: dict[int, Tile] | None = None,
        output: Output | None = None,
        grammar: Grammar | None = None,
        visible_controls: Collection[int] = (),
        end_tokens: Collection[int] | None = None,
        only_reasons: bool = False,
        echoed_chars: int = 0,
    ) -> None:
        context = model.engine.context_tokens
        max_length = context if request.max_tokens is None else min(len(prompt) + request.max_tokens, context)
        super().__init__(prompt, tiles or {}, Flow(priority, owner), max_length, greedy=not request.temperature)
        # Its place among the job's choices.
        self.index = index
        self.reasoning_tokens = 0
        # Not yet taken by the runner.
        self.deltas: list[Json] = []
        self.finish_reason: str | None = None
        # An earlier attempt has sent its beginning.
        self.resumed = False
        # With `only_reasons`, it stops without ending where its grammar does, and `conclude` adds the answer.
        self._only_reasons = only_reasons
        self._reasoned = False

        chat = isinstance(request, ChatRequest)
        opens_turn = isinstance(request, ChatRequest) and not request.continue_final_message
        self._vocabulary = model.vocabulary
        self._end_tokens = () if request.ignore_eos else end_tokens or model.vocabulary.end_tokens
        if request.stop_token_ids:
            self._end_tokens = {*self._end_tokens, *request.stop_token_ids}
        self._min_tokens = request.min_tokens
        # lm-evaluation-harness drops an echo's last log probability as that of the one new token, whichever it is.
        self._reports_end = isinstance(request, CompletionRequest) and request.echo
        self._visible_controls = visible_controls
        # The answer's first word comes with a space to drop.
        self.padded = opens_turn and model.vocabulary.pads_first_word
        self._output = output or Output()
        self._grammar = grammar
        self._penalties = Penalties(request, len(prompt), self._end_tokens) if Penalties.wanted(request) else None
        self._sampler = Sampler(request, index)
        self.seeded = request.seed is not None and bool(self._sampler.temperature)
        self._logprobs = (
            None
            if request.alternatives is None
            else Logprobs(model.vocabulary, request.alternatives, chat, echoed_chars)
        )

    @property
    def answer_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def stopped(self) -> bool:
        return self.ended or self._reasoned

    @property
    def temperature(self) -> float:
        return self._sampler.temperature

    def predictor(self) -> Callable[[Logits], int]:
        # With the same random numbers, two models that roughly agree pick the same token.
        return copy.deepcopy(self._sampler).pick

    def advance(self, logits: Logits | Shortlist) -> None:
        """Add a sampled token to the answer, and those that the grammar forces after it."""
        if isinstance(logits, Shortlist) and (token := self._pick_shortlisted(logits)) is not None:
            self._append(token)
        else:
            row = logits.whole() if isinstance(logits, Shortlist) else logits
            token = self._sampler.pick(self._adjusted(row.copy()) if self._grammar or self._penalties else row)
            self._append(token, self._logprobs.of(token, row) if self._logprobs else None)
        # A forced token has no logits to report.
        if self._grammar and not self._logprobs and not self.stopped:
            self.force(self._grammar.forced())

    def force(self, tokens: Iterable[int]) -> None:
        """Add tokens that need no logits."""
        for token in tokens:
            if not self.stopped:
                self._sampler.skip()
                self._append(token)

    def conclude(self, answers: list[list[int]], log_probabilities: Logits) -> None:
        """End with one of these answers. It is whole, whatever `max_tokens` is."""
        self._grammar, self._reasoned = None, False
        tokens = answers[self._sampler.pick(log_probabilities)]
        self.max_length = len(self.tokens) + len(tokens)
        for count, token in enumerate(tokens, 1):
            if not self.ended:
                self._append(token, last=count == len(tokens))
        self.finish_reason = self.finish_reason or "stop"

    def resume(self, tokens: Iterable[int]) -> None:
        """Add tokens that an earlier attempt has sent."""
        start, self.resumed = len(self.tokens), True
        self.force(tokens)
        self.deltas.clear()
        if self._logprobs:
            self._logprobs.skip(self.tokens[start:])

    def _pick_shortlisted(self, row: Shortlist) -> int | None:
        adjusts = self._grammar or self._penalties
        if (
            self._logprobs
            or (self._penalties and not self._penalties.only_lowers)
            or (adjusts and self._sampler.needs_total)
        ):
            return None
        scores = self._adjusted(row.spread())[row.tokens] if adjusts else row.logits
        return self._sampler.pick_shortlisted(row, scores)

    def _adjusted(self, scores: Logits) -> Logits:
        """In place."""
        if self._grammar:
            np.putmask(scores, self._grammar.forbidden(len(scores)), -np.inf)
        if self._penalties:
            self._penalties.apply(scores, self.tokens)
        return scores

    def _append(self, token: int, logprobs: Json | None = None, last: bool = False) -> None:
        self.tokens.append(token)
        at_end = token in self._end_tokens
        piece = b"" if at_end else self._piece(token)
        if self._grammar and not at_end:
            self._grammar.accept(token)
        complete = last or at_end or bool(self._grammar and self._grammar.finished)
        if self._only_reasons and complete and not last and not at_end:
            complete, self._reasoned = False, True
        at_limit = len(self.tokens) >= self.max_length
        if self._min_tokens:
            self._output.suspend_stops(self.answer_tokens <= self._min_tokens)
        was_reasoning = self._output.reasoning
        deltas = self._output.push(piece, last=complete or at_limit)
        self.reasoning_tokens += was_reasoning or self._output.reasoning
        if logprobs and (not at_end or self._reports_end):
            deltas = deltas or [{}]
            deltas[0]["logprobs"] = logprobs
        self.deltas += deltas
        if complete or self._output.stopped:
            self.finish_reason = "tool_calls" if self._output.called else "stop"
        elif at_limit:
            self.finish_reason = "length"

    def _piece(self, token: int) -> bytes:
        pieces = self._vocabulary.pieces
        # A model may have more rows of logits than its vocabulary has tokens.
        if token >= len(pieces) or (token in self._vocabulary.controls and token not in self._visible_controls):
            return b""
        first = len(self.tokens) == self.prompt_tokens + 1
        return pieces[token].removeprefix(b" ") if first and self.padded else pieces[token]
