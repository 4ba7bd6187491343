"""`inferq batch` from start to end: check, send, wait and write."""

import logging
from collections.abc import Callable

from inferq.batch.models import require_models
from inferq.batch.output import Output, digests
from inferq.batch.parts import Parts
from inferq.batch.pending import PendingRun, load_pending
from inferq.batch.progress import lines_done
from inferq.connection import Connection
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.request_file import RequestFile, is_request_file
from inferq_shared.tables.rows import Rows
from inferq_shared.tables.source import BatchSource, Failures

log = logging.getLogger(__name__)


def run(
    connection: Connection,
    options: BatchOptions,
    *,
    detach: bool,
    retry: bool,
    force: bool,
    on_summary: Callable[[Json], None] = lambda _: None,
) -> None:
    if not options.source.exists():
        raise InferqError(f"There is no file or folder {options.source}.")
    source: BatchSource = RequestFile(options) if is_request_file(options) else Rows(options)
    output = Output(options.output, options.source, source.writes_folder)
    keys = {request.key for request in source.requests()}
    # A gateway that is away is waited for only once it has been seen, since the address may be wrong.
    connection.call("GET", "/health")
    with output.held():
        settings = {"input": options.source.resolve().name, "limit": options.limit, **source.settings}
        pending, resumes = _pending(output, settings, keys, retry, force)
        if isinstance(source, Rows) and (retry or not resumes):
            require_models(connection, options, source.kind)
        parts = Parts(connection, pending, output.pending)
        try:
            parts.keep_only(keys if resumes else set(), force)
            pending.settings, pending.finished = settings, False
            if parts.batch_ids:
                log.warning(f"Picking up {', '.join(parts.batch_ids)}.")
            batches = parts.run(source, keys, detach)
            failures = None if detach else _collect(source, parts, pending, output, force)
        except KeyboardInterrupt:
            log.warning("What was sent keeps running. Repeat this command to pick it up.")
            raise
    summary: Json = {"status": "submitted", "output": output.name, "batch_ids": parts.batch_ids, "total": len(keys)}
    if failures is None:
        done = sum(map(lines_done, batches))
        log.warning(
            f"Submitted {len(keys):,} lines, and {done:,} have ended. Repeat this without --detach to collect them."
        )
    else:
        summary |= {"status": "finished", "succeeded": len(keys) - len(failures.keys), "failed": len(failures.keys)}
        log.warning(f"{summary['succeeded']:,} of {len(keys):,} lines succeeded. The results are in {output.name}.")
    on_summary(summary)
    if failures and failures.first:
        first = " ".join(failures.first.split())
        raise InferqError(f"{len(failures.keys):,} failed, which --retry-failed runs again. The first is {first}")


def _pending(output: Output, settings: Json, keys: set[str], retry: bool, force: bool) -> tuple[PendingRun, bool]:
    """The pending run, and whether this command resumes it."""
    if not (pending := load_pending(output.pending)):
        if retry:
            raise InferqError(f"No failed lines are on record for {output.name}. Leave out --retry-failed.")
        pending = PendingRun(settings=settings, finished=True)
    # More tokens are the cure for an answer that was cut off.
    compared = {*settings, *pending.settings} - ({"max_tokens"} if retry else set())
    changed = ", ".join(sorted(name for name in compared if settings.get(name) != pending.settings.get(name)))
    if (sent := {key for part in pending.parts for key in part.keys if key}) and sent.isdisjoint(keys):
        changed = changed or "every row"
    if changed and retry:
        raise InferqError(f"--retry-failed needs the earlier command, and these differ: {changed}.")
    if changed and not pending.finished and not force:
        raise InferqError(
            f"An unfinished run for {output.name} differs in: {changed}. "
            "Repeat its command, or add --force to cancel it and start again."
        )
    resumes = retry or not (changed or pending.finished)
    if not force:
        if pending.written and not resumes and not changed:
            raise InferqError(f"Some lines of {output.name} failed. Add --retry-failed, or --force to start again.")
        output.require_free(pending.written if resumes else ())
    return pending, resumes


def _collect(source: BatchSource, parts: Parts, pending: PendingRun, output: Output, force: bool) -> Failures:
    with parts.results() as record_of:
        failures = source.write(output.draft, record_of)
    # Noted before the output appears, so that a run that is killed next can tell the output for its own.
    pending.written.update(digests(output.draft))
    pending.save(output.pending)
    if not force:
        output.require_free(pending.written)
    output.publish()
    if failures.keys:
        for part in pending.parts:
            part.keys = [None if key in failures.keys else key for key in part.keys]
        pending.finished = True
        pending.save(output.pending)
    else:
        output.pending.unlink()
    return failures
