"""Waits for batches, and shows how far they are."""

import logging
import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TimeRemainingColumn
from rich.text import Text

from inferq_shared.protocol.jobs import ENDED_BATCH_STATUSES, Json

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.2


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        if not (rate := task.speed):
            return Text("")
        return Text(f"{rate:.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min")


def new_bar() -> Progress:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), _Rate(), TimeRemainingColumn(), "left"
    console = Console(stderr=True)
    return Progress(
        *columns, console=console, transient=True, speed_estimate_period=600, disable=not console.is_terminal
    )


def lines_done(batch: Json) -> int:
    return int(batch["request_counts"]["completed"] + batch["request_counts"]["failed"])


def wait(batches: list[Json], total: int, refresh: Callable[[str], Json]) -> list[Json]:
    shown: set[str] = set()
    with new_bar() as progress:
        bar = progress.add_task("Answering", total=total, completed=sum(map(lines_done, batches)))
        while running := [n for n, batch in enumerate(batches) if batch["status"] not in ENDED_BATCH_STATUSES]:
            for n in running:
                # The more batches there are, the less often each is asked.
                time.sleep(POLL_INTERVAL_S / len(running) ** 0.5)
                batches[n] = refresh(batches[n]["id"])
            progress.update(bar, completed=sum(map(lines_done, batches)))
            reasons = {batch["waiting"]["message"] for batch in batches if batch.get("waiting")}
            for reason in reasons - shown:
                log.warning("Waiting. %s", reason)
            shown = reasons
    return batches
