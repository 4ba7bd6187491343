"""A run's batches at the gateway: as many as its requests need, with each request sent once."""

import json
import logging
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tenacity import Retrying

from inferq.batch.pending import Part, PendingRun
from inferq.batch.progress import POLL_INTERVAL_S, new_bar, wait
from inferq.connection import Connection
from inferq.retries import Patience, with_retries
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.ids import line_index
from inferq_shared.limits import MAX_BATCH_LINES, MAX_FILE_BYTES, MAX_REQUEST_BYTES, too_large
from inferq_shared.protocol.jobs import ENDED_BATCH_STATUSES, Json
from inferq_shared.tables.source import BatchSource, RecordOf, SourceLine

log = logging.getLogger(__name__)

_NO_ROOM = "rate_limit_exceeded"
# A gateway repeats a refusal for a moment before it counts again.
_RECOUNT_S = 2


class Parts:
    def __init__(self, connection: Connection, pending: PendingRun, path: Path) -> None:
        self._connection = connection
        self._pending = pending
        self._path = path
        # The errors of requests that could not be made, such as a photo that cannot be read.
        self._unsendable: dict[str, InferqError] = {}

    @property
    def batch_ids(self) -> list[str]:
        return [part.batch_id for part in self._pending.parts if part.batch_id]

    def keep_only(self, keys: set[str], force: bool) -> None:
        """Cancel the batches that hold none of these requests. By force, forget those that the gateway lacks."""
        for part in list(self._pending.parts):
            try:
                self._create(part)
                if not keys.isdisjoint(part.keys):
                    self._get(str(part.batch_id))
                    continue
                self._call("POST", f"/v1/batches/{part.batch_id}/cancel")
            except InferqError as error:
                if error.code not in ("not_found", _NO_ROOM):
                    raise
                if error.code == "not_found" and not force and not keys.isdisjoint(part.keys):
                    cure = "Use the earlier command's --url and API key, or add --force to send its lines again."
                    raise InferqError(f"{error} {cure}", error.code) from None
                log.warning(f"{error} Its lines count as not sent.")
            self._drop(part)

    def run(self, source: BatchSource, keys: set[str], detach: bool) -> list[Json]:
        """Send what is not yet sent, and wait. What the key's quota has no room for is sent when the rest has ended."""
        while True:
            ended = [batch_id for batch_id in self.batch_ids if self._get(batch_id)["status"] in ENDED_BATCH_STATUSES]
            refusal = self._send(source, keys)
            batches = [self._accepted(batch_id) if detach else self._get(batch_id) for batch_id in self.batch_ids]
            if detach and not refusal and all(batch["status"] != "failed" for batch in batches):
                return batches
            batches = wait(batches, sum(len(part.keys) for part in self._pending.parts), self._get)
            for part, batch in list(zip(self._pending.parts, batches, strict=True)):
                if batch["status"] == "failed":
                    self._drop(part)
                    refusal = InferqError.from_json(batch["errors"]["data"][0])
            if not refusal:
                return batches
            # If nothing has changed, another try would find no more room.
            if refusal.code != _NO_ROOM or self.batch_ids == ended:
                raise InferqError(f"The gateway refused a batch. {refusal}", refusal.code)
            time.sleep(_RECOUNT_S)

    @contextmanager
    def results(self) -> Iterator[RecordOf]:
        """Gives each request's record. They wait on disk, since they may be a night's worth of images."""
        offsets: dict[str | None, int] = {}

        def record_of(request: SourceLine) -> bytes:
            if request.key in offsets:
                spool.seek(offsets[request.key])
                return spool.readline()
            error = self._unsendable.get(request.key, InferqError("The input changed while the batch ran."))
            record = {"id": None, "custom_id": request.custom_id, "response": None, "error": error.to_json()}
            return jsontext.dump(record) + b"\n"

        with self._scratch() as spool:
            for part in self._pending.parts:
                offsets |= self._retrying()(self._download, part, spool)
            yield record_of

    def _send(self, source: BatchSource, keys: set[str]) -> InferqError | None:
        """Returns the gateway's refusal, if it has no room for more."""
        if not (unsent := keys.difference(*(part.keys for part in self._pending.parts), self._unsendable)):
            return None
        with new_bar() as progress:
            requests = (request for request in source.requests() if request.key in unsent)
            for file, held in self._files(iter(progress.track(requests, len(unsent), description="Sending"))):
                upload = self._call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": ("in.jsonl", file)})
                self._pending.parts.append(part := Part(file_id=upload["id"], endpoint=source.endpoint, keys=held))
                self._pending.save(self._path)
                try:
                    self._create(part)
                except InferqError as error:
                    if error.code != _NO_ROOM:
                        raise
                    self._drop(part)
                    return error
        return None

    def _files(self, requests: Iterator[SourceLine]) -> Iterator[tuple[IO[bytes], list[str | None]]]:
        """Batch files within the limits, one at a time, each with the keys of its lines."""
        keys: list[str | None] = []
        with self._scratch() as file:
            for request in requests:
                if not (line := self._line(request)):
                    continue
                if len(keys) == MAX_BATCH_LINES or file.tell() + len(line) > MAX_FILE_BYTES:
                    file.flush()
                    yield file, keys
                    keys = []
                    file.seek(0)
                    file.truncate()
                file.write(line)
                keys.append(request.key)
            if keys:
                file.flush()
                yield file, keys

    def _line(self, request: SourceLine) -> bytes | None:
        try:
            if len(line := request.line()) > MAX_REQUEST_BYTES:
                raise too_large("request", MAX_REQUEST_BYTES)
            return line + b"\n"
        except (InferqError, OSError) as error:
            log.warning(f"Cannot send {request.custom_id}: {error}")
            self._unsendable[request.key] = error if isinstance(error, InferqError) else InferqError(str(error))
            return None

    def _create(self, part: Part) -> None:
        if not part.batch_id:
            new = {"input_file_id": part.file_id, "endpoint": part.endpoint}
            part.batch_id = self._call("POST", "/v1/batches", json=new, headers={"Idempotency-Key": part.file_id})["id"]
            self._pending.save(self._path)

    def _drop(self, part: Part) -> None:
        self._pending.parts.remove(part)
        if self._pending.parts or self._pending.written:
            self._pending.save(self._path)
        else:
            self._path.unlink(missing_ok=True)
        with suppress(InferqError):
            self._connection.call("DELETE", f"/v1/files/{part.file_id}")

    def _download(self, part: Part, spool: IO[bytes]) -> dict[str | None, int]:
        offsets: dict[str | None, int] = {}
        with self._connection.stream("GET", f"/v1/batches/{part.batch_id}/results") as response:
            for line in response.iter_lines():
                offsets[part.keys[line_index(json.loads(line)["id"])]] = spool.tell()
                spool.write(f"{line}\n".encode())
        missing = InferqError("Its job was deleted, or its batch was cancelled before it began.", "not_found")
        self._unsendable |= {key: missing for key in part.keys if key and key not in offsets}
        return offsets

    def _accepted(self, batch_id: str) -> Json:
        """The batch, once the gateway has taken or refused its lines."""
        while (batch := self._get(batch_id))["status"] == "validating":
            time.sleep(POLL_INTERVAL_S)
        return batch

    def _get(self, batch_id: str) -> Json:
        return dict(self._call("GET", f"/v1/batches/{batch_id}"))

    def _call(self, method: str, path: str, **options: Any) -> Any:
        return self._retrying()(self._connection.call, method, path, **options)

    def _retrying(self) -> Retrying:
        return with_retries(Patience(self._connection, math.inf), ["unavailable"], "Waiting for it.")

    def _scratch(self) -> IO[bytes]:
        # The system's folder for temporary files may be in memory.
        return tempfile.TemporaryFile(dir=self._path.parent)
