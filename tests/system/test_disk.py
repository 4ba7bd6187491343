"""Deleted data gives its space back, in short writes, even on a full disk."""

import random
import subprocess
from types import SimpleNamespace

import pytest

from harness import content, jsonl, line, until
from inferq_shared.settings import Settings
from inferq_shared.store import slices
from inferq_shared.store.database import open_database
from scripted import chat

MB = 2**20


def bulky_lines(megabytes, gate):
    rng = random.Random(0)
    return jsonl(line(n, chat({"wait": gate}, user=rng.randbytes(5000).hex())) for n in range(100 * megabytes))


def database_bytes(stack):
    return sum(
        path.stat().st_size for path in (stack.folder / "inferq-data").glob("inferq.db*") if "reserve" not in path.name
    )


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_deleting_a_batch_and_its_files_shrinks_the_database(new_stack, gate):
    stack = new_stack().start()
    batch_id = stack.start_batch(bulky_lines(20, gate))
    until(lambda: stack.batch(batch_id).status == "in_progress")
    stack.openai.batches.cancel(batch_id)
    assert (len(stack.records(stack.ended_batch(batch_id).error_file_id)), database_bytes(stack) > 40 * MB) == (
        2000,
        True,
    )
    stack.http.delete(f"/v1/batches/{batch_id}").raise_for_status()
    for file in stack.openai.files.list().data:
        stack.openai.files.delete(file.id)
    until(lambda: database_bytes(stack) < 3 * MB, timeout_s=30)


def test_a_full_disk_is_reported_and_can_be_cleared_through_inferq(small_disk, new_stack, gate):
    stack = new_stack(data_dir=str(small_disk)).start()
    job_id = stack.submit(chat("a", {"wait": gate}, "b"))
    batch_id = stack.start_batch(bulky_lines(26, gate))
    until(lambda: "disk is full" in stack.http.get("/ready").text)
    assert stack.http.post("/v1/jobs", json={"kind": "chat", "request": chat()}).status_code == 503
    gate.touch()
    file_id = stack.openai.batches.cancel(batch_id).input_file_id
    stack.http.delete(f"/v1/batches/{batch_id}").raise_for_status()
    stack.openai.files.delete(file_id)
    until(lambda: stack.answers("/ready"))
    assert (content(stack.ended(job_id)), content(stack.run(chat("next")))) == ("ab", "next")


def test_a_slice_shrinks_when_its_rows_are_slow_and_grows_when_they_are_quick(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(slices, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda _: None))

    def change(_, done, limit):
        clock.now += limit * (0.01 if done < 30 else 0.00005)
        return limit if done < 5000 else 0

    counts = list(slices.in_slices(open_database(Settings(data_dir=tmp_path)), change))
    assert (counts[:3], 490 < counts[-1] <= 500) == ([16, 2, 2], True)
