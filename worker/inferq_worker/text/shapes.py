"""What a request and a model's format make of an answer: its grammar, its parsers and the tokens that end it."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from inferq_shared.protocol.text.constraints import argument_schemas, content_rule
from inferq_shared.protocol.text.requests import ChatRequest, TextRequest
from inferq_worker.text.decoding.grammar import Grammar, Grammars
from inferq_worker.text.discovery.chat_format import ChatFormat
from inferq_worker.text.formats.answer import Start
from inferq_worker.text.formats.calls import HERMES, CallFormat
from inferq_worker.text.markers import Markers
from inferq_worker.text.output.parser import Output
from inferq_worker.text.output.sections import Sections
from inferq_worker.text.output.stops import Stops
from inferq_worker.text.output.tool_calls import CallMarkers, FormattedCalls, ShippedCalls, ToolCalls
from inferq_worker.text.rules.answer import AnswerRules
from inferq_worker.text.rules.lark import Inexpressible, Lark

_CONTINUING = Start("content", continues=True)


class Shape(NamedTuple):
    # None for a raw prompt.
    start: Start | None
    new_grammar: Callable[[], Grammar | None]
    new_output: Callable[[], Output]
    # The control tokens whose spelling reaches the parsers.
    visible_controls: Collection[int]
    end_tokens: Collection[int]


class Shapes:
    """Any thread may call it."""

    def __init__(self, chat: ChatFormat, markers: Markers, turn_stops: Sequence[str]) -> None:
        self._chat = chat
        self._format = form = chat.answer
        self._vocabulary = markers.vocabulary
        self._turn_stops = turn_stops
        formats = [calls for calls in (form.calls, HERMES) if calls]
        of_sections = markers.within(form.text)
        of_calls = markers.within("\n".join(f.text for f in [*formats, form.shipped_calls] if f))
        self._section_controls = frozenset(of_sections.values())
        self._call_controls = self._section_controls | frozenset(of_calls.values())
        self._tokens = {text: token for text, token in (of_sections | of_calls).items() if token not in chat.end_tokens}
        self._grammars = Grammars(markers, chat.end_tokens, self._tokens)
        # By whether it is the stand-in, and whether a grammar holds the calls.
        self._call_markers = {
            (stand_in, strict): CallMarkers(self._calls(stand_in), form.ends, strict)
            for stand_in in (False, True)
            for strict in (False, True)
        }

    def of(self, request: TextRequest, prompt_ending: str, owner: str, stand_in: bool) -> Shape:
        """Raises Inexpressible if the model's own format for calls cannot be held to the request's schemas."""
        chat = request if isinstance(request, ChatRequest) else None
        start = None
        if chat:
            start = _CONTINUING if chat.continue_final_message else self._format.start_after(prompt_ending)
        lark = self._lark(request, start, self._calls(stand_in))
        new_grammar = partial(self._grammars.start, lark, owner) if lark else lambda: None
        if self._calls(stand_in).pairs and argument_schemas(request) and (grammar := new_grammar()) and grammar.failed:
            raise Inexpressible
        visible: Collection[int] = self._vocabulary.controls
        if request.skip_special_tokens:
            visible = () if not chat else self._call_controls if chat.callable_functions else self._section_controls
        ends = self._chat.end_tokens if chat or lark else self._vocabulary.end_tokens
        return Shape(start, new_grammar, self._output_maker(request, start, stand_in), visible, ends)

    def _calls(self, stand_in: bool) -> CallFormat:
        return HERMES if stand_in else self._format.calls or HERMES

    def _lark(self, request: TextRequest, start: Start | None, calls: CallFormat) -> str | None:
        content, arguments = content_rule(request), argument_schemas(request)
        if start is None:
            return f"start: {content.lark}" if content and not request.choice_probabilities else None
        if not content and not arguments:
            return None
        assert isinstance(request, ChatRequest)
        rules = AnswerRules(Lark(self._tokens), self._format, start, self._vocabulary.pads_first_word)
        if request.choice_probabilities:
            return rules.reasoning_alone() if start.may_reason else None
        return rules.answer(content and content.lark, calls, arguments, request.must_call, request.may_call_several)

    def _output_maker(self, request: TextRequest, start: Start | None, stand_in: bool) -> Callable[[], Output]:
        chat = request if isinstance(request, ChatRequest) else None
        constrained = bool(chat and (chat.must_call or content_rule(chat)))
        strict = bool(argument_schemas(request))

        def new_output() -> Output:
            stops = [Stops(self._turn_stops)] if chat and self._turn_stops and not constrained else []
            stops += [Stops(request.stop, request.stop_count)] if request.stop else []
            sections = Sections(self._format, start, constrained) if start else None
            return Output(stops, sections, self._tool_calls(chat, stand_in, strict) if chat else None)

        return new_output

    def _tool_calls(self, request: ChatRequest, stand_in: bool, strict: bool) -> ToolCalls | None:
        if not (functions := request.callable_functions):
            return None
        parallel = request.parallel_tool_calls and not request.functions
        if (shipped := self._format.shipped_calls) and not stand_in and not strict:
            tools = [{"name": function.name, "parameters": function.parameters} for function in functions]
            parse = partial(
                self._vocabulary.parse_response, response_template=self._chat.response_template, tools=tools
            )
            return ShippedCalls(shipped, parse, parallel)
        parameters = {function.name: function.parameters for function in functions}
        return FormattedCalls(self._call_markers[stand_in, strict], parameters, parallel)
