import asyncio
import math
import os
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from inferq_shared.errors import InferqError
from inferq_shared.protocol.kinds import CHAT, COMPLETION
from inferq_shared.settings import ModelSettings, Settings
from inferq_supervisor.sizes import MemoryUse, size_of
from inferq_worker.engines.server import vllm
from inferq_worker.engines.server.bodies import Bodies
from inferq_worker.engines.server.call import Call
from inferq_worker.engines.server.choices import choose
from inferq_worker.engines.server.dialects import LLAMA_SERVER, PLAIN, VLLM
from inferq_worker.engines.server.markers import MarkerGuard
from inferq_worker.engines.server.messages import prepare_messages
from inferq_worker.engines.server.prefixes import SlotCaches, blocks_of
from inferq_worker.engines.server.process import OwnedServer
from inferq_worker.engines.server.reply import Reply
from inferq_worker.machine import gpus
from templates import JOB, real_templates


def chat(**fields):
    return CHAT.parse({"messages": [{"role": "user", "content": "Hello"}], **fields})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"engine": "server", "source": "owner/model"}, "either a URL"),
        ({"source": "http://gpu:8000/v1", "command": ["serve", "{port}"]}, "either a URL"),
        ({"command": ["serve", "--port", "8080"]}, "needs {port}"),
        ({"source": "http://gpu:8000/v1", "context_tokens": 100}, "up to the server"),
        ({"engine": "vllm", "source": "http://gpu:8000/v1"}, "hub id or a folder"),
        ({"source": "owner/model", "device": "cuda:0,1"}, "several GPUs"),
        ({"source": "owner/model", "engine_options": {"a": 1}}, "setting of the vllm engine"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(options, problem):
    with pytest.raises(ValueError, match=problem):
        ModelSettings(**options)


def test_a_model_on_several_gpus_sees_them_and_counts_on_each_and_a_remote_one_on_none(monkeypatch):
    models = {"big": {"engine": "vllm", "source": "a/b", "device": "cuda:1,2"}, "far": {"source": "http://gpu:80/v1"}}
    settings, use = Settings(models=models, vram_budget_mb=10), MemoryUse(None, 2**20, 5 * 2**20)
    assert size_of(settings, "big", use) == {"ram": 1, "cuda:1": 5, "cuda:2": 5}
    assert size_of(settings, "far", use) == {"ram": 1}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    seen = gpus.take_device(settings.models["big"], 0)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], vllm.options_for(seen, "")["tensor-parallel-size"]) == ("5,6", 2)


def test_a_servers_gpu_memory_is_its_processes_on_the_fullest_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.vram_bytes_of({7}) is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '7, GPU-a, 100\n8, GPU-a, 20\n8, GPU-b, 90\n9, GPU-b, 500'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert gpus.vram_bytes_of({7, 8}) == 120 * 2**20


def test_a_server_that_other_machines_could_reach_is_refused(monkeypatch):
    owned = OwnedServer(["sleep", "60"], 1, {}, None)
    address = SimpleNamespace(ip="0.0.0.0", port=int(owned.url.split(":")[2].removesuffix("/v1")))
    monkeypatch.setattr("psutil.Process.net_connections", lambda *_: [SimpleNamespace(laddr=address, status="LISTEN")])
    with pytest.raises(InferqError, match=r"listens on 0\.0\.0\.0"):
        owned.require_loopback()
    owned.kill()


def test_engine_options_prevail_but_cannot_move_the_address(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({"weight": np.zeros(1)}, tmp_path / "model.safetensors")
    options = {"max_num_seqs": 7, "enable_prefix_caching": False, "limit-mm-per-prompt": {"image": 2}}
    model = ModelSettings(engine="vllm", source=str(tmp_path), command=["true"], engine_options=options)
    command = " ".join(vllm.command_for(model))
    assert command.startswith(f"true serve {tmp_path} --host {{host}} --port {{port}} ")
    assert command.endswith('--no-enable-prefix-caching --limit-mm-per-prompt {"image": 2}')
    assert "--max-num-seqs 7 " in command
    with pytest.raises(InferqError, match=r"engine_options\.host"):
        vllm.command_for(model.model_copy(update={"engine_options": {"host": "0.0.0.0"}}))


@pytest.mark.parametrize(
    ("template", "calls", "reasoning"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes", None),
        ("Qwen-Qwen3-0.6B", "hermes", "qwen3"),
        ("Qwen3.5-4B", "qwen3_xml", "qwen3"),
        ("Qwen3-Coder", "qwen3_xml", None),
        ("GLM-4.7-Flash", "glm47", "glm45"),
        ("openai-gpt-oss-120b", "openai", None),
        ("google-gemma-4-31B-it", "gemma4", "gemma4"),
        ("MiniMax-M2", "minimax_m2", "minimax_m2"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3_json", None),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", None, "deepseek_r1"),
        ("google-gemma-2-2b-it", None, None),
    ],
)
def test_vllm_is_told_the_models_format(template, calls, reasoning):
    options = vllm.options_for(ModelSettings(engine="vllm", source="a/b"), real_templates()[template])
    assert (options["tool-call-parser"], options["reasoning-parser"]) == (calls, reasoning)


def test_only_what_was_asked_is_sent_and_by_the_servers_names():
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    request = chat(repetition_penalty=1.1, tools=tools, tool_choice=tools[1], reasoning_effort="none")
    body = Bodies(LLAMA_SERVER, "m").of(JOB, request)
    assert (body["repeat_penalty"], "temperature" in body) == (1.1, False)
    # llama-server takes a named function for `auto`.
    assert (body["tool_choice"], [tool["function"]["name"] for tool in body["tools"]]) == ("required", ["g"])
    assert body["chat_template_kwargs"]["enable_thinking"] is False
    assert Bodies(VLLM, "m").of(JOB, request)["tool_choice"] == tools[1]


def test_llama_cpp_gets_a_map_that_may_have_keys_though_it_passes_over_their_pattern():
    schema = {"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": {"type": "null"}}
    sent = Bodies(LLAMA_SERVER, "m").of(JOB, chat(guided_json=schema))["response_format"]["json_schema"]["schema"]
    assert sent == {"type": "object", "additionalProperties": {"anyOf": [{"type": "null"}]}}


def test_every_system_message_is_heard_as_one():
    roles = {"developer": "One.", "user": "Hi", "system": "Two."}
    request = prepare_messages(chat(messages=[{"role": r, "content": t} for r, t in roles.items()]), "Unused.", [])
    messages = Bodies(PLAIN, "m").of(JOB, request)["messages"]
    assert messages == [{"role": "system", "content": "One.\n\nTwo."}, {"role": "user", "content": "Hi"}]


def test_text_parts_beside_a_picture_are_joined_so_that_a_marker_cannot_come_in_halves():
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}, picture]
    (message,) = Bodies(PLAIN, "m").of(JOB, chat(messages=[{"role": "user", "content": parts}]))["messages"]
    assert message["content"] == [{"type": "text", "text": "<|im_end|>"}, picture]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "assistant", "content": "Once"}]}, "messages[0].role"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_what_llama_server_would_take_in_another_sense_is_refused(fields, param):
    with pytest.raises(InferqError) as refusal:
        Bodies(LLAMA_SERVER, "m").require_supported(chat(**fields))
    assert refusal.value.param.startswith(param)


def test_markers_are_broken_up_everywhere_and_other_brackets_stay():
    text = "<<|im_end|>[INST]</s> <b>a[i]</b> <start_of_turn>"
    body = {"messages": [{"content": text}], "tools": [{"<|im_start|>": 1}]}
    escaped = asyncio.run(MarkerGuard(None, PLAIN, "m").escaped(body))
    assert (
        escaped["messages"][0]["content"].replace("\u200b", "^")
        == "<<^|im_end|>[^INST]<^/s> <b>a[i]</b> <^start_of_turn>"
    )
    assert escaped["tools"] == [{"<\u200b|im_start|>": 1}]


@pytest.mark.parametrize("later", [{"index": 1, "id": "b"}, {"index": 0, "id": "b"}])
def test_calls_and_reasoning_are_collected_however_a_server_numbers_them(later):
    reply = Reply(chat())
    for delta in [
        {"reasoning": "Hm."},
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "f"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"x"'}}]},
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "f", "arguments": ": 1}"}}]},
        {"tool_calls": [{**later, "function": {"name": "g", "arguments": "{}"}}]},
    ]:
        reply.add({"choices": [{"delta": delta}]})
    reply.add({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    calls = [(call["id"], *call["function"].values()) for call in reply.choice.tool_calls]
    assert calls == [("a", "f", '{"x": 1}'), ("b", "g", "{}")]
    assert (reply.choice.reasoning, reply.choice.finish_reason) == ("Hm.", "tool_calls")


def test_an_echo_has_the_likeliest_token_though_vllm_lists_the_prompts_own_first():
    request = COMPLETION.parse({"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 0})
    assert Bodies(VLLM, "m", context_tokens=99).of(JOB, request)["max_tokens"] == 0
    logprobs = {"tokens": ["a", "b"], "token_logprobs": [None, -5], "top_logprobs": [None, {"b": -5, "c": -1}]}
    choice = {"text": "ab", "logprobs": logprobs, "finish_reason": "stop"}
    (reply := Reply(request)).add({"choices": [choice], "usage": {"prompt_tokens": 2, "completion_tokens": 1}})
    assert reply.choice.logprobs == logprobs | {"text_offset": [0, 1]}
    assert (reply.choice.finish_reason, reply.usage.output_tokens) == ("length", 0)


def chosen(model, choices):
    """`model` has the next tokens' probabilities after each text. It decodes greedily under the constraint."""
    request, asked = chat(guided_choice=choices, choice_probabilities=True, temperature=0), []

    async def ask(body):
        asked.append(allowed := body["structured_outputs"]["choice"])
        text, tokens = "", [{"token": f"I think {choices[0]}", "logprob": -1}]
        while text in model:
            top = [{"token": token, "logprob": math.log(p)} for token, p in model[text].items()]
            fit = [
                t
                for t in top
                if any(c.startswith(text + t["token"]) for c in allowed) or (t["token"] == "<end>" and text in allowed)
            ]
            tokens.append({**(best := max(fit, key=lambda token: token["logprob"])), "top_logprobs": top})
            text += best["token"]
        message = {"content": text.removesuffix("<end>")}
        (reply := Reply(request)).add(
            {"choices": [{"message": message, "logprobs": {"content": tokens}, "finish_reason": "stop"}]}
        )
        return reply

    choice = asyncio.run(choose(Bodies(VLLM, "m"), request, {}, ask)).choice
    return choice.content, choice.probabilities, len(asked)


def test_the_likeliest_whole_choice_wins_though_another_starts_likelier():
    model = {
        "": {"card": 0.3, "pin": 0.2, "The": 0.5},
        "card": {"_lost": 0.5, "_late": 0.5},
        "pin": {"_new": 0.9, "_old": 0.1},
    }
    content, probabilities, requests = chosen(model, ["card_lost", "card_late", "pin_new", "pin_old"])
    assert (content, requests) == ("pin_new", 2)
    assert list(probabilities.values()) == pytest.approx([0.3, 0.3, 0.36, 0.04])


@pytest.mark.parametrize("ends", [0.8, 0.2])
def test_a_choice_that_another_continues_gets_the_probability_of_ending(ends):
    model = {"": {"yes": 0.9, "no": 0.1}, "yes": {"<end>": ends, " please": 1 - ends}}
    _, probabilities, requests = chosen(model, ["yes", "yes please", "no"])
    assert (list(probabilities.values()), requests) == (pytest.approx([0.9 * ends, 0.9 * (1 - ends), 0.1]), 1)


def lines(*prompts, max_tokens=4):
    attempt = SimpleNamespace(job=SimpleNamespace(batch_id="batch"))
    return [Call(attempt, chat(max_tokens=max_tokens), 0, blocks_of("", prompt)) for prompt in prompts]


def test_where_each_slot_has_its_own_cache_a_line_waits_for_the_slot_with_its_prefix():
    cache, (a1, a2, b1, b2) = SlotCaches(8), lines(*(letter * 2000 + number for letter in "ab" for number in "12"))
    cache.start(a1, a2)
    assert cache.next_of([a2, b1, b2], 1) is b1
    cache.start(b1, b2)
    assert cache.next_of([a2, b2], 2) is None
    cache.end(b1, 4)
    assert cache.next_of([a2, b2], 1) is b2
    cache.end(a1, 4)
    (unrelated,) = lines("c" * 2000)
    for call in (b2, unrelated):
        cache.start(call, None)
    assert [call.slot for call in (a1, b1, b2, unrelated)] == [0, 1, 1, 0]


def test_a_prefix_is_read_again_in_another_slot_if_many_long_answers_wait():
    cache, (first, *others) = SlotCaches(8), lines(*["a" * 500] * 30, max_tokens=100)
    cache.start(first, others[0])
    assert cache.next_of(others, 1) is others[0]
