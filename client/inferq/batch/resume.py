"""Finds the earlier run that this one carries on, and keeps others away from it meanwhile."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_state_path

from inferq.batch.output import Output, locked
from inferq.batch.pending import PendingRun, load_pending
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json

# More tokens are the cure for an answer that was cut off.
_FREE_ON_RETRY = {"max_tokens"}
_BUSY = "Another run is putting the same prompt to the same rows."


@dataclass(frozen=True)
class HeldRun:
    """A pending file that this run alone may write."""

    path: Path
    pending: PendingRun
    settings: Json
    # Whether the answers of its batches are used.
    resumes: bool
    retries: bool
    # Whether lines are sent again if the gateway no longer has their batch.
    resends_lost: bool


@contextmanager
def claim_output(output: Output, settings: Json, keys: set[str], retry: bool, force: bool) -> Iterator[HeldRun]:
    """The pending file beside an output."""
    with output.held():
        if not (pending := load_pending(output.pending)):
            if retry:
                raise InferqError(f"No failed lines are on record for {output.name}. Leave out --retry-failed.")
            pending = PendingRun(settings=settings, finished=True)
        changed = _changes(pending, settings, keys, retry)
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
        yield HeldRun(output.pending, pending, settings, resumes, retry, force)


@contextmanager
def claim_unnamed(url: str, settings: Json, keys: set[str], force: bool) -> Iterator[HeldRun]:
    """For a run with no output file. Its pending file is in the user's state folder, named by what the run asks.

    Nothing can be overwritten, so repeating such a run is enough to retry its failed lines.
    """
    folder = user_state_path("inferq", ensure_exists=True) / "runs"
    folder.mkdir(mode=0o700, exist_ok=True)
    question = _digest([url, {name: value for name, value in settings.items() if name not in _FREE_ON_RETRY}])
    path = folder / f"{question}-{_digest(sorted(keys))}.pending"
    with locked(_lock_of(path), _BUSY):
        if not path.exists():
            _adopt(folder.glob(f"{question}-*.pending"), keys, path)
        pending = load_pending(path) or PendingRun(settings=settings, finished=True)
        retries = pending.finished and bool(pending.parts) and not force
        resumes = retries or not (pending.finished or _changes(pending, settings, keys, False))
        yield HeldRun(path, pending, settings, resumes, retries, True)


def _changes(pending: PendingRun, settings: Json, keys: set[str], retry: bool) -> str:
    compared = {*settings, *pending.settings} - (_FREE_ON_RETRY if retry else set())
    changed = ", ".join(sorted(name for name in compared if settings.get(name) != pending.settings.get(name)))
    return changed or ("every row" if (sent := pending.sent_keys()) and sent.isdisjoint(keys) else "")


def _adopt(others: Iterator[Path], keys: set[str], path: Path) -> None:
    """Take over a stopped run of which most lines are among these. One that shares fewer is of another table."""
    for other in list(others):
        with suppress(InferqError), locked(_lock_of(other), _BUSY):
            sent = pending.sent_keys() if (pending := load_pending(other)) else set()
            if sent and 2 * len(sent & keys) >= len(sent):
                other.rename(path)
                return


def _lock_of(path: Path) -> Path:
    return path.with_suffix(".lock")


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()
