import re
import subprocess
import sys

import pytest

from harness import Stack, ask, content, inferq, line, until
from scripted import chat


def make_key(stack, name, *options):
    return inferq("keys", "create", name, *options, cwd=stack.folder).stdout.strip()


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("keys"))
    stack.keys = {name: make_key(stack, name, *options) for name, *options in (["a"], ["b"], ["root", "--admin"])}
    try:
        yield stack.start()
    finally:
        stack.stop()


def routes(stack):
    paths = stack.with_key(stack.keys["root"]).http.get("/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def test_every_route_but_health_and_readiness_needs_a_key(keyed):
    statuses = {path: keyed.http.request(method, path).status_code for method, path in routes(keyed)}
    assert {path for path, status in statuses.items() if status != 401} == {"/health", "/ready"}
    until(lambda: "inferq is ready" in keyed.log.read_text())


def test_a_key_sees_only_what_is_its_own(keyed):
    a, b = (keyed.with_key(keyed.keys[name]) for name in "ab")
    batch = a.run_batch([line(1, chat("secret"))])
    ids = {"job_id": a.run(chat("secret"))["id"], "batch_id": batch.id, "file_id": batch.output_file_id, "index": 0}
    ids["response_id"] = (response := a.openai.responses.create(**ask("secret"))).id
    by_id = [(method, path.format(**ids)) for method, path in routes(keyed) if "_id}" in path]
    assert len(by_id) >= 16
    assert {b.http.request(method, path).status_code for method, path in by_id} == {404}
    assert [b.http.get(f"/v1/{name}").json()["data"] for name in ("jobs", "files", "batches")] == [[]] * 3
    assert b.jobs(batch_id=batch.id) == []
    stolen = {"input_file_id": batch.input_file_id, "endpoint": "/v1/chat/completions"}
    assert b.http.post("/v1/batches", json=stolen).status_code == 404
    assert b.http.get(f"/v1/responses/{response.id}", params={"stream": True}).status_code == 404
    thefts = [ask(previous_response_id=response.id), {"input": [{"id": response.output[0].id}]}]
    codes = ["previous_response_not_found", "not_found"]
    assert [b.http.post("/v1/responses", json=body).json()["error"]["code"] for body in thefts] == codes
    lines = b.run_batch([line(n, body, "/v1/responses") for n, body in enumerate(thefts)], endpoint="/v1/responses")
    assert [record["error"]["code"] for record in b.records(lines.error_file_id)] == codes
    assert a.openai.responses.retrieve(response.id) == response
    assert (content(a.job(ids["job_id"])), a.answers_of(batch)) == ("secret", {"1": "secret"})


def test_keys_share_no_prefix_answer_idempotency_key_or_webhook_secret(keyed):
    a, root = (keyed.with_key(keyed.keys[name]) for name in ("a", "root"))
    body = chat("a long shared prompt " * 5, temperature=0, extra_headers={"Idempotency-Key": "same"})
    first, second = (user.openai.chat.completions.create(**body) for user in (a, root))
    assert (first.id == second.id, second.usage.prompt_tokens_details.cached_tokens) == (False, 0)
    assert a.http.get("/v1/webhooks/secret").json() != root.http.get("/v1/webhooks/secret").json()


def test_managing_models_and_reading_metrics_need_an_admin_key(keyed):
    for method, path in [("POST", "/v1/models/scripted/load"), ("GET", "/metrics")]:
        responses = [keyed.with_key(keyed.keys[name]).http.request(method, path) for name in ("a", "root")]
        assert (responses[0].status_code, responses[1].is_success) == (403, True)


def test_keys_are_stored_hashed_and_reach_no_log_and_nor_do_prompts(keyed):
    job = keyed.with_key(keyed.keys["a"]).run(chat({"raise": "confidential"}))
    log = until(lambda: job["id"] in (text := keyed.log.read_text()) and text)
    stored = b"".join(path.read_bytes() for path in (keyed.folder / "inferq-data").iterdir())
    assert "confidential" not in log
    assert not any(key in log or key.encode() in stored for key in keyed.keys.values())


def test_the_first_key_closes_the_gateway_and_revoking_it_does_not_open_it(new_stack):
    stack = new_stack().start()
    user = stack.with_key(make_key(stack, "only"))
    job = user.run(chat("mine"))
    assert stack.http.get("/v1/jobs").status_code == 401
    assert inferq("keys", "create", "only", cwd=stack.folder).returncode == 1
    assert inferq("keys", "revoke", "only", cwd=stack.folder).returncode == 0
    until(lambda: user.http.get("/v1/jobs").status_code == 401)
    assert stack.http.get("/v1/jobs").status_code == 401
    assert inferq("keys", "list", cwd=stack.folder).stdout.startswith("only\trevoked")
    assert stack.with_key(make_key(stack, "only")).job(job["id"]) == job


def test_cors_is_off_until_origins_are_configured(stack, new_stack):
    def preflight(stack, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return stack.http.options("/v1/jobs", headers=headers).headers.get("access-control-allow-origin")

    allowed = new_stack(cors_origins=["https://app.test"]).start(wait_for="/health")
    assert [preflight(stack, "https://app.test"), preflight(allowed, "https://other.test")] == [None, None]
    assert preflight(allowed, "https://app.test") == "https://app.test"
    origins = ("https://app.test", "https://other.test")
    assert [allowed.http.get("/v1/jobs", headers={"Origin": origin}).status_code for origin in origins] == [200, 403]


def test_past_its_limit_of_jobs_a_key_is_told_when_to_try_again(new_stack, gate):
    stack = new_stack(max_unfinished_jobs=3).start()
    assert stack.run_batch([line(n, chat()) for n in range(4)]).errors.data[0].code == "rate_limit_exceeded"
    job_ids = [stack.submit(chat({"wait": gate})) for _ in range(3)]
    response = stack.http.post("/v1/jobs", json={"kind": "chat", "request": chat()})
    assert (response.status_code, response.headers["retry-after"]) == (429, "2")
    gate.touch()
    assert {stack.ended(job_id)["status"] for job_id in job_ids} == {"succeeded"}
    until(lambda: stack.http.post("/v1/jobs", json={"kind": "chat", "request": chat()}).status_code == 202)


def test_past_the_limit_of_subscribers_polling_still_works(new_stack, gate):
    stack = new_stack(max_subscribers=1).start()
    job_id = stack.submit(chat({"wait": gate}))
    with stack.subscribe(job_id) as events:
        next(events)
        assert stack.http.get(f"/v1/jobs/{job_id}/events").status_code == 429
        assert stack.http.post("/v1/chat/completions", json=chat()).status_code == 429
        assert stack.job(job_id)["id"] == job_id


def test_schemathesis_finds_no_server_error(new_stack, postgres):
    stack = new_stack(database_url=postgres.new_database()).start()
    options = ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=25", "--seed=1", "--no-color"]
    options += ["--generation-database=none", "--suppress-health-check=all", "--exclude-path-regex=load$"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{stack.url}/openapi.json", *options]
    run = subprocess.run(command, cwd=stack.folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert int(re.search(r"(\d+) generated", run.stdout)[1]) > 200
    assert "Traceback" not in stack.log.read_text()
