import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import content, text_of, until
from scripted import chat, script


def test_a_job_is_accepted_and_ends_with_the_openai_response(stack):
    body = {"kind": "chat", "request": chat("hello"), "metadata": {"row": 7}, "priority": 2, "timeout_s": 60}
    response = stack.http.post("/v1/jobs", json=body)
    assert response.status_code == 202
    assert (response.json()["status"], response.json()["attempts"]) == ("queued", 0)
    job = stack.http.get(response.headers["location"], params={"wait": 60}).json()
    assert content(job) == "hello"
    assert job["result"]["id"] == job["id"]
    assert (job["metadata"], job["priority"], job["attempts"], job["error"]) == ({"row": 7}, 2, 1, None)
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    assert job["tokens_per_second"] > 0


def test_a_job_without_a_model_goes_to_the_first(stack):
    job = stack.run({"prompt": script("raw") + "<|answer|>"}, kind="completion")
    assert (job["model"], job["result"]["choices"][0]["text"]) == ("scripted", "raw")


def test_a_long_poll_that_runs_out_returns_the_job_as_it_is(stack, gate):
    job_id = stack.submit(chat("a", {"wait": gate}, "b"))
    stack.wait_for_text(job_id)
    assert stack.job(job_id, wait=0.05)["status"] == "running"
    gate.touch()
    assert content(stack.ended(job_id)) == "ab"


def test_subscribing_live_late_or_from_any_event_gives_every_event_once(stack, gate):
    job_id = stack.submit(chat("añ", {"wait": gate}, "🦊b"))
    with stack.subscribe(job_id) as events:
        live = [next(events) for _ in range(3)]
    with stack.subscribe(job_id, live[-1]["id"]) as events:
        live.append(next(events))
        gate.touch()
        live += events
    assert [event["event"] for event in live[:3]] == ["status", "status", "delta"]
    assert [event["data"]["status"] for event in (live[0], live[1], live[-1])] == ["queued", "running", "succeeded"]
    assert text_of(live) == content(live[-1]["data"]) == "añ🦊b"
    assert len({event["id"] for event in live}) == len(live)
    assert text_of(late := stack.events(job_id)) == "añ🦊b"
    assert late[:2] + late[-1:] == live[:2] + live[-1:]
    for count, event in enumerate(live, 1):
        rest = stack.events(job_id, event["id"])
        assert text_of(live[:count] + rest) == "añ🦊b"
        assert [e["event"] for e in live[:count] + rest if e["event"] != "delta"] == ["status", "status", "done"]


def test_a_fast_long_answer_reaches_a_subscriber_whole(stack, gate):
    job_id = stack.submit(chat("a", {"wait": gate}, {"random": 1500}))
    with stack.subscribe(job_id) as events:
        seen = [next(events) for _ in range(3)]
        gate.touch()
        seen += events
    assert text_of(seen) == content(seen[-1]["data"])


def test_cancelling_a_running_job_ends_its_stream_and_frees_its_slot(stack, gate):
    job_ids = [stack.submit(chat("a", {"wait": gate})) for _ in range(4)]
    for job_id in job_ids:
        stack.wait_for_text(job_id)
    with stack.subscribe(job_ids[0]) as events:
        assert stack.http.post(f"/v1/jobs/{job_ids[0]}/cancel").json()["status"] == "cancelled"
        assert list(events)[-1]["data"]["status"] == "cancelled"
    assert content(stack.run(chat("next"))) == "next"


def test_cancelling_an_ended_job_keeps_its_result(stack):
    job = stack.run(chat("kept"))
    assert stack.http.post(f"/v1/jobs/{job['id']}/cancel").json() == job


def test_a_job_past_its_timeout_fails(stack, gate):
    job = stack.run(chat({"wait": gate}), timeout_s=0.1)
    assert (job["status"], job["error"]["code"], job["attempts"]) == ("failed", "timeout", 1)


def test_a_deleted_job_is_gone_and_its_subscriber_is_told(stack, gate):
    job_id = stack.submit(chat("a", {"wait": gate}))
    with stack.subscribe(job_id) as events:
        next(event for event in events if event["event"] == "delta")
        assert stack.http.delete(f"/v1/jobs/{job_id}").json()["deleted"]
        assert list(events)[-1]["data"]["error"]["code"] == "not_found"
    for method, path in [("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("DELETE", "")]:
        assert stack.http.request(method, f"/v1/jobs/{job_id}{path}").status_code == 404


def test_the_list_is_newest_first_and_its_cursor_survives_a_deletion(stack):
    job_ids = [stack.run(chat("x"))["id"] for _ in range(4)]
    failed = stack.run(chat({"raise": "no"}))["id"]
    assert stack.jobs(status="failed")[0]["id"] == failed
    first = stack.http.get("/v1/jobs", params={"limit": 2, "status": "succeeded"}).json()
    stack.http.delete(f"/v1/jobs/{first['last_id']}")
    second = stack.jobs(limit=2, after=first["last_id"], kind="chat", model="scripted")
    assert first["has_more"]
    assert [job["id"] for job in first["data"] + second] == job_ids[::-1]
    assert stack.jobs(model="another") == []


def test_an_idempotency_key_makes_one_job_and_refuses_another_body(stack):
    together = threading.Barrier(8)

    def post(word):
        return stack.http.post(
            "/v1/jobs", json={"kind": "chat", "request": chat(word)}, headers={"Idempotency-Key": "once"}
        )

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: (together.wait(), post("a"))[1], range(8)))
    assert len({response.json()["id"] for response in responses}) == 1
    assert (post("b").status_code, post("b").json()["error"]["code"]) == (409, "idempotency_conflict")
    assert stack.ended(post("a").json()["id"])["attempts"] == 1


def test_an_urgent_job_overtakes_running_ones_which_then_finish(stack, gate):
    slow = [stack.submit(chat("a", {"wait": gate}, "b")) for _ in range(4)]
    for job_id in slow:
        stack.wait_for_text(job_id)
    assert content(stack.run(chat("urgent"), priority=0)) == "urgent"
    gate.touch()
    assert [(content(job), job["attempts"]) for job in map(stack.ended, slow)] == [("ab", 1)] * 4


def test_an_engine_error_fails_that_job_alone(stack, gate):
    neighbour = stack.submit(chat("a", {"wait": gate}, "b"))
    stack.wait_for_text(neighbour)
    events = stack.events(stack.submit(chat("xy", {"raise": "boom"})))
    job = events[-1]["data"]
    assert (job["status"], job["error"]["type"], job["attempts"]) == ("failed", "server_error", 1)
    assert "boom" in job["error"]["message"]
    gate.touch()
    assert content(stack.ended(neighbour)) == "ab"
    assert content(stack.run(chat("next"))) == "next"


def test_jobs_wait_by_priority_for_a_model_that_is_loading(new_stack, gate):
    stack = new_stack({"scripted": {"source": gate, "engine": "scripted:load"}}, lease_s=1).start(wait_for="/health")
    until(lambda: stack.http.get("/v1/models").json()["data"][0]["state"] == "loading")
    job_ids = [stack.submit(chat("x"), priority=priority) for priority in (5, 9, 0, 5)]
    assert [stack.job(job_id)["position"] for job_id in job_ids] == [2, 4, 1, 3]
    assert stack.http.post(f"/v1/jobs/{job_ids.pop()}/cancel").json()["attempts"] == 0
    assert stack.job(job_ids[0], wait=2.5)["status"] == "queued"
    assert stack.http.get("/ready").status_code == 503
    gate.touch()
    assert [(content(job), job["attempts"]) for job in map(stack.ended, job_ids)] == [("x", 1)] * 3
    assert gate.with_suffix(".loads").read_text() == "load\n"


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"kind": "chat", "request": chat("x", model="gpt-5")}, 404, "scripted"),
        ({"kind": "poem", "request": chat("x")}, 400, "kind"),
        ({"kind": "chat"}, 400, "request"),
        ({"kind": "chat", "request": {"messages": []}}, 400, "messages"),
        ({"kind": "chat", "request": {"messages": [{"role": "user"}]}}, 400, "content is required"),
        ({"kind": "chat", "request": {"messages": [{"role": "user", "content": 3}]}}, 400, "messages[0].content"),
        ({"kind": "chat", "request": chat("x", temperature=-1)}, 400, "temperature"),
        ({"kind": "chat", "request": chat("x", max_tokens=0)}, 400, "max_tokens"),
        ({"kind": "chat", "request": chat("x", stop=[""])}, 400, "stop"),
        ({"kind": "chat", "request": chat("x", temprature=1)}, 400, "temprature"),
        ({"kind": "chat", "request": chat("x", audio={"voice": "alloy"})}, 400, "audio"),
        ({"kind": "chat", "request": chat("x"), "priority": 10}, 400, "priority"),
        ({"kind": "chat", "request": chat("x"), "timeout_s": 0}, 400, "timeout_s"),
        ({"kind": "completion", "request": {"prompt": ["a", "b"], "n": 65}}, 400, "prompt"),
        ({"kind": "image", "request": {"prompt": "a"}}, 404, "image"),
        ({"kind": "vision", "request": chat("x")}, 400, "vision"),
        ([], 400, "object"),
    ],
)
def test_a_bad_job_is_refused_by_name(stack, body, status, named):
    response = stack.http.post("/v1/jobs", json=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"", "JSON"),
        (b"{", "JSON"),
        (b"\xff\xfe{\x00}\x00", "UTF-8"),
        (b'{"kind": "chat", "request": {"temperature": NaN}}', "NaN"),
        (b'{"kind": "completion", "request": {"prompt": "\\ud83d"}}', "surrogate"),
        (b'{"kind": "completion", "request": {"prompt": "a"}, "metadata": {"\\ud83d": 1}}', "surrogate"),
        (b"[" * 100_000, "JSON"),
        (b'{"metadata": ' + b"[" * 300 + b"]" * 300 + b"}", "deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_usable_json_is_refused(stack, data, named):
    response = stack.http.post("/v1/jobs", content=data)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_nul_and_line_separators_are_stored_and_stay_on_one_line(stack):
    text = "a\x00b\u2028c\u2029d\x85e\r\nf"
    job = stack.run(chat(text), metadata={text: text})
    assert (content(job), job["metadata"]) == (text, {text: text})
    assert text_of(stack.events(job["id"])) == text


def test_an_oversized_body_is_refused_whether_or_not_it_declares_its_size(stack):
    data = b" " * (32 * 2**20 + 1)
    for body in (data, iter([data])):
        response = stack.http.post("/v1/jobs", content=body)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


@pytest.mark.parametrize(
    ("method", "path", "code"),
    [("POST", "/v1/audio/speech", "not_found"), ("POST", "/v1/responses/compact", "method_not_allowed")],
)
def test_an_unknown_route_names_the_routes(stack, method, path, code):
    error = stack.http.request(method, path).json()["error"]
    assert (error["code"], error["message"].startswith(f"There is no route {method} {path}. The routes")) == (
        code,
        True,
    )
    assert all(path in error["message"] for path in stack.http.get("/openapi.json").json()["paths"])


def test_a_base_url_without_its_version_is_pointed_out(stack):
    assert "must end in /v1" in stack.http.post("/chat/completions", json=chat()).json()["error"]["message"]


def test_other_mistakes_also_have_openais_shape(stack):
    job_id = stack.run(chat("x"))["id"]
    responses = [
        stack.http.get("/v1/nothing"),
        stack.http.put("/v1/jobs"),
        stack.http.get("/v1/jobs", params={"limit": 0}),
        stack.http.get(f"/v1/jobs/{job_id}", params={"wait": "nan"}),
        stack.http.get(f"/v1/jobs/{job_id}/events", headers={"Last-Event-ID": "soon"}),
    ]
    assert [(r.status_code, r.json()["error"]["type"]) for r in responses] == [
        (status, "invalid_request_error") for status in (404, 405, 400, 400, 400)
    ]
    assert "/v1/jobs" in stack.http.get("/openapi.json").json()["paths"]
