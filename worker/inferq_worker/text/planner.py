"""From a text job's request to its answers, ready for the scheduler."""

import hashlib
import secrets
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.metadata import version

from inferq_shared.errors import InferqError
from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, TextRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.text.answers import Answers
from inferq_worker.text.decoding.choices import Chooser, Rounds
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.defaults import Defaults
from inferq_worker.text.discovery.template import TemplateRefusal
from inferq_worker.text.model import TextModel
from inferq_worker.text.prompts.fitting import Prompt
from inferq_worker.text.prompts.prompt import PromptFormat
from inferq_worker.text.rules.lark import Inexpressible
from inferq_worker.text.shapes import Shape, Shapes

# The prompt's tokens stand for the first three, and the rest cannot change an answer.
_NOT_IN_KEY = {"messages", "prompt", "model", "stream", "stream_options", "cache"}


class Planner:
    """Any thread may call it."""

    def __init__(self, model: TextModel, settings: ModelSettings, allowed_networks: Collection[Network]) -> None:
        self._model = model
        self._format = PromptFormat(model, settings, allowed_networks)
        self._answer_format = self._format.chat.answer
        self._chooser = Chooser(self._format.markers, self._answer_format, model.engine.context_tokens)
        self._defaults = Defaults({**model.defaults, **settings.defaults})
        turn_stops = self._defaults.example.stop
        self._shapes = Shapes(self._format.chat, self._format.markers, turn_stops)
        numerics = (settings.engine, settings.dtype, settings.int8, settings.load_in_4bit, settings.strategy)
        parsing = (turn_stops, self._answer_format, model.response_template)
        self._identity = repr((version("inferq"), model.weights_id, model.engine.context_tokens, numerics, parsing))

    def plan(self, job: Job, body: Json) -> Answers:
        request = self._defaults.request_of(job, body)
        if not all(0 <= token < len(self._model.vocabulary.pieces) for token in request.logit_bias):
            last = len(self._model.vocabulary.pieces) - 1
            raise InferqError(f"logit_bias: token ids run from 0 to {last}", param="logit_bias")
        prompts, shape = self._prompts(job, request)
        sequences = [s for n, prompt in enumerate(prompts) for s in self._sequences(job, request, prompt, n, shape)]
        rounds = [self._rounds(request, shape, sequence) for sequence in sequences]
        reusable = request.is_reusable and bool(self._model.weights_id)
        fingerprint = self._fingerprint(job, request, prompts)
        # Without its prompts, which may hold megabytes of pictures.
        options = request.model_copy(
            update=dict.fromkeys(type(request).model_fields.keys() & {"messages", "prompt"}, ())
        )
        return Answers(
            job,
            options,
            sequences,
            rounds,
            # A search among choices starts again with each attempt.
            secrets.token_hex() if request.choice_probabilities else fingerprint,
            answer_key=fingerprint if reusable else None,
            truncated=prompts[0].truncated,
        )

    def _prompts(self, job: Job, request: ChatRequest | CompletionRequest) -> tuple[list[Prompt], Shape]:
        """With the model's own format for calls, unless its template or a grammar cannot take the request's."""
        needed = self._chooser.longest(request.choices) if request.choice_probabilities else 1

        def prepare(stand_in: bool) -> tuple[list[Prompt], Shape]:
            prompts = self._format.prompts(request, job.owner, needed, self._wanted_room(request, needed), stand_in)
            return prompts, self._shapes.of(request, prompts[0].ending, job.owner, stand_in)

        try:
            return prepare(stand_in=False)
        except Inexpressible:
            return prepare(stand_in=True)
        except TemplateRefusal:
            if isinstance(request, ChatRequest) and (request.tools or any(m.tool_calls for m in request.messages)):
                with suppress(TemplateRefusal):
                    return prepare(stand_in=True)
            raise

    def _wanted_room(self, request: TextRequest, needed: int) -> int:
        """The tokens that truncating a prompt leaves for the answer."""
        if request.choice_probabilities and not self._answer_format.reasoning:
            return needed
        quarter = self._model.engine.context_tokens // 4
        return max(needed, min(request.max_tokens or quarter, quarter))

    def _rounds(self, request: TextRequest, shape: Shape, sequence: Sequence) -> Rounds:
        if not request.choice_probabilities:
            return iter([[sequence]])
        padded = isinstance(request, ChatRequest) and self._model.vocabulary.pads_first_word
        return self._chooser.rounds(sequence, request.choices, shape.start, padded)

    def _sequences(
        self, job: Job, request: TextRequest, prompt: Prompt, place: int, shape: Shape
    ) -> Iterator[Sequence]:
        """The choices of the request's prompt at this place."""
        for index in range(place * request.n, (place + 1) * request.n):
            yield Sequence(
                self._model,
                request,
                prompt.tokens,
                job.priority,
                index=index,
                owner=job.owner,
                tiles=prompt.tiles,
                output=shape.new_output(),
                grammar=shape.new_grammar(),
                only_reasons=request.choice_probabilities,
                visible_controls=shape.visible_controls,
                end_tokens=shape.end_tokens,
            )

    def _fingerprint(self, job: Job, request: TextRequest, prompts: list[Prompt]) -> str:
        facts = (
            job.owner,
            self._identity,
            request.model_dump_json(exclude=_NOT_IN_KEY),
            [(p.tokens, p.truncated) for p in prompts],
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()
