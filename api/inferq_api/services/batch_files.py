"""Turns a batch's input file into jobs, and its ended jobs into output files. Either resumes after a crash."""

import itertools
import logging
from collections.abc import Callable, Iterator

from inferq_api.catalog import Catalog
from inferq_api.quota import Quota
from inferq_api.services.batch_input import scan, split_lines, to_line
from inferq_api.views.batches import result_lines
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.process import Loop
from inferq_shared.protocol.kinds import ENDPOINTS
from inferq_shared.store import batches, files
from inferq_shared.store.batches import Batch, BatchStatus
from inferq_shared.store.database import Database
from inferq_shared.store.jobs import Line

log = logging.getLogger(__name__)

# One write holds at most this much, so that workers' lease renewals get the database in between.
_LINES_A_WRITE = 1000
_BYTES_A_WRITE = 4 * 2**20


class BatchFiles:
    def __init__(
        self, database: Database, catalog: Callable[[], Catalog], quota: Quota, on_lines_added: Callable[[], None]
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._quota = quota
        self._begun_file_ids: list[str] = []
        self._on_lines_added = on_lines_added
        loop = Loop("batch files", self._run_once, interval_s=5)
        self.start, self.stop, self.wake = loop.start, loop.stop, loop.wake

    def _run_once(self) -> None:
        # First, so that a retry on a full disk has the room that the last try took.
        if self._begun_file_ids:
            self._database.write(files.abandon, self._begun_file_ids)
            self._begun_file_ids = []
        for file_id in self._database.read(files.garbage):
            self._database.write(files.erase, file_id)
        for batch in self._database.read(batches.needing_file_work):
            try:
                if batch.status == "validating":
                    self._read_input(batch)
                else:
                    self._write_output(batch)
            except InferqError as error:
                log.warning("Could not process %s. It will be tried again. %s", batch.id, error)
            except Exception:
                log.exception("Could not process %s. It will be tried again.", batch.id)

    def _read_input(self, batch: Batch) -> None:
        found = scan(split_lines(files.read(self._database, batch.input_file_id)), ENDPOINTS[batch.endpoint])
        try:
            if not found.errors and not batch.total:
                self._quota.take(batch.owner, len(found.ranks))
        except InferqError as error:
            if error.code != "rate_limit_exceeded":
                raise
            found.errors.append({"code": error.code, "message": error.message, "param": None, "line": None})
        if found.errors:
            self._database.write(batches.refuse, batch.id, found.errors)
            return
        start = batch.total
        for lines in self._line_groups(batch, found.ranks):
            if not self._database.write(batches.append_lines, batch, start, lines):
                return
            start += len(lines)
        self._database.write(batches.move, batch.id, "validating", "in_progress")
        self._on_lines_added()

    def _line_groups(self, batch: Batch, ranks: list[int]) -> Iterator[list[Line]]:
        """The lines that are not yet jobs, in groups that each take one write."""
        catalog = self._catalog()
        ranked = zip(split_lines(files.read(self._database, batch.input_file_id)), ranks, strict=True)
        group, size = [], 0
        for (_, text), rank in itertools.islice(ranked, batch.total, None):
            group.append(to_line(text, rank, ENDPOINTS[batch.endpoint], catalog))
            size += len(text)
            if len(group) == _LINES_A_WRITE or size >= _BYTES_A_WRITE:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _write_output(self, batch: Batch) -> None:
        status: BatchStatus = batch.status
        if status == "in_progress":
            if not self._database.write(batches.move, batch.id, status, "finalizing"):
                return
            status = "finalizing"
        output_id = self._write_file(batch, "output") if batch.succeeded else None
        error_id = self._write_file(batch, "error") if batch.succeeded < batch.total else None
        self._database.write(batches.close, batch.id, status, output_file_id=output_id, error_file_id=error_id)

    def _write_file(self, batch: Batch, which: str) -> str:
        records = result_lines(self._database, batch, ["succeeded"] if which == "output" else ["failed", "cancelled"])
        self._begun_file_ids.append(file_id := new_id("file-"))
        files.write(self._database, file_id, batch.owner, f"{batch.id}_{which}.jsonl", "batch_output", records)
        return file_id
