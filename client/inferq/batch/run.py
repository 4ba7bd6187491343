"""`inferq batch` from start to end: check, send, wait and write."""

import json

from inferq.batch.models import require_models
from inferq.batch.order import Order
from inferq.batch.output import Output, digests
from inferq.batch.parts import Parts
from inferq.batch.progress import lines_done
from inferq.batch.receipt import Receipt, load_receipt
from inferq.batch.request_file import RequestFile, is_request_file
from inferq.batch.rows import Rows
from inferq.batch.work import Failures, Work, say
from inferq.connection import Connection
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json


def run(connection: Connection, order: Order, *, detach: bool, retry: bool, force: bool, as_json: bool) -> None:
    if not order.source.exists():
        raise InferqError(f"There is no file or folder {order.source}.")
    work: Work = RequestFile(order) if is_request_file(order) else Rows(order)
    output = Output(order.output, order.source, work.writes_folder)
    keys = {request.key for request in work.requests()}
    # A gateway that is away is waited for only once it has been seen, since the address may be wrong.
    connection.call("GET", "/health")
    with output.held():
        settings = {"input": order.source.resolve().name, "limit": order.limit, **work.settings}
        receipt, carries_on = _receipt(output, settings, keys, retry, force)
        if isinstance(work, Rows) and (retry or not carries_on):
            require_models(connection, order, work.kind)
        parts = Parts(connection, receipt, output.receipt)
        try:
            parts.keep_only(keys if carries_on else set(), force)
            receipt.settings, receipt.finished = settings, False
            if parts.batch_ids:
                say(f"Picking up {', '.join(parts.batch_ids)}.")
            batches = parts.run(work, keys, detach)
            failures = None if detach else _collect(work, parts, receipt, output, force)
        except KeyboardInterrupt:
            say("What was sent keeps running. Repeat this command to pick it up.")
            raise
    summary: Json = {"status": "submitted", "output": output.name, "batch_ids": parts.batch_ids, "total": len(keys)}
    if failures is None:
        done = sum(map(lines_done, batches))
        say(f"Submitted {len(keys):,} lines, and {done:,} have ended. Repeat this without --detach to collect them.")
    else:
        summary |= {"status": "finished", "succeeded": len(keys) - len(failures.keys), "failed": len(failures.keys)}
        say(f"{summary['succeeded']:,} of {len(keys):,} lines succeeded. The results are in {output.name}.")
    if as_json:
        print(json.dumps(summary))
    if failures and failures.first:
        first = " ".join(failures.first.split())
        raise InferqError(f"{len(failures.keys):,} failed, which --retry-failed runs again. The first is {first}")


def _receipt(output: Output, settings: Json, keys: set[str], retry: bool, force: bool) -> tuple[Receipt, bool]:
    """The receipt, and whether this command carries on its run."""
    if not (receipt := load_receipt(output.receipt)):
        if retry:
            raise InferqError(f"No failed lines are on record for {output.name}. Leave out --retry-failed.")
        receipt = Receipt(settings=settings, finished=True)
    # More tokens are the cure for an answer that was cut off.
    compared = {*settings, *receipt.settings} - ({"max_tokens"} if retry else set())
    changed = ", ".join(sorted(name for name in compared if settings.get(name) != receipt.settings.get(name)))
    if (sent := {key for part in receipt.parts for key in part.keys if key}) and sent.isdisjoint(keys):
        changed = changed or "every row"
    if changed and retry:
        raise InferqError(f"--retry-failed needs the earlier command, and these differ: {changed}.")
    if changed and not receipt.finished and not force:
        raise InferqError(
            f"An unfinished run for {output.name} differs in: {changed}. "
            "Repeat its command, or add --force to cancel it and start again."
        )
    carries_on = retry or not (changed or receipt.finished)
    if not force:
        if receipt.written and not carries_on and not changed:
            raise InferqError(f"Some lines of {output.name} failed. Add --retry-failed, or --force to start again.")
        output.require_free(receipt.written if carries_on else ())
    return receipt, carries_on


def _collect(work: Work, parts: Parts, receipt: Receipt, output: Output, force: bool) -> Failures:
    with parts.results() as record_of:
        failures = work.write(output.draft, record_of)
    # Noted before the output appears, so that a run that is killed next can tell the output for its own.
    receipt.written.update(digests(output.draft))
    receipt.save(output.receipt)
    if not force:
        output.require_free(receipt.written)
    output.publish()
    if failures.keys:
        for part in receipt.parts:
            part.keys = [None if key in failures.keys else key for key in part.keys]
        receipt.finished = True
        receipt.save(output.receipt)
    else:
        output.receipt.unlink()
    return failures
