"""Several gateways and workers, webhooks, metrics and a batch's progress."""

import http.server
import json
import os
import queue
import threading

import pytest
import standardwebhooks
from prometheus_client.parser import text_string_to_metric_families

from harness import SCRIPTED, ask, content, line, text_of, until
from scripted import chat

LOOPBACK = ["127.0.0.1/32"]


def test_two_gateways_and_two_pinned_workers_share_only_redis_and_postgresql(new_stack, redis_server, postgres, gate):
    shared = {"redis_url": redis_server.url, "database_url": postgres.new_database()}
    cores = sorted(os.sched_getaffinity(0))
    cores = [cores[0], cores[-1]]
    first, second = (new_stack({}, ["api"], **shared).start(wait_for=None) for _ in range(2))
    for core in cores:
        models = {"scripted": {**SCRIPTED["scripted"], "cpus": str(core), "aliases": ["gpt-4o"]}}
        new_stack(models, ["worker", "scripted"], **shared).start(wait_for=None)
    until(lambda: first.answers("/ready") and second.answers("/ready"))
    until(lambda: [worker["state"] for worker in first.http.get("/v1/workers").json()["data"]] == ["ready"] * 2)
    workers = second.http.get("/v1/workers").json()["data"]
    assert sorted(sorted(os.sched_getaffinity(worker["pid"])) for worker in workers) == [[core] for core in cores]

    text = "a\x00\u2028é"
    job_id = first.submit(chat(text, {"wait": gate}, "b"), metadata={text: text})
    with second.subscribe(job_id) as events:
        seen = [next(events) for _ in range(3)]
        batch_id = first.start_batch([line(f"{n}\x00", chat({"wait": gate}, str(n))) for n in range(100)])
        until(lambda: len(second.jobs(status="running")) >= 16)
        gate.touch()
        seen += events
    assert (text_of(seen), seen[-1]["data"]["metadata"]) == (text + "b", {text: text})
    assert second.answers_of(second.ended_batch(batch_id)) == {f"{n}\x00": str(n) for n in range(100)}
    response = first.openai.responses.create(**ask(text, {"wait": gate}, model="gpt-4o", background=True))
    events = second.response_events(response.id)
    assert first.response_events(response.id, starting_after=4) == events[5:]
    assert second.openai.responses.create(input=text, previous_response_id=response.id).output_text == text
    assert {job["attempts"] for job in first.jobs()} == {1}
    assert [path.name for path in first.folder.iterdir() if path.is_dir()] == []


@pytest.fixture
def receiver():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), server.status
            self.send_response(status)
            self.end_headers()
            server.received.put((body, dict(self.headers), status))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.status, server.url = (
            queue.Queue(),
            200,
            f"http://127.0.0.1:{server.server_port}/?token=t0p",
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_webhooks_are_signed_and_sent_for_every_kind_of_ending(new_stack, receiver, gate):
    stack = new_stack(allowed_networks=LOOPBACK).start()
    secret = stack.http.get("/v1/webhooks/secret").json()["secret"]
    bodies = {"job.succeeded": chat("hi"), "job.failed": chat({"raise": "no"}), "job.cancelled": chat({"wait": gate})}
    expected = {event: stack.submit(body, webhook_url=receiver.url) for event, body in bodies.items()}
    stack.http.post(f"/v1/jobs/{expected['job.cancelled']}/cancel")
    expected["batch.completed"] = stack.start_batch([line(1, chat())], extra_body={"webhook_url": receiver.url})
    responses = {
        "response.completed": ask("hi"),
        "response.incomplete": ask("hi", max_output_tokens=1),
        "response.failed": ask({"raise": "no"}),
        "response.cancelled": ask({"wait": gate}),
    }
    hook = {"background": True, "extra_body": {"webhook_url": receiver.url}}
    expected |= {event: stack.openai.responses.create(**body, **hook).id for event, body in responses.items()}
    stack.openai.responses.cancel(expected["response.cancelled"])
    deliveries = [receiver.received.get(timeout=60)[:2] for _ in expected]
    events = {
        event["type"]: event["data"] for event in (standardwebhooks.Webhook(secret).verify(*d) for d in deliveries)
    }
    assert {event: data["id"] for event, data in events.items()} == expected
    assert content(events["job.succeeded"]) == "hi"
    assert events["response.completed"]["output"][0]["content"][0]["text"] == "hi"
    assert stack.openai.webhooks.unwrap(*deliveries[0], secret=secret).id == deliveries[0][1]["webhook-id"]


def test_a_webhook_is_tried_again_after_a_restart_with_the_same_id(new_stack, receiver):
    secret = "whsec_" + "A" * 32
    stack, receiver.status = new_stack(allowed_networks=LOOPBACK, webhook_secret=secret).start(), 500
    stack.submit(chat("hi"), webhook_url=receiver.url)
    refused = receiver.received.get(timeout=60)
    until(lambda: "Trying again" in stack.log.read_text())
    stack.stop()
    receiver.status = 204
    stack.start()
    body, headers, _ = until(lambda: (delivery := receiver.received.get(timeout=60))[2] == 204 and delivery)
    assert standardwebhooks.Webhook(secret).verify(body, headers) == json.loads(refused[0])
    assert "t0p" not in stack.log.read_text()


def test_a_webhook_to_a_private_address_is_refused(stack, receiver):
    for url in (receiver.url, receiver.url.replace("127.0.0.1", "localhost"), "file:///none"):
        response = stack.http.post("/v1/jobs", json={"kind": "chat", "request": chat(), "webhook_url": url})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "webhook_url")
    # This spelling of loopback shows only once it is resolved.
    job_id = stack.submit(chat(), webhook_url=receiver.url.replace("127.0.0.1", "2130706433"))
    until(lambda: f"{job_id} failed: 2130706433 is not a public address" in stack.log.read_text())
    assert receiver.received.empty()
    job_id = stack.submit(chat(), webhook_url="http://a..test/")
    until(lambda: f"{job_id} failed: UnicodeError" in stack.log.read_text())


def test_metrics_count_queues_tokens_reuse_and_failures(new_stack, gate, tmp_path):
    stack = new_stack({**SCRIPTED, "slow": {"source": tmp_path / "never", "engine": "scripted:load"}}).start("/health")
    jobs = [stack.run(chat("abc", temperature=0)) for _ in range(2)]
    stack.run(chat({"raise": "no"}))
    stack.submit(chat(model="slow"))
    families = text_string_to_metric_families(stack.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    value = {(s.name.removeprefix("inferq_"), *sorted(s.labels.values())): s.value for s in samples}
    assert (value["queue_depth", "slow"], value["queue_depth", "scripted"]) == (1, 0)
    assert value["queue_age_seconds", "slow"] >= 0
    assert (value["jobs_total", "scripted", "succeeded"], value["failures_total", "engine_error", "scripted"]) == (2, 1)
    assert (value["tokens_total", "output", "scripted"], value["reused_answers_total", "scripted"]) == (8, 1)
    assert value["tokens_total", "cached", "scripted"] == jobs[1]["result"]["usage"]["prompt_tokens"]
    assert value["time_to_first_token_seconds_bucket", "+Inf", "scripted"] == 1
    assert any(sample.value > 10**7 for sample in samples if sample.name == "inferq_worker_memory_bytes")


def test_a_running_batch_shows_its_rate_and_gives_its_finished_lines(stack, gate):
    batch_id = stack.start_batch([line("slow", chat({"wait": gate})), line("done", chat("yes")), line("bad", {})])
    batch = until(lambda: (batch := stack.batch(batch_id)).request_counts.completed and batch)
    assert batch.progress["lines_per_second"] > 0 <= batch.progress["seconds_left"]
    lines = stack.http.get(f"/v1/batches/{batch_id}/results").text.splitlines()
    assert [json.loads(text)["custom_id"] for text in lines] == ["done", "bad"]
