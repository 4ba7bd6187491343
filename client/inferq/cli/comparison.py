"""One job for each of several models, followed together."""

import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.live import Live
from rich.table import Column, Table

from inferq.cli.printing import console, print_json
from inferq.cli.terminal import for_terminal, report
from inferq.client import Client
from inferq.job import Event, Job
from inferq.prompts import Prompt
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json


@contextmanager
def submitted(client: Client, prompts: Mapping[str | None, Prompt], **options: Any) -> Iterator[list[Job]]:
    """Each model's job. They are all cancelled if one is refused, or if the block is interrupted."""
    jobs: list[Job] = []
    with client.cancelling(jobs):
        for model, prompt in prompts.items():
            jobs.append(client.submit(prompt, model=model, wait_for_model=False, **options))
            if (waiting := jobs[-1].waiting) and waiting["reason"] in ("no_worker", "no_model"):
                report(waiting["message"])
        yield jobs


def side_by_side(client: Client, jobs: Sequence[Job], *, transient: bool = False) -> list[Job]:
    """Show a column for each job until all have ended. A transient view is on standard error, and is then erased."""
    ended, cells = list(jobs), ["(queued)"] * len(jobs)

    def table() -> Table:
        columns = (Column(for_terminal(job.model), ratio=1, overflow="fold") for job in jobs)
        view = Table(*columns, box=box.MINIMAL, expand=True, show_edge=False)
        view.add_row(*map(for_terminal, cells))
        return view

    with Live(console=console(stderr=transient), get_renderable=table, transient=transient, refresh_per_second=10):
        for index, event in _merged([client.stream(job) for job in jobs]):
            cells[index] = event.text or f"({_activity(event)})"
            ended[index] = event.job or ended[index]
            if event.text and ended[index].status in ("failed", "cancelled"):
                cells[index] += f"\n({ended[index].status})"
    return ended


def print_jobs(jobs: Sequence[Json]) -> None:
    """An object for one model, and a list for several."""
    print_json(jobs if len(jobs) > 1 else jobs[0])


def require_success(jobs: Sequence[Job]) -> None:
    failures = []
    for job in jobs:
        try:
            job.response()
        except InferqError as error:
            failures.append(f"{job.model}: {error}")
    if failures:
        raise InferqError(" ".join(" ".join(failures).split()))


def _activity(event: Event) -> str:
    if event.name == "progress":
        return f"image {event.data['image'] + 1}, step {event.data['step']} of {event.data['steps']}"
    return str(event.data.get("status", "thinking" if "reasoning_content" in event.data else "running"))


def _merged(streams: Sequence[Iterator[Event]]) -> Iterator[tuple[int, Event]]:
    """Events as they come, each with the index of its stream."""
    arrivals: queue.SimpleQueue[tuple[int, Event] | Exception] = queue.SimpleQueue()

    def read(index: int) -> None:
        try:
            for event in streams[index]:
                arrivals.put((index, event))
        except Exception as error:
            arrivals.put(error)

    for index in range(len(streams)):
        threading.Thread(target=read, args=(index,), daemon=True).start()
    unfinished = len(streams)
    while unfinished:
        if isinstance(arrival := arrivals.get(), Exception):
            raise arrival
        unfinished -= arrival[1].name == "done"
        yield arrival
