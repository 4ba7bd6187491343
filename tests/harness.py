"""Real inferq processes for tests, and ways to talk to them."""

import copy
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil

INFERQ = [sys.executable, "-m", "inferq"]
SCRIPTED = {"scripted": {"source": "none", "engine": "scripted:load", "slots": 4}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, timeout_s=120):
    """Wait for a state that sends no event. Returns the condition's value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
    return value


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("INFERQ_")}
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
        **variables,
    }


def inferq(*arguments, cwd, **variables):
    command = [*INFERQ, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=120)


def parse_events(lines):
    event = {}
    for line in lines:
        if not line and event:
            yield event
            event = {}
        elif line and not line.startswith(":"):
            name, _, value = line.partition(": ")
            event[name] = json.loads(value) if name == "data" and value != "[DONE]" else value


def text_of(events):
    return "".join(event["data"]["content"] for event in events if event["event"] == "delta")


def content(job):
    assert job["status"] == "succeeded", job
    return job["result"]["choices"][0]["message"]["content"]


def line(custom_id, body, url="/v1/chat/completions"):
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def ask(*items, **options):
    """A request for a response, in which the scripted engine says these items."""
    return {"model": "scripted", "input": json.dumps(items, default=str, ensure_ascii=False), **options}


def job_id_of(response):
    return response.id.replace("resp_", "job_")


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class Stack:
    """`inferq up`, or another of its commands, in a folder of its own."""

    def __init__(self, folder, models=SCRIPTED, command=("up",), **settings):
        self.folder = folder
        self.command = command
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / "log"
        config = [
            f"{name} = {json.dumps(value)}" for name, value in {"port": self.port, "drain_s": 0, **settings}.items()
        ]
        for model, options in models.items():
            config += [f"[models.{json.dumps(model)}]", *(f"{k} = {_toml(v)}" for k, v in options.items())]
        folder.mkdir(exist_ok=True)
        (folder / "inferq.toml").write_text("\n".join(config), "utf-8")
        key = settings.get("api_key")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
        self.process = None
        self.variables = {}

    def start(self, wait_for="/ready", output=None, hang_up=signal.SIG_DFL):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*INFERQ, *self.command],
                cwd=self.folder,
                env=environment(**self.variables),
                stdout=output or log,
                stderr=output or log,
                # Whatever the tests themselves were started under.
                preexec_fn=lambda: signal.signal(signal.SIGHUP, hang_up),
            )
        if wait_for:
            until(lambda: self.answers(wait_for), timeout_s=240)
        return self

    def answers(self, path):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get(path).is_success
        return False

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.process.wait(60)

    def children(self, word=""):
        children = psutil.Process(self.process.pid).children()
        with suppress(psutil.NoSuchProcess):
            return [child for child in children if word in " ".join(child.as_dict(["cmdline"])["cmdline"] or ())]
        return self.children(word)

    def kill(self, word):
        until(lambda: [child for child in self.children(word) if child.status() != psutil.STATUS_ZOMBIE])[0].kill()

    def as_key(self, name, *options):
        """This stack as a new key sees it."""
        return self.with_key(inferq("keys", "create", name, *options, cwd=self.folder).stdout.strip())

    def with_key(self, key):
        user = copy.copy(self)
        user.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120)
        user.openai = self.openai.with_options(api_key=key)
        return user

    def submit(self, request, kind="chat", **options):
        response = self.http.post("/v1/jobs", json={"kind": kind, "request": request, **options})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id, wait=0):
        return self.http.get(f"/v1/jobs/{job_id}", params={"wait": wait}).raise_for_status().json()

    def ended(self, job_id):
        return self.job(job_id, wait=100)

    def run(self, request, **options):
        return self.ended(self.submit(request, **options))

    def jobs(self, **filters):
        return self.http.get("/v1/jobs", params={"limit": 1000, **filters}).json()["data"]

    @contextmanager
    def subscribe(self, job_id, last_event_id=None):
        headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
        with self.http.stream("GET", f"/v1/jobs/{job_id}/events", headers=headers) as response:
            yield parse_events(response.raise_for_status().iter_lines())

    def events(self, job_id, last_event_id=None):
        with self.subscribe(job_id, last_event_id) as events:
            return list(events)

    @contextmanager
    def follow_response(self, response_id, **params):
        """The raw events, since the openai package stops at an error."""
        with self.http.stream("GET", f"/v1/responses/{response_id}", params={"stream": True, **params}) as response:
            yield (event["data"] for event in parse_events(response.raise_for_status().iter_lines()))

    def response_events(self, response_id, **params):
        with self.follow_response(response_id, **params) as events:
            return list(events)

    def wait_for_text(self, job_id):
        with self.subscribe(job_id) as events:
            next(event for event in events if event["event"] == "delta")

    def start_batch(self, data, endpoint="/v1/chat/completions", **options):
        data = data if isinstance(data, bytes) else jsonl(data)
        upload = self.openai.files.create(file=("input.jsonl", data), purpose="batch")
        return self.openai.batches.create(
            input_file_id=upload.id, endpoint=endpoint, completion_window="24h", **options
        ).id

    def batch(self, batch_id):
        return self.openai.batches.retrieve(batch_id)

    def ended_batch(self, batch_id):
        until(lambda: self.batch(batch_id).status in ("completed", "failed", "cancelled"), timeout_s=240)
        return self.batch(batch_id)

    def run_batch(self, data, **options):
        return self.ended_batch(self.start_batch(data, **options))

    def records(self, file_id):
        return [json.loads(text) for text in self.openai.files.content(file_id).text.splitlines()]

    def answers_of(self, batch):
        choices = {r["custom_id"]: r["response"]["body"]["choices"][0] for r in self.records(batch.output_file_id)}
        return {custom_id: choice["message"]["content"] for custom_id, choice in choices.items()}


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {_toml(item)}" for name, item in value.items()) + "}"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
