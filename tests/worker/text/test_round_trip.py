"""What each of llama.cpp's chat templates writes for an answer is parsed into that answer again, and its grammar
accepts it."""

import functools
import itertools
import os
import random
import re
from pathlib import Path

import pytest

from inferq_shared.errors import InferqError
from inferq_worker.text.discovery.probes import find_conventions
from inferq_worker.text.discovery.template import ChatTemplate, thinking_options
from inferq_worker.text.markers import any_of
from templates import END, VARIABLES, Pieces, markers_in, planner_for, real_templates, replay

TEMPLATES = real_templates()
THOUGHT, SAID, ASKED = "Let me think: is 1 < 2?\n\nIt is.", 'I\'ll look it up, in "Köln".', "What now?"
CODE = "def f(x):\n\tif x < 2 and y[\"k\"]:\n        return 'it'  # é🦊 & <b>C:\\dir</b>\n"
ARGUMENTS = {
    "code": CODE,
    "zip": "123",
    "word": "true",
    "padded": "  a  ",
    "empty": "",
    "count": -7,
    "ratio": 0.25,
    "force": False,
    "limit": None,
    "tags": ["a, b", "7"],
    "options": {"depth": 2, "label": 'say "hi": {now}', "none": [], "points": [{"on": True, "x": 1.5}]},
}
CALLS = [("run_code", ARGUMENTS), ("get-time.v2", {})]
SHORT_CALL = [("run_code", {"code": '{"a": [1]}'})]
# Tokens that end a turn, though the vocabulary here does not say so.
UNDECLARED_ENDS = ["<|call|>", "<|calls|>", "<|tool_response>", "<|content_model_end_sampling|>", "<|message_sep|>"]
ENDS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|END_OF_TURN_TOKEN|>", "<|return|>", "[e~["]
ENDS += ["<turn|>", "<｜end▁of▁sentence｜>", "<｜hy_eos:opensource｜>", "<|eot|>", "<seed:eos>", "<|role_end|>"]  # noqa: RUF001
ENDS += ["<|ifm|im_end|>", "<end_of_sentence>", "<SPECIAL_12>", "<sep>", "</assistant>", "<|end_of_msg|>"]
ENDS += ["<|START_OF_TURN_TOKEN|>"]
# docs/text.md lists these.
FAILING = {
    "fireworks-ai-llama-3-firefunction-v2": "needs the variables `functions` and `datetime`",
    "GigaChat3-10B-A1.8B": "ends the turn before its call",
    "Reka-Edge": "escapes all but ASCII, which llguidance's JSON does not allow",
}
WRITING = [name for name, text in TEMPLATES.items() if "tool_calls" in text]


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: described(item) for key, item in value.items()}, "required": []}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0] if value else 0)}
    if value is None:
        return {"type": ["integer", "null"]}
    return {"type": {str: "string", bool: "boolean", int: "integer", float: "number"}[type(value)]}


def described(value):
    return schema_of(value) | {"description": "d"}


TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": schema_of(arguments)}}
    for name, arguments in CALLS
]


@functools.cache
def prober_of(name):
    return find_conventions(ChatTemplate(TEMPLATES[name], VARIABLES))


def written(name, calls=(), said=""):
    """An answer as the template writes it: whether thinking was on, its text, and the outcome that the text holds."""
    template, conventions = prober_of(name).template, prober_of(name).conventions
    calls = calls if conventions.several_calls and "llm-jp" not in name else calls[:1]
    turn = {"role": "assistant", "content": [said], "reasoning_content": THOUGHT}
    if calls:
        functions = [{"name": function, "arguments": arguments} for function, arguments in calls]
        turn["tool_calls"] = [
            {"id": f"abcdefgh{n}", "type": "function", "function": f} for n, f in enumerate(functions)
        ]
    question = conventions.spell({"role": "user", "content": [ASKED]})
    tools = TOOLS[1:] if conventions.shows_tools else None
    prompt, whole = (
        template.render(messages, tools, thinking_options(True), prompt=len(messages) == 1).partition(ASKED)[2]
        for messages in ([question], [question, conventions.spell(turn)])
    )
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    shared = shared if shared == prompt else shared[: max(shared.rfind(">"), shared.rfind("\n")) + 1]
    text = whole.removeprefix(shared).removeprefix("<|CHATBOT_TOKEN|>")
    if THOUGHT not in text and re.search(r"<think>\s*$", prompt):
        # The template keeps no reasoning in earlier turns, though its prompt opens one.
        text = f"{THOUGHT}\n</think>\n\n{text.removeprefix('</think>')}"
    if "Hy3" in name:
        # Only a reasoning effort opens its reasoning.
        text = text.partition("</think:opensource>")[2]
    text = re.split(any_of([END, *ENDS]), text)[0].rstrip().removesuffix("\n<|end|>")
    if "MiniMax-M3" in name:
        calls = [(function, {k: v for k, v in arguments.items() if v is not None}) for function, arguments in calls]
    return text, (THOUGHT * (THOUGHT in text), said * (said in text), list(calls), "tool_calls" if calls else "stop")


def pieces_of(text, markers, seed):
    """Random pieces of its bytes, and its markers whole."""
    draws = random.Random(seed)
    for n, part in enumerate(any_of(markers).split(text)):
        data = part.encode()
        cuts = sorted({0, len(data), *draws.choices(range(len(data) + 1), k=len(data) // 4)})
        yield from [part] if n % 2 else (data[start:end] for start, end in itertools.pairwise(cuts))


def check(name, kind):
    """With its markers as plain text, as control tokens or as added tokens."""
    conventions = prober_of(name).conventions
    cases = [(written(name, CALLS), {}), (written(name, CALLS), {"tool_choice": "required"})]
    cases += [(written(name, CALLS[1:]), {"tool_choice": "required"})]
    strict = {"tools": [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]}
    cases += [(written(name, said=SAID), fields) for fields in ({"tools": []}, strict)]
    text, expected = written(name, said='{"a": 1}')
    cases += [((text[: text.rindex("}") + 1], expected), {"tools": [], "guided_json": schema_of({"a": 1})})]
    if conventions.beside_calls == "both" and "run_code" in (text := written(name, SHORT_CALL, SAID)[0]):
        # Some templates put the content after the calls, where no grammar expects it.
        in_order = text.find(SAID) < text.find("run_code")
        cases += [(written(name, SHORT_CALL, SAID), fields) for fields in [{}, strict][: 1 + in_order]]
    markers = UNDECLARED_ENDS + ([] if kind == "text" else markers_in("".join(text for (text, _), _ in cases)))
    splits = [list(pieces_of(text, markers, f"{name}{n}")) for n, ((text, _), _) in enumerate(cases)]
    more = sorted({piece for split in splits for piece in split if isinstance(piece, bytes) and len(piece) > 1})
    vocabulary = Pieces(**{"added" if kind == "added" else "controls": markers}, ends=ENDS, more=more)
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces) if token not in vocabulary.ids.values()}
    planner = planner_for(TEMPLATES[name], vocabulary)
    for ((text, expected), fields), split in zip(cases, splits, strict=True):
        body = {"messages": [{"role": "user", "content": ASKED}], "tools": TOOLS, **fields}
        body["chat_template_kwargs"] = thinking_options(True)
        tokens = [vocabulary.ids[piece] if isinstance(piece, str) else ids[piece] for piece in split]
        try:
            assert replay(planner, body, tokens) == expected, (kind, text, fields.keys())
        except InferqError as error:
            pytest.fail(f"{error}: {kind} {fields.keys()} {text!r}")


@pytest.mark.parametrize("name", [name for name in WRITING if name not in FAILING])
def test_reasoning_content_and_calls_come_back_and_the_grammars_accept_them(name):
    for kind in ("text", random.Random(name).choice(["controls", "added"])):
        check(name, kind)


@pytest.mark.parametrize("name", FAILING)
def test_those_that_the_docs_list_as_failing_do_fail(name):
    assert name in (Path(__file__).parents[3] / "docs" / "text.md").read_text()
    with pytest.raises((AssertionError, InferqError, pytest.fail.Exception)):
        check(name, "text")


def test_nine_in_ten_templates_that_write_calls_make_the_round_trip():
    assert len(WRITING) > 60
    assert len(FAILING) <= len(WRITING) / 10
