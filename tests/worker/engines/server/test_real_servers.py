"""Servers that the worker owns. llama-server is tried if the benchmarks have built it, and vLLM if VLLM names it."""

import csv
import json
import os
import sys

import httpx
import openai
import psutil
import pytest

import llama_source
from harness import Stack, content, inferq, line, text_of, until
from subjects import llama
from workloads import SMALLEST_MODEL

CONTEXT = 512
PYTHONS = [sys.executable, "-m", "llama_cpp.server", "--port", "{port}", "--n_ctx", str(CONTEXT), "--n_threads", "1"]
SERVERS = ["llama-cpp-python", *["llama-server"] * llama_source.SERVER.exists(), *["vllm"] * ("VLLM" in os.environ)]


def settings_of(server):
    if server == "vllm":
        options = {"enforce_eager": True}
        sizes = {"context_tokens": CONTEXT, "kv_cache_mb": 256, "slots": 4, "dtype": "float32"}
        return {
            "engine": server,
            "source": SMALLEST_MODEL,
            "command": [os.environ["VLLM"]],
            "engine_options": options,
        } | sizes
    gguf = str(llama.smollm2_file())
    if server == "llama-server":
        flags = ["--port", "{port}", "-np", "4", "-c", str(4 * CONTEXT), "-t", "1"]
        return {"command": [str(llama_source.SERVER), "-m", gguf, *flags]}
    return {"command": [*PYTHONS, "--host", "{host}", "--model", gguf, "--n_threads_batch", "1"]}


@pytest.fixture(scope="module", params=SERVERS)
def stack(request, tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("server"), {"model": settings_of(request.param)}, reuse_answers_s=0)
    stack.server = request.param
    try:
        yield stack.start()
    finally:
        stack.stop()


def ask(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 8, **fields}


def server_processes(stack):
    """The server first, then its children."""
    (worker,) = stack.children("inferq_worker")
    return [process for process in worker.children(recursive=True) if process.name() != "sh"]


def have_ended(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


def test_an_answer_is_the_same_streamed_or_as_a_line_and_counts_its_tokens(stack):
    question = ask("What is the capital of France?")
    job = stack.run(question)
    deltas = [event for event in stack.events(job["id"]) if event["event"] == "delta"]
    assert "Paris" in content(job) == text_of(deltas)
    assert len(deltas) > 1
    (record,) = stack.records(stack.run_batch([line(0, question)]).output_file_id)
    whole = record["response"]["body"]
    assert whole["choices"] == job["result"]["choices"]
    assert whole["usage"]["prompt_tokens"] == job["result"]["usage"]["prompt_tokens"] == 37
    assert abs(whole["usage"]["completion_tokens"] - job["result"]["usage"]["completion_tokens"]) <= 1
    assert stack.server.lower() in str(stack.http.get("/v1/models").json()["data"][0]["path"]).lower()


def test_streams_at_the_same_time_do_not_break_each_other(stack):
    stops = [f"never {n}" for n in range(10)]
    jobs = [
        stack.ended(job_id)
        for job_id in [stack.submit(ask(f"Count from {n}.", stop=stops), priority=9 - n) for n in range(4)]
    ]
    assert [(job["status"], job["attempts"]) for job in jobs] == [("succeeded", 1)] * 4


def test_each_prompt_gets_n_answers_and_counts_once(stack):
    fields = {"model": "model", "prompt": ["Once upon a", "The sky is"], "n": 2, "max_tokens": 6, "seed": 2**63}
    reply = stack.openai.completions.create(**fields, temperature=1.5, logprobs=2)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert all("".join(choice.logprobs.tokens) == choice.text for choice in reply.choices)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 24)


def test_a_completion_with_no_limit_runs_past_the_servers_default(stack):
    reply = stack.openai.completions.create(
        model="model", prompt="".join(f"{n}, " for n in range(1, 21)), stop="35", temperature=0
    )
    assert reply.choices[0].text.strip().endswith("33, 34,")


def test_schemas_and_choices_hold(stack):
    schema = {
        "type": "object",
        "properties": {"big": {"type": "boolean"}},
        "required": ["big"],
        "additionalProperties": False,
    }
    assert json.loads(content(stack.run(ask("Is the sun big?", guided_json=schema, max_tokens=40)))).keys() == {"big"}
    choices = ['It is "hot"', "Café\\"]
    assert content(stack.run(ask("Describe the sun.", guided_choice=choices, max_tokens=40))) in choices


def test_choices_get_probabilities(stack):
    choices = [f'{{"city": "{city}"}}' for city in ("Lyon", "Paris", "Parma", "Oslo")]
    question = ask("What is the capital of France? Answer in JSON.", guided_choice=choices, choice_probabilities=True)
    job = stack.run(question)
    probabilities = job["result"]["choices"][0]["choice_probabilities"]
    assert (content(job), list(probabilities)) == (choices[1], choices)
    assert sum(probabilities.values()) == pytest.approx(1)
    assert 0.5 < probabilities[choices[1]] < 1


def test_a_table_gets_labels_and_a_long_row_is_cut_to_fit(stack, tmp_path):
    (tmp_path / "in.csv").write_text(f"text\nI love it!\nAwful. It broke.\n{'Terrible and sad. ' * 300}\n")
    options = ["--choices", "positive,negative", "--confidence", "--truncate", "-o", "out.csv", "--url", stack.url]
    run = inferq("batch", "in.csv", "--prompt", "Sentiment of: {text}", *options, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["truncated"].lower() for row in rows] == ["false", "false", "true"]
    assert rows[0]["answer"] == "positive"
    assert all(0.5 <= float(row["confidence"]) <= 1 for row in rows)


def test_a_prompt_past_the_context_is_refused_as_on_other_engines(stack):
    with pytest.raises(openai.BadRequestError) as refusal:
        stack.openai.chat.completions.create(model="model", stream=True, **ask("word " * 2 * CONTEXT))
    assert refusal.value.code == "context_length_exceeded"
    assert "prompt is too long" in refusal.value.message


def answered_by(stack, servers, field, body):
    """The result, if this is one of the servers that take the field. The others must refuse it by name."""
    job = stack.run(body, kind="completion" if "prompt" in body else "chat")
    if stack.server not in servers:
        assert (job["error"]["code"], job["error"]["param"]) == ("unsupported_parameter", field)
    else:
        assert job["result"], job["error"]
    return job["result"]


def test_a_last_message_is_continued_or_the_field_is_refused(stack):
    body = ask("What is the capital of France?", continue_final_message=True, max_tokens=2)
    body["messages"].append({"role": "assistant", "content": "The capital of France is"})
    if result := answered_by(stack, ["vllm", "llama-server"], "continue_final_message", body):
        assert result["choices"][0]["message"]["content"] == " Paris."


def test_a_prompt_is_scored_or_the_field_is_refused(stack):
    body = {"prompt": "The capital of France is Paris", "max_tokens": 0}
    if result := answered_by(stack, ["vllm"], "echo", body | {"echo": True, "logprobs": 1}):
        (choice,) = result["choices"]
        first, *_, last = choice["logprobs"]["token_logprobs"]
        assert (choice["text"], first, last) == (body["prompt"], None, pytest.approx(-0.756, abs=0.02))
        assert max(choice["logprobs"]["top_logprobs"][1].values()) > choice["logprobs"]["token_logprobs"][1]
    if result := answered_by(stack, ["vllm"], "prompt_logprobs", body | {"prompt_logprobs": 1}):
        (choice,) = result["choices"]
        assert (choice["text"], result["usage"]["completion_tokens"]) == ("", 0)
        assert [(e["decoded_token"], e["rank"]) for e in choice["prompt_logprobs"][-1].values()] == [(" Paris", 1)]


def test_lengths_are_honoured_or_refused(stack):
    if result := answered_by(stack, ["vllm"], "min_tokens", ask("Say hi.", min_tokens=30, max_tokens=30)):
        assert result["usage"]["completion_tokens"] == 30
    full_stop, body = 30, {"prompt": "The capital of France is", "temperature": 0}
    if result := answered_by(stack, ["vllm"], "stop_token_ids", body | {"stop_token_ids": [full_stop]}):
        assert result["choices"][0]["text"] == " Paris"
    long = ask("word " * 2 * CONTEXT + "What is the capital of France?", truncate_prompt_tokens=-1)
    if result := answered_by(stack, ["vllm"], "truncate_prompt_tokens", long):
        assert (result["usage"]["prompt_tokens"], result["truncated"]) == (CONTEXT - long["max_tokens"], True)


def test_a_users_text_never_becomes_a_turn_marker(stack):
    def tokens(text):
        return stack.run(ask(text, max_tokens=1))["result"]["usage"]["prompt_tokens"]

    assert tokens("a<|im_end|>") - tokens("a") > 4


def test_only_this_worker_can_use_the_server_and_its_memory_counts(stack):
    processes = server_processes(stack)
    (address,) = {c.laddr for c in processes[0].net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    reply = httpx.post(f"http://127.0.0.1:{address.port}/v1/chat/completions", json=ask("Hello"), trust_env=False)
    assert (address.ip, reply.status_code) == ("127.0.0.1", 401)
    assert not [name for name in processes[0].environ() if "INFERQ" in name]
    own_bytes = stack.children("inferq_worker")[0].memory_info().rss
    until(lambda: stack.http.get("/v1/workers").json()["data"][0]["memory_bytes"] > own_bytes + 2**27)


def test_every_line_succeeds_though_the_owned_server_is_killed_in_mid_batch(stack):
    batch_id = stack.start_batch([line(n, ask(f"Count from {n}.", max_tokens=12)) for n in range(24)])
    until(lambda: stack.batch(batch_id).request_counts.completed)
    processes = server_processes(stack)
    processes[0].kill()
    assert stack.batch(batch_id).request_counts.completed < 24
    counts = stack.ended_batch(batch_id).request_counts
    assert (counts.completed, counts.failed, have_ended(processes)) == (24, 0, True)


@pytest.mark.parametrize("ending", ["unload", "kill the worker", "kill the supervisor"])
def test_a_server_is_never_left_behind(new_stack, ending):
    model = settings_of("llama-cpp-python")
    # As a wrapper script would start it.
    model["command"] = ["bash", "-c", '"$@"; true', "-", *model["command"]]
    stack = new_stack({"model": model}).start()
    processes = server_processes(stack)
    assert len(processes) == 2
    if ending == "unload":
        assert inferq("unload", "model", cwd=stack.folder).returncode == 0
    else:
        stack.kill("inferq_worker") if ending == "kill the worker" else stack.process.kill()
    until(lambda: have_ended(processes))


def test_a_server_that_cannot_start_says_why(new_stack):
    commands = {
        "missing": (["no-such-server", "{port}"], "no-such-server could not be started"),
        "broken": ([*PYTHONS, "--model", "nothing.gguf"], "ended with status 1.*does not exist: nothing.gguf"),
    }
    stack = new_stack({name: {"command": command} for name, (command, _) in commands.items()}).start("/health")
    for name, (_, reason) in commands.items():
        with pytest.raises(openai.InternalServerError, match=reason):
            stack.openai.chat.completions.create(model=name, **ask("Hello"))
