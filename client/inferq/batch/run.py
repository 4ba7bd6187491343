"""`inferq batch`: upload, wait, and write the results in input order."""

import hashlib
import heapq
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from inferq.connection import Connection
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.jobs import ENDED_BATCH_STATUSES
from inferq_shared.limits import MAX_FILE_BYTES, too_large
from inferq_shared.requests import ENDPOINT_KINDS

_POLL_INTERVAL_S = 0.25
_SHOWN_ERRORS = 5

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def run(connection: Connection, file: Path, output: Path, force: bool) -> None:
    if output.exists() and (not output.is_file() or output.samefile(file)):
        raise InferqError(f"The results cannot be written to {output}. Name a new file.")
    if output.exists() and not force:
        raise InferqError(f"{output} exists. Add --force to overwrite it.")
    # Beside the output until the results are in: which batch holds this file's lines.
    receipt = output.with_name(f"{output.name}.pending")
    batch_id = _resume_or_submit(connection, file, receipt)
    try:
        batch = _wait(connection, batch_id)
    except KeyboardInterrupt:
        console.print(f"{batch_id} keeps running. Repeat this command to pick it up.")
        raise
    if batch["status"] == "failed":
        receipt.unlink()
        problems = [error["message"] for error in batch["errors"]["data"][:_SHOWN_ERRORS]]
        raise InferqError("\n".join([f"{file} was refused, and nothing ran.", *problems]))
    _download(connection, batch, output)
    receipt.unlink()
    total, completed = batch["request_counts"]["total"], batch["request_counts"]["completed"]
    console.print(f"{completed} of {total} lines succeeded. The results are in {output}.")
    if completed < total:
        first = json.loads(next(_lines(connection, batch["error_file_id"])))
        raise InferqError(
            f"{total - completed} did not. The first is {first['custom_id']}: {first['error']['message']}"
        )


def _resume_or_submit(connection: Connection, file: Path, receipt: Path) -> str:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise too_large("file", MAX_FILE_BYTES)
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
        # Opened before anything is sent, so that an output folder that cannot be written to is found now.
        receipt.touch()
        earlier_digest, _, batch_id = receipt.read_text().partition(" ")
        try:
            if earlier_digest == digest and _exists(connection, batch_id):
                console.print(f"Picking up {batch_id}.")
                return batch_id
            content.seek(0)
            upload = connection.call(
                "POST", "/v1/files", data={"purpose": "batch"}, files={"file": (file.name, content)}
            )
            new = {"input_file_id": upload["id"], "endpoint": _endpoint(file)}
            batch_id = connection.call("POST", "/v1/batches", json=new)["id"]
            receipt.write_text(f"{digest} {batch_id}")
        finally:
            if not receipt.stat().st_size:
                receipt.unlink()
    return str(batch_id)


def _exists(connection: Connection, batch_id: str) -> bool:
    try:
        connection.call("GET", f"/v1/batches/{batch_id}")
    except InferqError as error:
        if error.code == "not_found":
            return False
        raise
    return True


def _endpoint(file: Path) -> str:
    """The first endpoint that a line names. What is wrong with the lines is for the gateway to say."""
    with file.open("rb") as lines:
        for line in lines:
            try:
                url = jsontext.parse(line)["url"]
                if url in ENDPOINT_KINDS:
                    return str(url)
            except (InferqError, LookupError, TypeError):
                continue
    return "/v1/chat/completions"


def _wait(connection: Connection, batch_id: str) -> Any:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, auto_refresh=False, speed_estimate_period=120) as progress:
        bar = progress.add_task("validating", total=None)
        while True:
            try:
                batch = connection.call("GET", f"/v1/batches/{batch_id}")
            except InferqError as error:
                if error.code != "unavailable":
                    raise
                progress.update(bar, description="waiting for the gateway", refresh=True)
            else:
                counts, status = batch["request_counts"], batch["status"]
                done = counts["completed"] + counts["failed"]
                progress.update(bar, description=status, total=counts["total"] or None, completed=done, refresh=True)
                if status in ENDED_BATCH_STATUSES:
                    return batch
            time.sleep(_POLL_INTERVAL_S)


def _download(connection: Connection, batch: Any, output: Path) -> None:
    # Both files are in input order, and so are the job ids that their lines begin with.
    lines = heapq.merge(
        *(_lines(connection, batch[name]) for name in ("output_file_id", "error_file_id") if batch[name])
    )
    partial = output.with_name(f"{output.name}.partial")
    with partial.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
    partial.replace(output)


def _lines(connection: Connection, file_id: str) -> Iterator[str]:
    with connection.stream("GET", f"/v1/files/{file_id}/content") as response:
        yield from response.iter_lines()
