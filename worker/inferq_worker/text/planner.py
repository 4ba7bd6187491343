"""From a text job's request to its answers, ready for the scheduler."""

import hashlib
import secrets
from collections.abc import Collection, Iterator
from importlib.metadata import version

from inferq_shared.errors import InferqError
from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import CHAT, KINDS
from inferq_shared.protocol.text.constraints import content_rule
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, TextRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.text.answers import Answers
from inferq_worker.text.decoding.choices import Chooser, Rounds
from inferq_worker.text.decoding.grammar import Grammars, Thinking, marker_tokens, reasoning_lark, to_lark
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.model import TextModel
from inferq_worker.text.output import reasoning
from inferq_worker.text.output.parser import Output
from inferq_worker.text.output.stops import Stops
from inferq_worker.text.output.tool_calls import ToolCalls
from inferq_worker.text.output.tool_formats import HERMES, TOOL_MARKERS
from inferq_worker.text.prompts.fitting import Prompt
from inferq_worker.text.prompts.prompt import PromptFormat
from inferq_worker.text.prompts.template import ChatTemplate

# The prompt's tokens stand for the first three, and the rest cannot change an answer.
_NOT_IN_KEY = {"messages", "prompt", "model", "stream", "stream_options", "cache"}


class Planner:
    """Any thread may call it."""

    def __init__(self, model: TextModel, settings: ModelSettings, allowed_networks: Collection[Network]) -> None:
        self._model = model
        self._format = PromptFormat(model, settings, allowed_networks)
        self._grammars = Grammars(model.vocabulary)
        self._chooser = Chooser(model.vocabulary, self._grammars.encode, model.engine.context_tokens)
        template = self._format.template
        self._tool_format = (template and template.tool_format) or HERMES
        self._reasons_unprompted = bool(template and template.reasons and not _opens_when_asked(template))
        self._think_controls = set(marker_tokens(model.vocabulary, (reasoning.OPEN, reasoning.CLOSE)).values())
        self._tool_controls = set(marker_tokens(model.vocabulary, TOOL_MARKERS).values())
        try:
            example = {"messages": [{"role": "user", "content": ""}], **model.defaults, **settings.defaults}
            defaults = CHAT.parse(example)
        except InferqError as error:
            raise InferqError(f"Bad setting defaults.{error}") from None
        self._defaults = {name: getattr(defaults, name) for name in defaults.model_fields_set - {"stop"}}
        # Completions give this field another meaning.
        if self._defaults.keys() & {"logprobs", "top_logprobs"}:
            raise InferqError("Bad setting defaults.logprobs: only a request can ask for them")
        # These end a turn, so they hold beside a request's own.
        self._turn_stops = defaults.stop
        numerics = (settings.engine, settings.dtype, settings.int8, settings.load_in_4bit, settings.strategy)
        parsing = (self._turn_stops, self._tool_format, self._reasons_unprompted)
        self._identity = repr((version("inferq"), model.weights_id, model.engine.context_tokens, numerics, parsing))

    def plan(self, job: Job, body: Json) -> Answers:
        request = KINDS[job.kind].parse(body)
        unset = type(request).model_fields.keys() - request.model_fields_set
        request = request.model_copy(update={name: value for name, value in self._defaults.items() if name in unset})
        assert isinstance(request, ChatRequest | CompletionRequest)
        if not all(0 <= token < len(self._model.vocabulary.pieces) for token in request.logit_bias):
            last = len(self._model.vocabulary.pieces) - 1
            raise InferqError(f"logit_bias: token ids run from 0 to {last}", param="logit_bias")
        needed = self._chooser.longest(request.choices) if request.choice_probabilities else 1
        prompts = self._format.prompts(request, job.owner, needed, self._wanted_room(request, needed))
        sequences = [s for place, prompt in enumerate(prompts) for s in self._sequences(job, request, prompt, place)]
        rounds = [self._rounds(request, prompts[s.index // request.n], s) for s in sequences]
        deterministic = not request.temperature or request.seed is not None
        reusable = request.cache and deterministic and bool(self._model.weights_id)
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

    def _wanted_room(self, request: TextRequest, needed: int) -> int:
        """The tokens that truncating a prompt leaves for the answer."""
        if request.choice_probabilities and not (self._format.template and self._format.template.reasons):
            return needed
        quarter = self._model.engine.context_tokens // 4
        return max(needed, min(request.max_tokens or quarter, quarter))

    def _rounds(self, request: TextRequest, prompt: Prompt, sequence: Sequence) -> Rounds:
        if not request.choice_probabilities:
            return iter([[sequence]])
        chat = isinstance(request, ChatRequest)
        thinking = self._thinking(prompt) if chat else "no"
        return self._chooser.rounds(
            sequence, request.choices, thinking, chat and self._model.vocabulary.pads_first_word
        )

    def _sequences(self, job: Job, request: TextRequest, prompt: Prompt, place: int) -> Iterator[Sequence]:
        """The choices of the request's prompt at this place."""
        vocabulary = self._model.vocabulary
        chat = request if isinstance(request, ChatRequest) else None
        thinking = self._thinking(prompt) if chat else "no"
        lark = to_lark(request, self._tool_format, thinking, padded=bool(chat) and vocabulary.pads_first_word)
        grammar = lark
        if request.choice_probabilities:
            grammar = None if thinking == "no" else reasoning_lark(thinking)
        ends_at_turn = chat and self._turn_stops and not (chat.must_call or content_rule(chat))
        names = [function.name for function in chat.callable_functions] if chat else []
        visible: Collection[int] = vocabulary.controls
        if request.skip_special_tokens:
            visible = (self._think_controls if chat or lark else set()) | (
                self._tool_controls if names or lark else set()
            )
        for index in range(place * request.n, (place + 1) * request.n):
            stops = [Stops(self._turn_stops)] if ends_at_turn else []
            stops += [Stops(request.stop, request.stop_count)] if request.stop else []
            output = Output(
                stops,
                reasoning.Reasoning(prompt.ending) if chat and not (lark and thinking == "no") else None,
                ToolCalls(self._tool_format, names, chat.parallel_tool_calls) if chat and names else None,
            )
            yield Sequence(
                self._model,
                request,
                prompt.tokens,
                job.priority,
                index=index,
                owner=job.owner,
                tiles=prompt.tiles,
                output=output,
                grammar=self._grammars.start(grammar, job.owner) if grammar else None,
                only_reasons=request.choice_probabilities,
                visible_controls=visible,
            )

    def _thinking(self, prompt: Prompt) -> Thinking:
        if reasoning.opened_by(prompt.ending):
            return "opened"
        return "maybe" if self._reasons_unprompted and not prompt.ending.rstrip().endswith(reasoning.CLOSE) else "no"

    def _fingerprint(self, job: Job, request: TextRequest, prompts: list[Prompt]) -> str:
        facts = (
            job.owner,
            self._identity,
            request.model_dump_json(exclude=_NOT_IN_KEY),
            [(p.tokens, p.truncated) for p in prompts],
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()


def _opens_when_asked(template: ChatTemplate) -> bool:
    """Such a template's model reasons only after the prompt has opened the tag."""
    try:
        return reasoning.opened_by(
            template.render([{"role": "user", "content": "a"}], options={"enable_thinking": True})
        )
    except InferqError:
        return False
