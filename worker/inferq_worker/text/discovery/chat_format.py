"""All that is learnt of a model's chat format when it loads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.results import Choice
from inferq_worker.text.discovery import known
from inferq_worker.text.discovery.calls import Writer, find_call_format
from inferq_worker.text.discovery.conventions import Conventions
from inferq_worker.text.discovery.probes import (
    FUNCTIONS,
    IDS,
    NUMBERS,
    PARAMETERS,
    RESULT,
    SAID,
    TEXTS,
    Prober,
    answer,
    find_conventions,
    message,
)
from inferq_worker.text.discovery.shipped import with_response_template
from inferq_worker.text.discovery.template import ChatTemplate
from inferq_worker.text.discovery.turns import Turns
from inferq_worker.text.formats.answer import AnswerFormat, Section
from inferq_worker.text.formats.calls import CallFormat
from inferq_worker.text.formats.notation import before_any
from inferq_worker.text.model import Vocabulary
from inferq_worker.text.output.tool_calls import CallMarkers, FormattedCalls

_RESULT = message("tool", RESULT) | {"tool_call_id": IDS[0]}


@dataclass(frozen=True)
class ChatFormat:
    template: ChatTemplate | None
    conventions: Conventions
    answer: AnswerFormat
    # The tokens that end a chat's answer.
    end_tokens: frozenset[int]
    # Holds each marker that the template can write.
    text: str = ""
    response_template: Mapping[str, Any] = field(default_factory=dict)


def find_chat_format(
    source: str | None,
    variables: Mapping[str, str],
    response_template: Mapping[str, Any] | None,
    vocabulary: Vocabulary,
) -> ChatFormat:
    if not source:
        return ChatFormat(None, Conventions(), AnswerFormat(), vocabulary.end_tokens)
    prober = find_conventions(template := ChatTemplate(source, variables))
    special = vocabulary.controls | vocabulary.added | vocabulary.end_tokens
    tokens = {vocabulary.pieces[token].decode(errors="replace"): token for token in sorted(special)}
    named = known.reasoning_in(source)
    turns = Turns(prober, named[0] if named else None)
    form = _answer_format(prober, turns)
    others = [*named, *known.reasoning_in("\n".join(tokens)), *known.UNANNOUNCED]
    own = form.reasoning.opener.strip() if form.reasoning else ""
    form = replace(form, other_reasoning=tuple(dict.fromkeys(s for s in others if s.opener.strip() != own)))
    form = known.completed(form)
    if response_template:
        form = with_response_template(form, response_template, turns.written(TEXTS))
    if form.reasoning:
        form = replace(form, reasons_when_asked=form.start_after(prober.after_question()).place == "reasoning")
    end_tokens = _end_tokens(form, tokens, vocabulary.end_tokens)
    ends = [spelling for spelling, token in tokens.items() if spelling and token in end_tokens]
    form = replace(form, calls=form.calls and _within_one_answer(form.calls, ends))
    chat = prober.render(*(message(role, SAID) for role in ("system", "user", "assistant", "user")))
    text = "\n".join([source, chat, prober.after_question(answer(TEXTS), _RESULT), form.text, *variables.values()])
    return ChatFormat(template, prober.conventions, form, end_tokens, text, response_template or {})


def _answer_format(prober: Prober, turns: Turns) -> AnswerFormat:
    content, conventions = turns.content(), prober.conventions
    preamble = turns.preamble() if content.marked else Section()
    empty = preamble.opener + preamble.closer

    def write(*arguments: Json) -> str:
        return turns.written(*arguments).removeprefix(empty)

    calls = find_call_format(write, conventions.several_calls, conventions.ids == "named")
    shows_results = RESULT in prober.after_question(answer(TEXTS), _RESULT)
    return AnswerFormat(
        turns.reasoning,
        content=content,
        preamble=preamble,
        needs_preamble=write(TEXTS) != turns.written(TEXTS),
        fillers=_fillers(content, preamble),
        calls=calls if calls and shows_results and _reads_back(calls, write, conventions) else None,
        ends=turns.ends,
    )


def _fillers(content: Section, preamble: Section) -> tuple[str, ...]:
    """The shorter closer is the one that is found. What the longer has beyond it follows."""
    short, long = sorted((content.closer, preamble.closer), key=len)
    return (long.removeprefix(short),) if short and long.startswith(short) and long != short else ()


def _reads_back(calls: CallFormat, write: Writer, conventions: Conventions) -> bool:
    """Whether the format is right: a parser made from it gets the probes' calls again."""
    sent = [TEXTS | NUMBERS, {}][: 1 + conventions.several_calls]
    text = write(*sent)
    for call_id, name in zip(IDS, FUNCTIONS, strict=True) if conventions.ids == "named" else ():
        text = text.replace(call_id, f"functions.{name}:0")
    choice = Choice()
    for delta in FormattedCalls(CallMarkers(calls), dict.fromkeys(FUNCTIONS, PARAMETERS), True).push(text, last=True):
        choice.add(delta)
    try:
        parsed = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in choice.tool_calls]
    except ValueError:
        return False
    return not choice.content and parsed == list(zip(FUNCTIONS, sent, strict=False))


def _end_tokens(form: AnswerFormat, tokens: Mapping[str, int], declared: frozenset[int]) -> frozenset[int]:
    """Checkpoints and GGUF files miss some, such as gpt-oss's <|call|>, and list some that only end a section."""
    if not (own := {tokens[marker] for marker in form.ends if marker in tokens}):
        return declared
    within = form.reasoning.closer if form.reasoning else ""
    return frozenset(declared - {token for spelling, token in tokens.items() if spelling and spelling in within} | own)


def _within_one_answer(calls: CallFormat, ends: list[str]) -> CallFormat | None:
    """A model can write nothing after an end token."""
    if any(end in calls.opener + calls.head for end in ends):
        return None
    if any(end in calls.tail + (calls.between or "") for end in ends):
        calls = replace(calls, tail=before_any(calls.tail + calls.closer, ends), between=None, closer="")
    return replace(calls, closer=before_any(calls.closer, ends))
