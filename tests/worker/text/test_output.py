import functools
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq_shared.protocol.text.results import Choice
from inferq_worker.text.discovery.chat_format import find_chat_format
from inferq_worker.text.discovery.known import THINK
from inferq_worker.text.formats.answer import AnswerFormat
from inferq_worker.text.formats.calls import HERMES
from inferq_worker.text.formats.notation import atoms
from inferq_worker.text.output.parser import Output
from inferq_worker.text.output.sections import Sections
from inferq_worker.text.output.stops import Stops
from inferq_worker.text.output.tool_calls import CallMarkers, FormattedCalls
from templates import (
    LLAMA_CALL,
    MISTRAL_CALL,
    MISTRAL_LIST_CALL,
    VARIABLES,
    Pieces,
    real_templates,
    template_with_calls,
)


@functools.cache
def format_of(template):
    return find_chat_format(real_templates().get(template, template), VARIABLES, None, Pieces()).answer


def reasoning(ending):
    form = AnswerFormat(THINK)
    return Sections(form, form.start_after(ending))


def tool_calls(form, names, parallel, ends=()):
    return FormattedCalls(CallMarkers(form, ends), {name: {} for name in names}, parallel)


LLAMA_3, MISTRAL, MISTRAL_LIST = (
    format_of(template_with_calls(call)).calls for call in (LLAMA_CALL, MISTRAL_CALL, MISTRAL_LIST_CALL)
)
ATOMS = [b"a", b"b", b"E", "é".encode(), "🦊".encode(), b"\xf0\x9f", b"\xff"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "f[ARGS]", "<|python_tag|>", "END"]
MARKUP += ['{"name": "f", "arguments": {', '{"name": "f"}', "{", "}", "}}", '"', "\\", "[", "]", "<", " ", "\n", "é"]


def run(output, pieces):
    """Reasoning, content, calls, and whether it stopped."""
    choice = Choice()
    for n, piece in enumerate(pieces, 1):
        for delta in output.push(piece, last=n == len(pieces)):
            choice.add(delta)
        if output.stopped:
            break
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in choice.tool_calls]
    return choice.reasoning, choice.content, calls, output.stopped


def split(data, draws):
    cuts = sorted(draws.draw(st.lists(st.integers(0, len(data)), max_size=30)))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


def bytewise(text):
    return [bytes([byte]) for byte in text.encode()]


@given(st.lists(st.sampled_from(ATOMS)).map(b"".join), st.lists(st.text("abé🦊", min_size=1, max_size=4)), st.data())
def test_any_split_gives_the_text_before_the_first_stop(data, stops, draws):
    text = data.decode(errors="replace")
    matches = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    expected = ("", text[: min(matches)[1]], [], True) if matches else ("", text, [], False)
    assert run(Output([Stops(stops)]), split(data, draws)) == expected


@pytest.mark.parametrize("form", [HERMES, LLAMA_3, MISTRAL], ids=["hermes", "llama", "mistral"])
@pytest.mark.parametrize("ending", ["", "<think>\n", " <think"])
@given(parts=st.lists(st.sampled_from(MARKUP), max_size=14), parallel=st.booleans(), draws=st.data())
def test_any_split_gives_the_same_reasoning_content_and_calls(form, ending, parts, parallel, draws):
    def output():
        return Output([Stops(["END"], 2)], reasoning(ending), tool_calls(form, ["f"], parallel))

    text = "".join(parts)
    whole = run(output(), [text.encode()])
    assert run(output(), split(text.encode(), draws)) == run(output(), [*bytewise(text), b""]) == whole


def test_only_text_that_could_begin_a_stop_is_held_back():
    stops = Stops(["END"])
    assert [stops.push(piece) for piece in ("ok E", "N", "E", "x")] == ["ok ", "", "EN", "Ex"]


def test_earlier_occurrences_of_a_counted_stop_stay_in_the_text():
    assert run(Output([Stops(["--"], 3)]), bytewise("a--b---c--d"))[1] == "a--b---c"


@pytest.mark.parametrize(
    ("ending", "text", "thought", "content"),
    [
        ("", "\n<think>\na\n\nb\n</think>\n\n7 ", "a\n\nb", "7 "),
        ("<think>\n", "hm</think>7", "hm", "7"),
        ("Assistant: <think", ">hm\n\n</think> 7\n\nUser:", "hm", "7"),
        ("", " a <think>b</think>", "", " a <think>b</think>"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("", "<thi", "", "<thi"),
    ],
)
def test_reasoning_is_split_off_and_no_stop_cuts_it(ending, text, thought, content):
    assert run(Output([Stops(["\n\n"])], reasoning(ending)), bytewise(text))[:2] == (thought, content)


ARGUMENTS = '{"a": ["}\\"</tool_call>", {"b": 1}]}'
TWO = [("f", ARGUMENTS), ("g", "{}")]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (
            HERMES,
            'Hm.\n<tool_call>\n{"name": "f", "arguments": ARGUMENTS}\n</tool_call>\n<tool_call>{"name":"g"}',
            "Hm.",
            TWO,
        ),
        (HERMES, '<tool_call>{"arguments": ARGUMENTS, "name": "f"}</tool_call>\nDone.', "Done.", TWO[:1]),
        (HERMES, "Write <tool_call> to call. ", "Write <tool_call> to call. ", []),
        (HERMES, "<tool_call>{oops}</tool_call>", "<tool_call>{oops}</tool_call>", []),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
        (LLAMA_3, '{"name": "f", "parameters": ARGUMENTS}; {"name": "g", "parameters": {}}', "", TWO),
        (LLAMA_3, '<|python_tag|>{"type": "function", "name": "f", "parameters": ARGUMENTS}', "", TWO[:1]),
        (LLAMA_3, '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', []),
        (LLAMA_3, "[1, 2]", "[1, 2]", []),
        (
            MISTRAL_LIST,
            '[TOOL_CALLS] [{"name": "f", "arguments": ARGUMENTS, "id": "x"}, {"name": "g", "arguments": {}}]',
            "",
            TWO,
        ),
        (MISTRAL, "Hm.[TOOL_CALLS]f[ARGS]ARGUMENTS[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}", "Hm.", TWO),
    ],
)
def test_each_format_of_tool_call_is_parsed(form, text, content, calls):
    output = Output(tool_calls=tool_calls(form, ["f", "g"], parallel=True))
    assert run(output, bytewise(text.replace("ARGUMENTS", ARGUMENTS)))[1:3] == (content, calls)


@pytest.mark.parametrize("form", [HERMES, LLAMA_3], ids=["hermes", "llama"])
def test_endless_white_space_is_passed_on_and_not_held_for_a_call(form):
    calls = tool_calls(form, ["f"], parallel=True)
    said = [delta["content"] for delta in calls.push(" " * 5000)]
    assert len("".join(said)) > 4000
    assert "".join(said) + calls.push("", last=True)[0]["content"] == " " * 5000


FAMILIES = ["Qwen3.5-4B", "GLM-4.6", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-V3.2"]
FAMILIES += ["Kimi-K3", "Kimi-K2-Thinking", "MiniMax-M3", "LFM2.5-8B-A1B", "thinkingmachines-Inkling", "Cohere2MoE"]


def output_of(form, parallel=True):
    return Output(
        [Stops(["END"], 2)], Sections(form, form.start_after("")), tool_calls(form.calls, ["f"], parallel, form.ends)
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_any_split_of_garbled_markers_gives_the_same_answer(name):
    form, draws = format_of(name), random.Random(name)
    calls = form.calls
    markers = [*form.text.split("\n"), *calls.text.split("\n"), calls.opener + calls.head, calls.example]
    markers = [
        marker.replace("⟨name⟩", "f").replace("⟨index⟩", "0").replace("⟨", "").replace("⟩", "") for marker in markers
    ]
    parts = [*markers * 4, *atoms("".join(markers)), *"{}[]\"'\\,é1 \n", "END"]
    for _ in range(60):
        data, parallel = "".join(draws.choices(parts, k=draws.randrange(14))).encode(), draws.random() < 0.8
        cuts = [0, *sorted(draws.choices(range(len(data) + 1), k=len(data) // 5)), len(data)]
        pieces = [data[start:end] for start, end in itertools.pairwise(cuts)]
        assert run(output_of(form, parallel), pieces) == run(output_of(form, parallel), [data]), data


QWEN_CALL = "<tool_call>\n<function=f>\n<parameter=a>\n"
HARMONY_TURN = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "openai-gpt-oss-120b",
            f"<|channel|>analysis<|message|>hm{HARMONY_TURN}<|channel|>commentary<|message|>Wait.{HARMONY_TURN}"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}<|call|>',
            ("hm", "Wait.", [("f", '{"a":1}')]),
        ),
        ("openai-gpt-oss-120b", "<|channel|>analysis to=functions.f code<|message|>{}", ("", "", [("f", "{}")])),
        ("openai-gpt-oss-120b", "<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("openai-gpt-oss-120b", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", ("", "{}", [])),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>hm<|end|><|start|>", ("hm", "", [])),
        ("openai-gpt-oss-120b", f"<|channel|>analysis<|message|>hm{HARMONY_TURN}<|channel|>fin", ("hm", "", [])),
        ("google-gemma-4-31B-it", "So <|channel>thought\nhm<channel|>yes", ("hm", "So yes", [])),
        ("google-gemma-4-31B-it", '<|tool_call>call:f{a: "x", b: [1]}', ("", "", [("f", '{"a": "x", "b": [1]}')])),
        ("Qwen3-Coder", "<function=f>\n</function>\n</tool_call>", ("", "", [("f", "{}")])),
        (
            "Qwen3-Coder",
            QWEN_CALL + "x</parameter>y\n</parameter>\n</function>",
            ("", "", [("f", '{"a": "x</parameter>y"}')]),
        ),
        ("Qwen3-Coder", QWEN_CALL + "1\n</parameter>\n<param", ("", "", [("f", '{"a": ')])),
        ("GLM-4.6", "Write <tool_call> to call.", ("", "Write <tool_call> to call.", [])),
        ("MiniMax-M3", "</mm:think>Hi", ("", "Hi", [])),
        (
            "LFM2.5-VL",
            r"<|tool_call_start|>[f(a='\'\u00e9\n\ud83d')]<|tool_call_end|>",
            ("", "", [("f", r"""{"a": "'é\n\\ud83d"}""")]),
        ),
        ("Kimi-K2-Instruct", "◁think▷hm◁/think▷Hi", ("hm", "Hi", [])),
        (
            "Kimi-K2-Thinking",
            "<think>hm<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}",
            ("hm", "", [("f", "{}")]),
        ),
        ("Apertus-8B-Instruct", "<|inner_prefix|>hm<|inner_suffix|>Hi", ("hm", "Hi", [])),
        (
            "unsloth-Apriel-1.5",
            "Here are my reasoning steps:\nhm\n[BEGIN FINAL RESPONSE]\nHi[END FINAL RESPONSE]",
            ("hm", "Hi", []),
        ),
    ],
)
def test_what_models_write_though_their_templates_do_not_is_parsed_too(name, text, expected):
    assert run(output_of(format_of(name)), bytewise(text))[:3] == expected


@pytest.mark.parametrize(
    ("name", "start"), [("Qwen3-Coder", QWEN_CALL), ("google-gemma-4-31B-it", '<|tool_call>call:f{a:<|"|>')]
)
def test_a_string_argument_streams_as_it_is_written(name, start):
    parameters = {"f": {"properties": {"a": {"type": "string"}}}}
    calls = FormattedCalls(CallMarkers(format_of(name).calls), parameters, parallel=True)
    calls.push(start + "1")
    assert [calls.push(piece)[0]["tool_calls"][0]["function"]["arguments"] for piece in ("2", '"')] == ["2", '\\"']
