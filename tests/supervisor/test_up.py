import json
import subprocess

import httpx
import pytest

from harness import SCRIPTED, content, free_port, inferq, line, until
from scripted import chat


def test_the_printed_curl_line_works(stack):
    command = until(lambda: [text for text in stack.log.read_text().splitlines() if "curl" in text])[0]
    output = subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout
    assert '"content":"o"' in output
    assert output.endswith("data: [DONE]\n\n")


def test_workers_are_listed(stack):
    (worker,) = stack.http.get("/v1/workers").json()["data"]
    assert (worker["model"], worker["state"], worker["device"]) == ("scripted", "ready", "cpu")
    assert worker["pid"] == stack.children("inferq_worker")[0].pid


def test_the_data_is_private_to_its_user(stack):
    folder = stack.folder / "inferq-data"
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / "inferq.db")] == [0, 0]


@pytest.mark.parametrize("command", ["up", "api"])
def test_another_address_than_loopback_needs_a_key(tmp_path, command):
    run = inferq(command, "--host", "0.0.0.0", "--port", free_port(), cwd=tmp_path)
    assert (run.returncode, "INFERQ_API_KEY" in run.stderr) == (1, True)


def test_with_a_key_only_health_and_readiness_are_open(new_stack):
    stack = new_stack(api_key="secret").start()
    assert content(stack.run(chat("in"))) == "in"
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
        paths = ("/health", "/ready", "/v1/jobs", "/v1/models", "/v1/files", "/openapi.json")
        assert [httpx.get(stack.url + path, headers=headers).status_code for path in paths] == [200] * 2 + [401] * 4
    assert "secret" not in stack.log.read_text()


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}, {"Host": "["}]
)
def test_without_a_key_other_sites_are_refused(stack, headers):
    assert stack.http.get("/v1/jobs", headers=headers).status_code == 403
    assert stack.http.get("/v1/jobs", headers={"Origin": stack.url}).status_code == 200


def test_a_busy_port_or_data_folder_is_one_clear_error(stack):
    for arguments, cause in [([], "--port"), (["--port", free_port()], "--data-dir")]:
        run = inferq("up", *arguments, cwd=stack.folder)
        assert (run.returncode, cause in run.stderr, len(run.stderr.splitlines())) == (1, True, 1)


def test_a_model_that_cannot_load_says_why_and_the_others_serve(new_stack, tmp_path):
    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (broken / "model.safetensors").write_bytes(b"\x40\x00\x00\x00\x00\x00\x00\x00{")
    stack = new_stack({"broken": {"source": broken}, **SCRIPTED}).start(wait_for="/health")
    batch_id = stack.start_batch([line(1, chat(model="broken")), line(2, chat("fine"))])
    job = stack.run(chat(model="broken"), wait_for_model=False)
    assert (job["status"], job["error"]["code"]) == ("failed", "model_load_failed")
    assert "model.safetensors is damaged or incomplete" in job["error"]["message"]
    assert stack.openai.models.retrieve("broken").error == job["error"]
    batch = until(lambda: (batch := stack.batch(batch_id)).request_counts.completed and batch)
    assert (batch.status, batch.request_counts.failed, batch.waiting["model"]) == ("in_progress", 0, "broken")
