"""Validating, finishing, cancelling and deleting batches and files, in short steps. Each resumes after a crash."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from inferq_api.catalog import Catalog
from inferq_api.quota import Quota
from inferq_api.services.batch_input import LineReader, Scan, split_lines
from inferq_api.services.round_robin import RoundRobin, Steps, Task
from inferq_api.views.batches import result_lines
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.protocol.jobs import DEFAULT_OWNER, Status
from inferq_shared.store import batches, files
from inferq_shared.store.batches import Batch
from inferq_shared.store.database import Database
from inferq_shared.store.dialects import Lock
from inferq_shared.store.slices import in_slices

T = TypeVar("T")

_LINES_A_STEP = 500
_BYTES_A_STEP = 2 * 2**20
# Validating a file takes memory for each line, so only so many large ones are validated at once: of a key, and in all.
_LARGE_FILE_BYTES = 2**20
_LARGE_OF_A_KEY, _LARGE_IN_ALL = 3, 12


class BulkWork:
    def __init__(
        self,
        database: Database,
        catalog: Callable[[], Catalog],
        quota: Quota,
        on_lines_added: Callable[[], None],
        on_erased: Callable[[], None],
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._quota = quota
        self._on_lines_added = on_lines_added
        self._on_erased = on_erased
        self._large_owners: list[str] = []
        tasks = RoundRobin("batches", self._find_tasks)
        self.start, self.stop, self.wake = tasks.start, tasks.stop, tasks.wake

    def _find_tasks(self) -> dict[str, Task]:
        tasks = {}
        for file_id in self._database.read(files.garbage):
            tasks[f"erase {file_id}"] = Task(DEFAULT_OWNER, self._erase(partial(files.erase, file_id=file_id)))
        for batch in self._database.read(batches.needing_work):
            match batch.status:
                case "validating":
                    verb, steps = "validate", self._validate(batch)
                case "deleting":
                    verb, steps = "erase", self._erase(partial(batches.erase, batch_id=batch.id))
                case "cancelling":
                    verb, steps = "cancel", self._cancel(batch)
                case _:
                    verb, steps = "finish", self._finish(batch)
            tasks[f"{verb} {batch.id}"] = Task(batch.owner, steps)
        return tasks

    def _erase(self, change: Callable[[Connection, int, int], int]) -> Steps:
        yield from in_slices(self._database, change)
        self._on_erased()

    def _validate(self, batch: Batch) -> Steps:
        if self._database.read(files.size, batch.input_file_id) < _LARGE_FILE_BYTES:
            yield from self._add_lines(batch)
            return
        while len(self._large_owners) >= _LARGE_IN_ALL or self._large_owners.count(batch.owner) >= _LARGE_OF_A_KEY:
            yield None
        self._large_owners.append(batch.owner)
        try:
            yield from self._add_lines(batch)
        finally:
            self._large_owners.remove(batch.owner)

    def _add_lines(self, batch: Batch) -> Steps:
        self._database.require_room()
        scan = Scan(batch.endpoint)
        for group in _groups((len(line[1]), line) for line in self._lines_of(batch)):
            if not scan.add(group):
                break
            yield None
        ranks = scan.finish()
        try:
            if not scan.errors and not batch.total:
                self._quota.take(batch.owner, len(ranks))
        except InferqError as error:
            if error.code != "rate_limit_exceeded":
                raise
            scan.errors.append({"code": error.code, "message": error.message, "param": None, "line": None})
        if scan.errors:
            self._database.write(batches.refuse, batch.id, scan.errors)
            return
        start = batch.total
        reader = LineReader(self._database, batch, partial(self._catalog().choose, earlier=batch.models))
        remaining = itertools.islice(enumerate(self._lines_of(batch)), start, None)
        with self._quota.promising(batch.owner, lambda: len(ranks) - start):
            for lines in _groups(reader.read(text, ranks[index]) for index, (_, text) in remaining):
                self._database.require_room()
                if not self._database.write_under(Lock.INTAKE, batches.append_lines, batch, start, lines):
                    return
                start += len(lines)
                yield None
        self._database.write(batches.move, batch.id, "validating", "in_progress")
        self._on_lines_added()

    def _lines_of(self, batch: Batch) -> Iterator[tuple[int, bytes]]:
        return split_lines(files.read(self._database, batch.input_file_id))

    def _cancel(self, batch: Batch) -> Steps:
        if batch.succeeded + batch.failed + batch.cancelled < batch.total:
            yield from in_slices(self._database, partial(batches.cancel_lines, batch=batch))
        yield from self._write_output(self._database.read(batches.get, batch.id, None))

    def _finish(self, batch: Batch) -> Steps:
        if batch.status == "finalizing" or self._database.write(batches.move, batch.id, "in_progress", "finalizing"):
            yield from self._write_output(replace(batch, status="finalizing"))

    def _write_output(self, batch: Batch) -> Steps:
        output_id = new_id("file-") if batch.succeeded else None
        error_id = new_id("file-") if batch.succeeded < batch.total else None
        outputs: list[tuple[str | None, str, list[Status]]] = [
            (output_id, "output", ["succeeded"]),
            (error_id, "error", ["failed", "cancelled"]),
        ]
        with files.discarded_on_error(self._database, *filter(None, (output_id, error_id))):
            for file_id, which, statuses in outputs:
                if file_id:
                    records, name = result_lines(self._database, batch, statuses), f"{batch.id}_{which}.jsonl"
                    yield from files.write_in_steps(
                        self._database, file_id, batch.owner, name, "batch_output", records, batch.output_lifetime_s
                    )
            self._database.write(
                batches.close, batch.id, batch.status, output_file_id=output_id, error_file_id=error_id
            )


def _groups(lines: Iterator[tuple[int, T]]) -> Iterator[list[T]]:
    """Each line comes after its size in bytes."""
    group, size = [], 0
    for line_bytes, line in lines:
        group.append(line)
        size += line_bytes
        if len(group) == _LINES_A_STEP or size >= _BYTES_A_STEP:
            yield group
            group, size = [], 0
    if group:
        yield group
