"""`inferq batch` from start to end: check, send, wait and write."""

import logging
from collections.abc import Callable
from dataclasses import replace

from inferq.batch.inputs import opened, source_for
from inferq.batch.models import require_models
from inferq.batch.output import Output, digests, pending_path, require_pipe, write_to_stdout
from inferq.batch.parts import Parts
from inferq.batch.pending import load_pending
from inferq.batch.progress import lines_done
from inferq.batch.resume import HeldRun, claim_output, claim_unnamed
from inferq.connection import Connection
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.embeddings import Embeddings
from inferq_shared.tables.options import NO_FILE, BatchOptions
from inferq_shared.tables.rows import Rows
from inferq_shared.tables.source import BatchSource, Failures, RecordOf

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
    with opened(options) as options:
        if options.output != NO_FILE and not force:
            options = replace(options, resumes_version_1=_resumes_version_1(options, retry))
        source = source_for(options)
        keys = {request.key for request in source.requests()}
        settings = {"input": options.source.resolve().name, "limit": options.limit, **source.settings}
        if options.output == NO_FILE:
            require_pipe(options)
            output, claiming = None, claim_unnamed(connection.url, settings, keys, force and not retry)
        else:
            output = Output(options.output, options.source, source.writes_folder)
            claiming = claim_output(output, settings, keys, retry, force)
        with claiming as claim:

            def deliver(record_of: RecordOf) -> Failures:
                if output:
                    return _publish(source, record_of, claim, output, force)
                return write_to_stdout(source, record_of)

            batches, failures = answer(connection, source, options, keys, claim, None if detach else deliver)
    labels = {"labels": source.label_reports} if isinstance(source, Rows) and source.label_reports else {}
    total = source.total if isinstance(source, Embeddings) else len(keys)
    _report(options, total, batches, failures, lambda summary: on_summary(summary | labels))


def answer(
    connection: Connection,
    source: BatchSource,
    options: BatchOptions,
    keys: set[str],
    claim: HeldRun,
    deliver: Callable[[RecordOf], Failures] | None,
) -> tuple[list[Json], Failures | None]:
    """Send what the claimed run lacks. With `deliver`, wait for the answers and give them to it."""
    # A gateway that is away is waited for only once it has been seen, since the address may be wrong.
    connection.call("GET", "/health")
    if isinstance(source, Rows | Embeddings) and (claim.retries or not claim.resumes):
        require_models(connection, options, source.kind)
    pending = claim.pending
    parts = Parts(connection, pending, claim.path)
    try:
        parts.keep_only(keys if claim.resumes else set(), claim.resends_lost)
        pending.settings, pending.finished = claim.settings, False
        pending.version = 1 if options.resumes_version_1 else 2
        if parts.batch_ids:
            log.warning(f"Picking up {', '.join(parts.batch_ids)}.")
        batches = parts.run(source, keys, detach=not deliver)
        if not deliver:
            return batches, None
        with parts.results() as record_of:
            failures = deliver(record_of)
    except KeyboardInterrupt:
        running = f" ({', '.join(parts.batch_ids)})" if parts.batch_ids else ""
        log.warning(f"What was sent keeps running{running}. Repeat this to pick it up.")
        raise
    pending.close(claim.path, failures.keys)
    return batches, failures


def _resumes_version_1(options: BatchOptions, retry: bool) -> bool:
    earlier = load_pending(pending_path(options.output))
    return bool(earlier and earlier.version == 1 and (retry or not earlier.finished))


def _publish(source: BatchSource, record_of: RecordOf, claim: HeldRun, output: Output, force: bool) -> Failures:
    failures = source.write(output.draft, record_of)
    # Noted before the output appears, so that a run that is killed next can tell the output for its own.
    claim.pending.written.update(digests(output.draft))
    claim.pending.save(claim.path)
    if not force:
        output.require_free(claim.pending.written)
    output.publish()
    return failures


def _report(
    options: BatchOptions,
    total: int,
    batches: list[Json],
    failures: Failures | None,
    on_summary: Callable[[Json], None],
) -> None:
    batch_ids = [batch["id"] for batch in batches]
    summary: Json = {"status": "submitted", "output": str(options.output), "batch_ids": batch_ids, "total": total}
    piped = options.output == NO_FILE
    if failures is None:
        done = sum(map(lines_done, batches))
        # A line of embeddings holds many rows.
        sent = f"{total:,} rows" if options.embed else f"{total:,} lines, and {done:,} have ended"
        log.warning(f"Submitted {sent}. Repeat this without --detach to collect them.")
    else:
        summary |= {"status": "finished", "succeeded": total - failures.count, "failed": failures.count}
        place = "" if piped else f" The results are in {options.output}."
        log.warning(f"{summary['succeeded']:,} of {total:,} lines succeeded.{place}")
    on_summary(summary)
    if failures and failures.first:
        raise InferqError(failures.describe("repeating the command" if piped else "--retry-failed"))
