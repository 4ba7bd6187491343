import os

import psutil
import pytest

from harness import SCRIPTED, content, inferq, line, until
from inferq_worker.engines.weights.checkpoints import checkpoint_files
from scripted import chat

MODEL = SCRIPTED["scripted"]


def state(stack, name="scripted"):
    return stack.http.get(f"/v1/models/{name}").json().get("state")


def workers(stack):
    return stack.http.get("/v1/workers").json()["data"]


def ready_workers(stack, count):
    return until(lambda: len(found := [w for w in workers(stack) if w["state"] == "ready"]) == count and found)


def fragile(source, text="", **options):
    source.write_text(text)
    return {**MODEL, "source": source, "engine": "fragile:load", **options}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_each_replica_has_its_own_device_and_cores(new_stack, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    model = fragile(tmp_path / "model", device=["cpu", "cuda:1"], cpus=[str(first), str(last)])
    cpu, gpu = sorted(ready_workers(new_stack({"scripted": model}).start(), 2), key=lambda worker: worker["device"])
    assert (cpu["device"], cpu["cpus"], cpu["threads"]) == ("cpu", [first], 1)
    assert (gpu["device"], gpu["cpus"], gpu["vram_bytes"]) == ("cuda:1", [last], 2**30)
    assert [os.sched_getaffinity(worker["pid"]) for worker in (cpu, gpu)] == [{first}, {last}]
    assert sorted((tmp_path / "model.seen").read_text().splitlines()) == ["cpu ", "cuda:0 7"]


def test_a_model_loads_at_its_first_job_and_unloads_when_idle(new_stack):
    stack = new_stack({"scripted": {**MODEL, "idle_unload_s": 0.5}}).start()
    assert (state(stack), workers(stack), stack.children("inferq_worker")) == ("unloaded", [], [])
    assert content(stack.run(chat("first"))) == "first"
    until(lambda: state(stack) == "unloaded")
    assert stack.children("inferq_worker") == []
    assert stack.answers_of(stack.run_batch([line(1, chat("again"))])) == {"1": "again"}


def test_unloading_on_another_machine_waits_for_jobs_and_ends_the_process(new_stack, redis_server, tmp_path, gate):
    shared = {"redis_url": redis_server.url, "database_url": f"sqlite:///{tmp_path}/shared.db"}
    gateway = new_stack({}, ["api"], **shared).start(wait_for="/health")
    machine = new_stack({"org/name": MODEL}, ["worker", "org/name", "--device", "cpu"], **shared).start(wait_for=None)
    (worker,) = ready_workers(gateway, 1)
    job_id = gateway.submit(chat("a", {"wait": gate}, "b", model="org/name"))
    gateway.wait_for_text(job_id)
    assert gateway.http.post("/v1/models/org/name/unload").json()["state"] == "unloading"
    gate.touch()
    assert (content(job := gateway.ended(job_id)), job["attempts"]) == ("ab", 1)
    assert inferq("unload", "org/name", cwd=gateway.folder).stdout == "org/name is unloaded.\n"
    assert not psutil.pid_exists(worker["pid"])
    assert gateway.answers("/ready")
    assert content(gateway.run(chat("back", model="org/name"))) == "back"
    assert gateway.http.post("/v1/models/org/other/load").json()["error"]["code"] == "model_not_found"
    machine.stop()
    assert state(gateway, "org/name") == "away"
    assert gateway.http.post("/v1/models/org/name/load").status_code == 503
    waiting = gateway.submit(chat("waited", model="org/name"))
    machine.start(wait_for=None)
    assert content(gateway.ended(waiting)) == "waited"


def test_under_a_budget_models_take_turns_with_their_work_grouped(new_stack, tmp_path, gate):
    models = {name: fragile(tmp_path / name, idle_unload_s=600, memory_mb=60) for name in "ab"}
    stack = new_stack(models, memory_budget_mb=100).start()
    job_ids = [stack.submit(chat("x", {"wait": gate}, model="a"))]
    stack.wait_for_text(job_ids[0])
    job_ids += [stack.submit(chat("x", model=name)) for name in "bababa"]
    until(lambda: state(stack, "b") == "loading")
    assert [worker["model"] for worker in workers(stack)] == ["a"]
    gate.touch()
    assert [(content(job), job["attempts"]) for job in map(stack.ended, job_ids)] == [("x", 1)] * 7
    assert (state(stack, "a"), len(stack.children("inferq_worker"))) == ("unloaded", 1)
    assert [len((tmp_path / f"{name}.seen").read_text().splitlines()) for name in "ab"] == [1, 1]


def test_a_model_with_endless_work_gives_way_after_its_turn(new_stack):
    # Their sizes are not known, so each loads alone.
    models = {name: {**MODEL, "idle_unload_s": 600, "turn_s": 0.5} for name in "ab"}
    stack = new_stack(models, memory_budget_mb=10).start()
    batch_id = stack.start_batch([line(n, chat({"random": 300}, model="a")) for n in range(5000)])
    until(lambda: stack.batch(batch_id).request_counts.completed)
    assert content(stack.run(chat("in", model="b"))) == "in"
    done = stack.batch(batch_id).request_counts.completed
    until(lambda: stack.batch(batch_id).request_counts.completed > done)
    assert stack.batch(batch_id).request_counts.failed == 0


def test_a_load_that_keeps_crashing_fails_the_model_until_it_is_loaded_again(new_stack, tmp_path):
    source = tmp_path / "model"
    stack = new_stack({"scripted": fragile(source, "crash")}).start(wait_for="/health")
    error = stack.run(chat("lost"), wait_for_model=False)["error"]
    assert (error["code"], "3 times in a row. It was killed" in error["message"]) == ("model_load_failed", True)
    assert stack.openai.models.retrieve("scripted").error == error
    source.write_text("raise")
    run = inferq("load", "scripted", cwd=stack.folder)
    assert (run.returncode, "bad weights" in run.stderr) == (1, True)
    source.write_text("")
    stack.http.post("/v1/models/scripted/load").raise_for_status()
    assert content(stack.run(chat("found"))) == "found"
    assert inferq("load", "scripted", cwd=stack.folder).stdout == "scripted is ready.\n"


def test_pull_finds_files_without_loading_them_and_goes_on_after_a_failure(tmp_path):
    (tmp_path / "junk.gguf").write_text("not a model")
    run = inferq("pull", "./missing.pth", "junk.gguf", cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert (run.returncode, run.stdout) == (1, "junk.gguf: junk.gguf\n")
    assert "There is no file missing.pth" in run.stderr


def test_pull_takes_one_copy_of_the_weights():
    others = ["pytorch_model.bin", "consolidated.safetensors", "training_args.bin", "onnx/model.onnx", "onnx/a.json"]
    assert checkpoint_files([*others, "config.json", "model.safetensors"]) == ["model.safetensors", "config.json"]
    assert checkpoint_files(others) == ["pytorch_model.bin"]
