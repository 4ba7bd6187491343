"""Small conversations whose every text can be found again in what a template makes of them."""

import itertools
from dataclasses import replace
from typing import Any

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.discovery.conventions import THINKING_PART, Conventions
from inferq_worker.text.discovery.template import ChatTemplate, thinking_options
from inferq_worker.text.formats.notation import TAG
from inferq_worker.text.formats.schemas import type_of

ASKED, SAID, THOUGHT, RESULT = "ProbeAsked", "ProbeSaid", "ProbeThought", "ProbeResult"
FUNCTIONS = ("probe_first", "probe_second")
IDS = ("probeIdAa", "probeIdBb")
TEXTS = {"key_a": "ProbeOne", "key_b": "ProbeTwo"}
NUMBERS = {"key_c": 7319, "key_d": 7523}
OTHERS = {"key_h": [True], "key_g": {"key_i": True}, "key_f": None, "key_e": True, "key_j": 0.5}
_NESTED: dict[str, Json] = {
    "array": {"items": {"type": "boolean"}},
    "object": {
        "properties": {"key_i": {"type": "boolean", "description": "a"}},
        "additionalProperties": {"type": "boolean"},
    },
}
_PROPERTIES = {
    key: {"type": type_of(value), "description": "a", **_NESTED.get(type_of(value), {})}
    for key, value in (TEXTS | NUMBERS | OTHERS).items()
}
PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": f, "description": "a", "parameters": PARAMETERS}} for f in FUNCTIONS]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "think", "tool_plan", THINKING_PART)


def message(role: str, text: str) -> Json:
    return {"role": role, "content": [text]}


def answer(*arguments: Json, said: str = "", thought: str = "") -> Json:
    """An assistant's turn, with a call for each of the arguments."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}
        for call_id, name, given in zip(IDS, FUNCTIONS, arguments, strict=False)
    ]
    optional = {"reasoning_content": thought, "tool_calls": calls}
    return message("assistant", said) | {key: value for key, value in optional.items() if value}


class Prober:
    def __init__(self, template: ChatTemplate, conventions: Conventions) -> None:
        self.template = template
        self.conventions = conventions

    def but(self, **changes: Any) -> "Prober":
        return Prober(self.template, replace(self.conventions, **changes))

    def render(self, *messages: Json, tools: bool = False, thinking: bool | None = None, prompt: bool = True) -> str:
        options = None if thinking is None else thinking_options(thinking)
        spelled = [self.conventions.spell(message) for message in messages]
        return self.template.attempt(spelled, TOOLS if tools else None, options, prompt)

    def after_question(self, *messages: Json, thinking: bool = True) -> str:
        """What follows a user's question: these messages, or with none, the header of an answer."""
        question, tools = message("user", ASKED), self.conventions.shows_tools
        text = self.render(question, *messages, tools=tools, thinking=thinking, prompt=not messages)
        text = text.partition(ASKED)[2]
        # Some templates add a switch, such as /nothink, to the question.
        tag = TAG.search(text)
        return text[tag.start() :] if tag and text.lstrip().startswith("/") else text


def find_conventions(template: ChatTemplate) -> Prober:
    prober = Prober(template, Conventions(content_as_parts=template.takes_parts and not template.takes_strings))
    prober = prober.but(shows_tools=FUNCTIONS[0] in prober.render(message("user", ASKED), tools=True))
    prober = prober.but(needs_reasoning=SAID not in prober.after_question(answer(said=SAID)))
    prober = _with_call_conventions(prober)
    return _with_system_conventions(_with_reasoning_key(prober))


def _with_call_conventions(prober: Prober) -> Prober:
    for as_text, null_content in itertools.product((False, True), repeat=2):
        tried = prober.but(arguments_as_text=as_text, null_content=null_content)
        text = tried.after_question(answer(TEXTS))
        # A template that prints an object as Python does was written for arguments as text.
        if TEXTS["key_a"] in text and repr(TEXTS) not in text:
            break
    else:
        return prober
    # Some write an empty message before the calls, unless the content is null.
    terse = tried.but(null_content=True).after_question(answer(TEXTS))
    if TEXTS["key_a"] in terse and len(terse) < len(text):
        tried = tried.but(null_content=True)
    long_id = answer(TEXTS)
    long_id["tool_calls"][0]["id"] = "call_" + IDS[0]
    named = FUNCTIONS[0] not in text or f"functions.{FUNCTIONS[0]}:" in text
    return tried.but(
        ids="named" if named else "given" if tried.after_question(long_id) else "short",
        several_calls=str(NUMBERS["key_c"]) in tried.after_question(answer(TEXTS, NUMBERS)),
    )


def _with_reasoning_key(prober: Prober) -> Prober:
    def reads(key: str) -> bool:
        turns = (answer(said=SAID, thought=THOUGHT), answer(TEXTS, thought=THOUGHT))
        texts = (prober.but(reasoning_key=key).after_question(turn) for turn in turns)
        # A template that expects no parts may print the list of them.
        return any(THOUGHT in text and f"'{THOUGHT}'" not in text and f'"{THOUGHT}"' not in text for text in texts)

    if key := next(filter(reads, _REASONING_KEYS), None):
        prober = prober.but(reasoning_key=key)
    if TEXTS["key_a"] in prober.after_question(answer(TEXTS, said=SAID, thought=THOUGHT)):
        return prober
    return prober.but(beside_calls="reasoning" if key else "neither")


def _with_system_conventions(prober: Prober) -> Prober:
    def shows(*roles: str) -> bool:
        """Each message, once and in its place, with or without tools."""
        texts = [f"Probe{letter}Text" for letter in "ABCDEFG"[: len(roles)]]
        messages = list(map(message, roles, texts))
        for tools in {False, prober.conventions.shows_tools}:
            text = prober.render(*messages, tools=tools)
            places = [text.find(probe) for probe in texts]
            if min(places) < 0 or places != sorted(places):
                return False
        return True

    roles = ("system", "user", "assistant")
    later = ("user", "system", "assistant", "system", "user", "system")
    return prober.but(
        system_shown_until=frozenset(role for n, role in enumerate(roles, 1) if shows(*roles[:n])),
        takes_later_system=shows("system", *later) and shows(*later),
    )
