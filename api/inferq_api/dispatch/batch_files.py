"""Turns a batch's input file into jobs, and its ended jobs into output files. Either resumes after a crash."""

import itertools
import logging
from collections.abc import Callable, Iterator

from inferq_api.catalog import Catalog
from inferq_api.dispatch.batch_input import split_lines, survey, to_line
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Job, Json
from inferq_shared.process import Loop
from inferq_shared.requests import ENDPOINT_KINDS
from inferq_shared.store import batches, files, jobs
from inferq_shared.store.batches import Batch, Line
from inferq_shared.store.database import Database
from inferq_shared.store.paging import Page

log = logging.getLogger(__name__)

# One write holds at most this much, so that workers' lease renewals get the database in between.
_LINES_A_WRITE = 1000
_BYTES_A_WRITE = 4 * 2**20


class BatchFiles:
    def __init__(self, database: Database, catalog: Callable[[], Catalog], on_lines_added: Callable[[], None]) -> None:
        self._database = database
        self._catalog = catalog
        self._on_lines_added = on_lines_added
        loop = Loop("batch files", self._turn, interval_s=5)
        self.start, self.stop, self.wake = loop.start, loop.stop, loop.wake

    def _turn(self) -> None:
        for batch in self._database.read(batches.needing_file_work):
            try:
                if batch.status == "validating":
                    self._read_input(batch)
                else:
                    self._write_output(batch)
            except Exception:
                log.exception("Could not process %s. It will be tried again.", batch.id)
        for file_id in self._database.read(files.garbage):
            self._database.write(files.erase, file_id)

    def _read_input(self, batch: Batch) -> None:
        found = survey(split_lines(files.read(self._database, batch.input_file_id)))
        if found.errors:
            self._database.write(batches.move, batch.id, "validating", "failed", errors=found.errors)
            return
        start = batch.total
        for lines in self._line_groups(batch, found.ranks):
            if not self._database.write(batches.append_lines, batch, start, lines):
                return
            start += len(lines)
        self._database.write(batches.move, batch.id, "validating", "in_progress")
        self._on_lines_added()

    def _line_groups(self, batch: Batch, ranks: list[int]) -> Iterator[list[Line]]:
        """The lines that are not yet jobs, a write's worth at a time."""
        catalog = self._catalog()
        ranked = zip(split_lines(files.read(self._database, batch.input_file_id)), ranks, strict=True)
        group, size = [], 0
        for (_, text), rank in itertools.islice(ranked, batch.total, None):
            group.append(to_line(text, rank, batch.endpoint, catalog))
            size += len(text)
            if len(group) == _LINES_A_WRITE or size >= _BYTES_A_WRITE:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _write_output(self, batch: Batch) -> None:
        status = batch.status
        if status == "in_progress":
            if not self._database.write(batches.move, batch.id, status, "finalizing"):
                return
            status = "finalizing"
        output_id = self._write_file(batch, "output") if batch.succeeded else None
        error_id = self._write_file(batch, "error") if batch.succeeded < batch.total else None
        self._database.write(batches.close, batch.id, status, output_file_id=output_id, error_file_id=error_id)

    def _write_file(self, batch: Batch, which: str) -> str:
        wanted = (job for job in self._jobs(batch) if (job.status == "succeeded") == (which == "output"))
        records = (jsontext.dump(_to_record(job)) + b"\n" for job in wanted)
        return files.write(self._database, f"{batch.id}_{which}.jsonl", "batch_output", records)

    def _jobs(self, batch: Batch) -> Iterator[Job]:
        # An image job's result can be many megabytes.
        size = 4 if ENDPOINT_KINDS[batch.endpoint] == "image" else 500
        after, more = None, True
        while more:
            found, more = self._database.read(jobs.page, Page(size, after, ascending=True), batch_id=batch.id)
            yield from found
            after = found[-1].id


def _to_record(job: Job) -> Json:
    response, error = None, job.error
    if job.status == "cancelled":
        error = InferqError("This line was cancelled before it finished.", "batch_cancelled").to_json()
    elif error:
        response = {"status_code": InferqError.from_json(error).status, "request_id": job.id, "body": {"error": error}}
    else:
        response = {"status_code": 200, "request_id": job.id, "body": job.result}
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
