"""Databases that earlier releases wrote. Each file in tests/data is a dump of one."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from harness import content, text_of
from inferq_shared.settings import Settings
from inferq_shared.store import supervisors, workers
from inferq_shared.store.database import open_database

DATA = Path(__file__).parents[1] / "data"


def test_a_database_of_the_first_schema_gives_every_job_back(new_stack):
    stack = new_stack()
    (stack.folder / "inferq-data").mkdir()
    with closing(sqlite3.connect(stack.folder / "inferq-data/inferq.db")) as connection:
        connection.executescript((DATA / "first_schema.sql").read_text("utf-8"))
    expected = json.loads((DATA / "first_schema.json").read_text("utf-8"))
    (stack.folder / "resume").touch()
    stack.start().http.headers["Authorization"] = f"Bearer {expected['key']}"
    for path, stored in expected["objects"].items():
        assert stored.items() <= stack.http.get(path).json().items()
    for path, text in expected["contents"].items():
        assert stack.http.get(path).text == text
    assert [text_of(stack.events(job_id)) for job_id in expected["streams"]] == list(expected["streams"].values())
    assert [content(stack.ended(job_id)) for job_id in expected["unfinished"]] == ["later"] * 2


@pytest.fixture(params=["sqlite", "postgresql"])
def killed(request, tmp_path):
    """The URL of a database of schema 0001 whose `inferq up` was killed in mid-work, and what its API had shown."""
    dump = (DATA / f"killed_0001.{request.param}.sql").read_text("utf-8")
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/old.db"
        with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
            connection.executescript(dump)
    else:
        with psycopg.connect(url := request.getfixturevalue("postgres").new_database()) as connection:
            connection.execute(dump)
    return url, json.loads((DATA / f"killed_0001.{request.param}.json").read_text("utf-8"))


def test_a_database_of_the_first_schema_opens_whole_and_its_unfinished_work_ends(new_stack, killed):
    url, expected = killed
    stack = new_stack(database_url=url)
    (stack.folder / "resume").touch()
    stack.start()
    shown = {path: stack.http.get(path).text.replace(',"waiting":null', "") for path in expected["ended"]}
    assert shown == expected["ended"]
    assert {job_id: content(stack.ended(job_id)) for job_id in expected["jobs"]} == expected["jobs"]
    for batch_id, answers in expected["batches"].items():
        batch = stack.ended_batch(batch_id)
        assert (stack.answers_of(batch), batch.request_counts.failed) == (answers, 1)
        again = {"input_file_id": batch.input_file_id, "endpoint": batch.endpoint}
        replayed = stack.http.post("/v1/batches", json=again, headers={"Idempotency-Key": batch.input_file_id})
        assert replayed.json()["id"] == batch_id


def test_supervisors_move_to_their_own_table_with_their_sizes_and_commands(killed):
    database = open_database(Settings(database_url=killed[0]))
    records = {record.model: record for record in database.read(supervisors.known)}
    assert {name: (r.state, r.resident) for name, r in records.items()} == {
        "scripted": ("loaded", True),
        "idle": ("unloaded", False),
    }
    assert records["scripted"].memory_bytes > 10**7
    assert database.read(supervisors.commands) == {"idle": (False, records["idle"].applied_command_at)}
    assert [worker.id.partition("_")[0] for worker in database.read(workers.known)] == ["worker"]
    database.engine.dispose()
