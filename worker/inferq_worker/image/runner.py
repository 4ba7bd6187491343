"""The thread that runs an image model: one job at a time, the most urgent first."""

import logging
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from queue import PriorityQueue
from typing import NamedTuple

from inferq_shared.errors import InferqError
from inferq_shared.events import News
from inferq_shared.jobs import Job, Json
from inferq_shared.requests import Kind
from inferq_shared.settings import ModelSettings
from inferq_worker.attempt import Attempt
from inferq_worker.cores import Cores
from inferq_worker.image.model import Drawing, ImageModel, Progress
from inferq_worker.image.planner import Planner
from inferq_worker.watchdog import Watchdog

log = logging.getLogger(__name__)


class _Work(NamedTuple):
    drawing: Drawing
    # An image is never reused, and is drawn from the start by each attempt.
    key: None = None
    fingerprint: None = None

    def resume(self, deltas: list[Json]) -> None:
        raise ValueError("Work without a fingerprint inherits no events.")


@dataclass(order=True)
class _Waiting:
    place: tuple[int, str]
    attempt: Attempt = field(compare=False)
    drawing: Drawing = field(compare=False)


class ImageRunner:
    def __init__(self, model: ImageModel, settings: ModelSettings, publish: Callable[[News], None]) -> None:
        self.kinds: list[Kind] = ["image"]
        self._model = model
        self._publish = publish
        self._planner = Planner(model, settings.defaults)
        self._waiting: PriorityQueue[_Waiting] = PriorityQueue()

    def prepare(self, job: Job, body: Json) -> _Work:
        return _Work(self._planner.plan(body))

    def submit(self, prepared: dict[Attempt, _Work]) -> None:
        for attempt, work in prepared.items():
            self._waiting.put(_Waiting((attempt.job.priority, attempt.job.id), attempt, work.drawing))

    def run_forever(self, cores: Cores, watchdog: Watchdog) -> None:
        while True:
            cores.rest()
            waiting = self._waiting.get()
            cores.work()
            # A model that was lost while idle is not this job's failure, and its loading is not this job's time.
            self._model.revive()
            if not waiting.attempt.outcome.done():
                try:
                    self._draw(waiting.attempt, waiting.drawing, watchdog)
                except InferqError as error:
                    # The message may quote the library, and the library may quote the prompt.
                    log.warning("The engine failed on %s. The job's error says why.", waiting.attempt.job.id)
                    waiting.attempt.fail(error)
                watchdog.rest()
                self._model.revive()

    def _draw(self, attempt: Attempt, drawing: Drawing, watchdog: Watchdog) -> None:
        started_at = time.monotonic()
        watchdog.note_progress()
        with closing(self._model.draw(drawing)) as reports:
            for report in reports:
                if report:
                    watchdog.note_progress()
                if isinstance(report, list):
                    _succeed(attempt, drawing, report)
                elif isinstance(report, Progress) and not attempt.job.batch_id:
                    self._publish(News([attempt.record(asdict(report))]))
                attempt.fail_if_overdue(time.monotonic() - started_at)
                if attempt.outcome.done():
                    return


def _succeed(attempt: Attempt, drawing: Drawing, pngs: list[bytes]) -> None:
    job = attempt.job
    data = [
        {"seed": drawing.seed + n}
        | ({"url": f"/v1/jobs/{job.id}/images/{n}.png"} if drawing.as_urls else {"b64_json": b64encode(png).decode()})
        for n, png in enumerate(pngs)
    ]
    result = {
        "id": job.id,
        "created": int(job.created_at),
        "model": job.model,
        "output_format": "png",
        "size": f"{drawing.width}x{drawing.height}",
        "data": data,
    }
    attempt.succeed(result, images=pngs if drawing.as_urls else None)
