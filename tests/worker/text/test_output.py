import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq_shared.protocol.text.results import Choice
from inferq_worker.text.output.parser import Output
from inferq_worker.text.output.reasoning import Reasoning
from inferq_worker.text.output.stops import Stops
from inferq_worker.text.output.tool_calls import ToolCalls
from inferq_worker.text.output.tool_formats import HERMES, LLAMA_3, MISTRAL, MISTRAL_LIST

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
@given(atoms=st.lists(st.sampled_from(MARKUP), max_size=14), parallel=st.booleans(), draws=st.data())
def test_any_split_gives_the_same_reasoning_content_and_calls(form, ending, atoms, parallel, draws):
    def output():
        return Output([Stops(["END"], 2)], Reasoning(ending), ToolCalls(form, ["f"], parallel))

    text = "".join(atoms)
    whole = run(output(), [text.encode()])
    assert run(output(), split(text.encode(), draws)) == run(output(), [*bytewise(text), b""]) == whole


def test_only_text_that_could_begin_a_stop_is_held_back():
    stops = Stops(["END"])
    assert [stops.push(piece) for piece in ("ok E", "N", "E", "x")] == ["ok ", "", "EN", "Ex"]


def test_earlier_occurrences_of_a_counted_stop_stay_in_the_text():
    assert run(Output([Stops(["--"], 3)]), bytewise("a--b---c--d"))[1] == "a--b---c"


@pytest.mark.parametrize(
    ("ending", "text", "reasoning", "content"),
    [
        ("", "\n<think>\na\n\nb\n</think>\n\n7 ", "a\n\nb", "7 "),
        ("<think>\n", "hm</think>7", "hm", "7"),
        ("Assistant: <think", ">hm\n\n</think> 7\n\nUser:", "hm", "7"),
        ("", " a <think>b</think>", "", " a <think>b</think>"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("", "<thi", "", "<thi"),
    ],
)
def test_reasoning_is_split_off_and_no_stop_cuts_it(ending, text, reasoning, content):
    assert run(Output([Stops(["\n\n"])], Reasoning(ending)), bytewise(text))[:2] == (reasoning, content)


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
    output = Output(tool_calls=ToolCalls(form, ["f", "g"], parallel=True))
    assert run(output, bytewise(text.replace("ARGUMENTS", ARGUMENTS)))[1:3] == (content, calls)


@pytest.mark.parametrize("form", [HERMES, LLAMA_3], ids=["hermes", "llama"])
def test_endless_white_space_is_passed_on_and_not_held_for_a_call(form):
    calls = ToolCalls(form, ["f"], parallel=True)
    said = [delta["content"] for delta in calls.push(" " * 5000)]
    assert len("".join(said)) > 4000
    assert "".join(said) + calls.push("", last=True)[0]["content"] == " " * 5000
