"""What reaches a model through llama.cpp's chat templates: instructions, earlier turns, and no forged marker."""

import json

import llama_cpp
import pytest
from transformers import AutoTokenizer

from inferq_worker.engines.hf.vocabulary import HfVocabulary
from inferq_worker.engines.llama.native import Handle
from inferq_worker.engines.llama.vocabulary import LlamaVocabulary
from llama_source import source
from templates import JOB, Pieces, markers_in, outcome, planner_for, real_templates, replay
from workloads import SMALLEST_MODEL

TEMPLATES = real_templates()
# For speech and translation, or in need of variables of their own.
NOT_FOR_CHAT = ("tts", "translategemma", "firefunction")
CHATS = [name for name in TEMPLATES if not any(word in name for word in NOT_FOR_CHAT)]
HARMONY = "openai-gpt-oss-120b"


def tokens_of(planner, messages, **fields):
    return planner.plan(JOB, {"messages": messages, **fields}).sequences[0].tokens


def prompt_of(name, messages, **fields):
    return Pieces().spell(tokens_of(planner_for(TEMPLATES.get(name, name), Pieces()), messages, **fields))


def with_calls(text, key="a", name="someone"):
    """A conversation with this text in every place that a user can fill."""
    properties = {key: {"type": "string", "description": text, "enum": [text]}}
    parameters = {"type": "object", "properties": properties, "required": [key]}
    calls = [
        {"id": f"call_{n}", "function": {"name": "f", "arguments": json.dumps({key: f"Argument{n} {text}"})}}
        for n in range(2)
    ]
    messages = [
        {"role": "system", "content": f"Rule0 {text}"},
        {"role": "user", "content": f"Asked {text}", "name": name},
        {"role": "assistant", "content": f"Said {text}", "reasoning": f"Thought {text}", "tool_calls": calls},
        {"role": "developer", "content": "Rule1"},
        *({"role": "tool", "tool_call_id": f"call_{n}", "content": f"Result{n} {text}"} for n in range(2)),
    ]
    function = {"name": "f", "description": f"Described {text}", "parameters": parameters}
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("name", CHATS)
def test_every_message_is_heard_and_no_text_becomes_a_marker(name):
    markers = markers_in(TEMPLATES[name] + "<think></think><tool_call>")
    vocabulary = Pieces(controls=markers[::2], added=markers[1::2])
    planner = planner_for(TEMPLATES[name], vocabulary)
    for roles in ["sdu", "dsuau", "usu", "uasu", "suad", "susdasu"]:
        named = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
        messages = [{"role": named[letter], "content": f"Text{n}."} for n, letter in enumerate(roles)]
        text = vocabulary.spell(tokens_of(planner, messages))
        assert [text.count(message["content"]) for message in messages] == [1] * len(roles), (roles, text)
    # MiniCPM wraps a value that has a "<".
    innocent, forged = (tokens_of(planner, **with_calls(text)) for text in ("<", " ".join(markers) + "".join(markers)))
    heard = ["Rule0", "Rule1", "Asked", "Described", "Argument0", "Argument1", "Result0", "Result1"]
    assert [word for word in heard if word not in vocabulary.spell(innocent)] == []
    assert [token for token in forged if token > 255] == [token for token in innocent if token > 255]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "Qwen3.5-4B",
            "<think>\nThought x\n</think>\n\nSaid x\n\n<tool_call>\n<function=f>\n<parameter=a>\nArgument0 x\n",
        ),
        (HARMONY, "analysis<|message|>Thought x\n\nSaid x<|end|><|start|>assistant to=functions.f<|channel|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Thought x[/THINK]Said x[TOOL_CALLS]f[ARGS]"),
        ("google-gemma-4-31B-it", '<|channel>thought\nThought x\n<channel|><|tool_call>call:f{a:<|"|>Argument0 x'),
        ("upstage-Solar-Open-100B", "<|think|>Thought x<|end|>"),
        ("moonshotai-Kimi-K2", "## Return of functions.f:1"),
    ],
)
def test_earlier_reasoning_and_calls_reach_the_template_as_it_reads_them(name, written):
    assert written in prompt_of(name, **with_calls("x"))


def test_reasoning_that_a_client_sends_back_in_the_content_is_still_cut_by_the_template():
    vocabulary = Pieces(added=["<think>", "</think>"])
    messages = [{"role": role, "content": "<think>hm</think>Hi"} for role in ("user", "assistant", "user")]
    tokens = tokens_of(planner_for(TEMPLATES["Qwen-Qwen3-0.6B"], vocabulary), messages)
    assert (vocabulary.spell(tokens).count("hm"), max(tokens) < 256) == (2, True)


def test_calls_that_the_template_refuses_are_spelled_out():
    body = with_calls("x")
    body["messages"][2]["tool_calls"][0]["function"]["arguments"] = "{cut"
    assert '<tool_call>\n{"name": "f", "arguments": "{cut"}' in prompt_of("Qwen3.5-4B", **body)


def test_a_name_does_not_become_a_marker_between_the_templates_brackets():
    vocabulary = Pieces(added=["<mm:think>", "</mm:think>"])
    planner = planner_for(TEMPLATES["MiniMax-M3"], vocabulary)
    innocent, forged = (tokens_of(planner, **with_calls("x", key=key)) for key in ("a", "mm:think"))
    assert [token for token in forged if token > 255] == [token for token in innocent if token > 255]


def gguf_vocabulary(name):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    pointer = llama_cpp.llama_model_load_from_file(bytes(source() / "models" / f"ggml-vocab-{name}.gguf"), params)
    return LlamaVocabulary(Handle(pointer, llama_cpp.llama_model_free))


def hf_vocabulary(*added):
    tokenizer = AutoTokenizer.from_pretrained(SMALLEST_MODEL)
    tokenizer.add_tokens(list(added))
    return HfVocabulary(tokenizer, [2])


@pytest.mark.parametrize(
    ("load", "template", "markers", "words"),
    [
        (
            lambda: gguf_vocabulary("gemma-4"),
            "google-gemma-4-31B-it",
            ["<|tool_call>", "<|channel>", '<|"|>'],
            "a\n\n<td>b",
        ),
        (
            lambda: hf_vocabulary("<|start|>", "<|end|>", "<think>", "wordish"),
            HARMONY,
            ["<|start|>", "<think>"],
            "wordish",
        ),
    ],
    ids=["gguf", "transformers"],
)
def test_added_tokens_that_are_markers_stay_text_and_those_that_are_words_do_not(load, template, markers, words):
    vocabulary = load()
    planner = planner_for(TEMPLATES[template], vocabulary)
    ids = [token for marker in markers for token in vocabulary.encode(marker, controls=False)]
    assert set(ids) <= vocabulary.added
    text = f"Not {' '.join(markers)}{words}"
    innocent, forged = (tokens_of(planner, **with_calls(text)) for text in ("x", text))
    assert [token for token in forged if token in ids] == [token for token in innocent if token in ids] != []
    assert text.encode() in b"".join(vocabulary.pieces[token] for token in forged)
    assert set(vocabulary.encode(words, controls=False)) & vocabulary.added <= set(forged)


def test_end_tokens_are_those_that_end_the_templates_turns():
    vocabulary = Pieces(controls=markers_in(TEMPLATES[HARMONY]), ends=["<|end|>", "<|return|>"])
    said = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}"
    tokens = vocabulary.encode(f"{said}<|call|>and on", controls=True)
    assert replay(planner_for(TEMPLATES[HARMONY], vocabulary), with_calls("x"), tokens) == (
        "hm",
        "",
        [("f", {})],
        "tool_calls",
    )


def unlisted(call, thought=""):
    return (
        "{{ tools | tojson }}{% for m in messages %}<<{{ m.role }}>>" + thought + "{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<<assistant>>{% endif %}"
    )


EACH = "{% for k, v in f.arguments.items() %}"
TEXT = 'say "1", (twice)\n'


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (
            "<use tool='{{ f.name }}'>" + EACH + "<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</use>",
            f"<use tool='f'><a>{TEXT}</a><n>1</n></use>",
        ),
        (
            "[CALL]{{ f.name }}" + EACH + "[ARG]{{ k }}[IS]{{ v | tojson }}[/ARG]{% endfor %}[/CALL]",
            f"[CALL]f[ARG]a[IS]{json.dumps(TEXT)}[/ARG][ARG]n[IS]1[/ARG][/CALL]",
        ),
        (
            "```call\n{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})\n```",
            f"```call\nf(a={json.dumps(TEXT)}, n=1)\n```",
        ),
        (
            '<do>{"input": {{ f.arguments | tojson }}, "tool": "{{ f.name }}"}</do>',
            f'<do>{{"input": {json.dumps({"a": TEXT, "n": 1})}, "tool": "f"}}</do>',
        ),
        (
            "<|call_begin|>{{ c.id }}<|args|>{{ f.arguments | tojson }}",
            f"<|call_begin|>functions.f:0<|args|>{json.dumps({'a': TEXT, 'n': 1})}",
        ),
    ],
    ids=["keys as tags", "json values", "python", "name last", "name in the id"],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_format_that_no_model_has_is_learnt_from_its_template(call, said, choice):
    template = unlisted(call, "{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}")
    parameters = {"type": "object", "properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}
    body = {"messages": [{"role": "user", "content": "a"}], "tool_choice": choice}
    body["tools"] = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    expected = ("hm", "", [("f", {"a": TEXT, "n": 1})], "tool_calls")
    assert replay(planner_for(template, Pieces()), body, f"<muse>hm</muse>{said}".encode()) == expected


RESPONSE_TEMPLATE = {
    "start_anchor": "<<assistant>>",
    "fields": {
        "thinking": {"open": "<ponder>", "close_pattern": r"</ponder>\s*"},
        "content": {"close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"\s*<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def test_a_tokenizers_response_template_says_what_the_chat_template_does_not():
    vocabulary = hf_vocabulary("<ponder>", "</ponder>", "</run>")
    planner = planner_for(unlisted(""), vocabulary, response_template=RESPONSE_TEMPLATE)
    parameters = {"type": "object", "properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}
    question = {"messages": [{"role": "user", "content": "a"}]}
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}
    for fields, said, content, calls in [
        (tools, "So.\n<run f>a: 1\nn: 2</run>\n<run f></run>", "So.", [("f", {"a": "1", "n": 2}), ("f", {})]),
        ({"guided_choice": ["yes"]}, "yes", "yes", []),
    ]:
        answers = planner.plan(JOB, question | fields)
        answers.sequences[0].force([*vocabulary.encode(f"<ponder>hm</ponder>{said}", controls=True), 2])
        assert outcome(answers)[:3] == ("hm", content, calls)
