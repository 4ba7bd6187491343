"""From messages and tools to a prompt's text, through templates of each kind."""

import base64
import io

import pytest
from PIL import Image

from inferq_shared.errors import InferqError
from inferq_shared.protocol.kinds import CHAT
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import TextModel
from inferq_worker.text.picture import Tile
from inferq_worker.text.prompts.prompt import PromptFormat
from scripted import TEMPLATE, TOKENS, Engine, Vocabulary
from templates import HERMES_CALL, LLAMA_CALL, MISTRAL_CALL, template_with_calls

USER = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does", "parameters": {"type": "object"}}}]


class OneTile:
    placeholder = None

    def layout(self, picture):
        return [Tile(picture, 0, 1)]


def prompt(template, *messages, **fields):
    model = TextModel(Engine(9000), Vocabulary(), "cpu", template, {"bos_token": "<|pause|>"}, vision=OneTile())
    request = CHAT.parse({"messages": list(messages), **fields})
    tokens = PromptFormat(model, ModelSettings(source="none")).prompts(request)[0].tokens
    return b"".join(b"#" if token < 0 else TOKENS[token] for token in tokens).decode()


def calls(*arguments):
    made = [{"id": str(n), "function": {"name": "f", "arguments": text}} for n, text in enumerate(arguments)]
    return {"role": "assistant", "tool_calls": made}


def result(n):
    return {"role": "tool", "tool_call_id": str(n), "content": f"result {n}"}


def test_a_template_that_writes_calls_but_shows_no_tools_has_them_described_in_its_own_format():
    text = prompt(template_with_calls(MISTRAL_CALL, tools="()"), USER, calls("{}"), result(0), tools=TOOLS)
    assert "write:\n[TOOL_CALLS]the function's name[ARGS]{its arguments as JSON}<|turn|>user" in text
    assert "assistant: [TOOL_CALLS]f[ARGS]{}<|turn|>tool: result 0" in text


@pytest.mark.parametrize("tools", ["tools", "(tools + [0] if tools is not none else ())"])
def test_a_plain_chat_suits_templates_that_loop_over_tools_and_those_that_test_for_none(tools):
    assert prompt(template_with_calls(HERMES_CALL, tools), USER) == "<|turn|>user: Hi<|answer|>"


def test_parallel_calls_take_turns_for_a_template_that_allows_one():
    text = prompt(template_with_calls(LLAMA_CALL), USER, calls('{"a": 0}', '{"a": 1}'), result(1), result(0), USER)
    assert text.split("<|turn|>")[2:] == [
        'assistant: {"name": "f", "parameters": {"a": 0}}',
        "tool: result 0",
        'assistant: {"name": "f", "parameters": {"a": 1}}',
        "tool: result 1",
        "user: Hi<|answer|>",
    ]


def test_a_template_that_knows_no_tools_gets_them_spelled_out():
    system = {"role": "system", "content": "Be brief."}
    text = prompt(TEMPLATE, system, USER, calls('{"a": "é"}', ""), result(0), result(1), USER, tools=TOOLS)
    instructions, *turns = text.split("<|turn|>")[1:]
    assert instructions.startswith("system: Be brief.\n\nYou can call these functions:")
    assert '<tools>\n{"name": "f", "description": "Does", "parameters": {"type": "object"}}\n</tools>' in instructions
    assert turns == [
        "user: Hi",
        'assistant: <tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        "user: <tool_response>\nresult 0\n</tool_response>\n<tool_response>\nresult 1\n</tool_response>\nHi<|answer|>",
    ]
    assert prompt(TEMPLATE, USER, tools=TOOLS, tool_choice="none") == prompt(TEMPLATE, USER)


def test_without_a_system_role_the_tools_lead_the_first_message():
    text = prompt(TEMPLATE.replace(" and not loop.first", ""), USER, tools=TOOLS)
    assert text.startswith("<|turn|>user: You can call")
    assert text.endswith("</tool_call>\n\nHi<|answer|>")


@pytest.mark.parametrize("arguments", [r'{"a": "\ud83d"}', "[" * 900 + "]" * 900, "{cut"], ids=["half", "deep", "cut"])
def test_unusable_arguments_of_an_earlier_call_stay_text(arguments):
    assert '"arguments": "' in prompt(template_with_calls(HERMES_CALL), USER, calls(arguments), result(0))


def test_earlier_reasoning_is_taken_under_vllms_name_too():
    assert prompt("{{ messages[0].reasoning_content }}", {"role": "assistant", "reasoning": "hm"}) == "hm"


@pytest.mark.parametrize("name", ["add_generation_prompt", "messages", "bos_token", "raise_exception", "namespace"])
def test_a_template_variable_that_cannot_be_set_is_refused_by_name(name):
    with pytest.raises(InferqError) as refusal:
        prompt(TEMPLATE, USER, chat_template_kwargs={name: False})
    assert (refusal.value.status, refusal.value.param) == (400, f"chat_template_kwargs.{name}")


def test_any_error_in_a_template_is_a_client_error():
    with pytest.raises(InferqError, match="division by zero"):
        prompt("{{ 1 / n }}", USER, chat_template_kwargs={"n": 0})


@pytest.mark.parametrize(("mark", "expected"), [("<img>", ":#<img>#"), ("<img{{ loop.index }}>", ": #<img>#")])
def test_a_template_places_images_for_an_engine_that_names_no_placeholder_after_one_bos(mark, expected):
    template = (
        "{{ bos_token }}{% set content = messages[0].content %}{% if content is string %}: {{ content }}{% else %}"
        f":{{% for part in content %}}{{% if part.type == 'image' %}}{mark}{{% endif %}}{{{{ part.text }}}}"
        "{% endfor %}{% endif %}<|answer|>"
    )
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    image = {"type": "image_url", "image_url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    message = {"role": "user", "content": [image, {"type": "text", "text": "<img>"}, image]}
    assert prompt(template, message) == f"<|pause|>{expected}<|answer|>"
