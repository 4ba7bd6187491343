"""From a text job's request to its answers, ready for the scheduler."""

import hashlib
import secrets
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from importlib.metadata import version

from inferq_shared.errors import InferqError
from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import text_kind
from inferq_shared.protocol.text.constraints import is_exact
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, TextRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.text.answers import Answers
from inferq_worker.text.decoding.choices import Chooser, Rounds
from inferq_worker.text.decoding.echo import echoed_text, reporting_prompt
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.defaults import Defaults
from inferq_worker.text.discovery.template import TemplateRefusal
from inferq_worker.text.model import TextModel
from inferq_worker.text.output.validation import promises_of
from inferq_worker.text.prompts.fitting import Prompt, room_to_leave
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
        self._require_known_tokens(request)
        # What outlives planning is without the prompts, which may hold megabytes of pictures.
        dropped = type(request).model_fields.keys() & {"messages", "prompt"}
        options = request.model_copy(update=dict.fromkeys(dropped, ()))
        prompts, shape = self._prompts(job, request, options)
        echoed_tokens = 0
        if isinstance(request, CompletionRequest) and request.reports_prompt:
            echoed_tokens = request.n * sum(len(prompt.tokens) for prompt in prompts)
            text_kind(job.kind).require_room(request, echoed_tokens)
        echoes = self._echoes(request, prompts)
        start_answer = partial(self._answer, job, prompts, echoes, shape)
        started = [start_answer(options, index) for index in range(request.n * len(prompts))]
        promises = promises_of(request)
        reusable = request.is_reusable and bool(self._model.weights_id)
        fingerprint = self._fingerprint(job, request, prompts, echoes)
        return Answers(
            job,
            options,
            [sequence for sequence, _ in started],
            [rounds for _, rounds in started],
            # A search among choices starts again with each attempt.
            secrets.token_hex() if request.choice_probabilities else fingerprint,
            answer_key=fingerprint if reusable else None,
            truncated=any(prompt.truncated for prompt in prompts),
            promises=promises,
            # An answer that may have to be sampled again is kept from subscribers until it has been checked.
            streams=request.stream or not promises or is_exact(request),
            start_answer=start_answer,
            result_tokens=echoed_tokens,
        )

    def _require_known_tokens(self, request: TextRequest) -> None:
        size = len(self._model.vocabulary.pieces)
        for param, tokens in {"logit_bias": list(request.logit_bias), "stop_token_ids": request.stop_token_ids}.items():
            if not all(0 <= token < size for token in tokens):
                raise InferqError(f"{param}: token ids run from 0 to {size - 1}", param=param)

    def _prompts(
        self, job: Job, request: ChatRequest | CompletionRequest, options: TextRequest
    ) -> tuple[list[Prompt], Shape]:
        """With the model's own format for calls, unless its template or a grammar cannot take the request's."""
        needed = 0 if request.max_tokens == 0 else 1
        if request.choice_probabilities:
            needed = self._chooser.longest(request.choices)

        def prepare(stand_in: bool) -> tuple[list[Prompt], Shape]:
            prompts = self._format.prompts(request, job.owner, needed, self._wanted_room(request, needed), stand_in)
            return prompts, self._shapes.of(options, prompts[0].ending, job.owner, stand_in)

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
        return max(needed, room_to_leave(request.max_tokens, self._model.engine.context_tokens))

    def _echoes(self, request: TextRequest, prompts: list[Prompt]) -> list[str]:
        """The text that each prompt's answers begin with."""
        if not isinstance(request, CompletionRequest) or not request.echo:
            return [""] * len(prompts)
        return [
            given
            if isinstance(given, str) and not prompt.truncated
            else echoed_text(self._model.vocabulary, prompt.tokens)
            for given, prompt in zip(request.prompt, prompts, strict=True)
        ]

    def _answer(
        self, job: Job, prompts: list[Prompt], echoes: list[str], shape: Shape, request: TextRequest, index: int
    ) -> tuple[Sequence, Rounds]:
        """The choice at this index, and what the scheduler is to run for it."""
        prompt, echo = prompts[index // request.n], echoes[index // request.n]
        sequence = Sequence(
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
            echoed_chars=len(echo),
        )
        rounds: Rounds = iter([[sequence]])
        if request.choice_probabilities:
            rounds = self._chooser.rounds(sequence, request.choices, shape.start)
        if isinstance(request, CompletionRequest) and request.reports_prompt:
            rounds = reporting_prompt(sequence, request, echo, self._model.vocabulary, rounds)
        return sequence, rounds

    def _fingerprint(self, job: Job, request: TextRequest, prompts: list[Prompt], echoes: list[str]) -> str:
        facts = (
            job.owner,
            self._identity,
            request.model_dump_json(exclude=_NOT_IN_KEY),
            [(p.tokens, p.truncated) for p in prompts],
            echoes,
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()
