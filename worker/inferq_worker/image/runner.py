"""The thread that runs an image model: one job at a time, in the order of fair shares."""

import logging
from base64 import b64encode
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from queue import SimpleQueue
from typing import NamedTuple

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import IMAGE
from inferq_shared.redis.events import EventBatch
from inferq_shared.settings import ModelSettings
from inferq_worker.image.model import Drawing, ImageModel, Progress
from inferq_worker.image.planner import Planner
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.fair_queue import FairQueue
from inferq_worker.jobs.runner import RunContext, Runner
from inferq_worker.machine.clock import awake_time

log = logging.getLogger(__name__)


class PreparedImage(NamedTuple):
    drawing: Drawing
    # An image is never reused.
    answer_key: None = None


class ImageRunner(Runner[PreparedImage]):
    def __init__(self, model: ImageModel, settings: ModelSettings) -> None:
        self.kinds = [IMAGE.name]
        self.device = model.device
        self._model = model
        self._planner = Planner(model, settings.defaults)
        self._inbox: SimpleQueue[dict[Attempt, PreparedImage]] = SimpleQueue()
        self._waiting: FairQueue[tuple[Attempt, PreparedImage]] = FairQueue(1, age=lambda item: item[0].job.id)

    def prepare(self, job: Job, body: Json) -> PreparedImage:
        return PreparedImage(self._planner.plan(body))

    def submit(self, prepared: dict[Attempt, PreparedImage]) -> None:
        self._inbox.put(prepared)

    def run_forever(self, context: RunContext) -> None:
        cores, watchdog = context.cores, context.watchdog
        while True:
            cores.mark_idle()
            attempt, image = self._next()
            cores.mark_busy()
            # A model that was lost while idle is not this job's failure, and its loading is not this job's time.
            self._model.revive()
            if not attempt.outcome.done():
                try:
                    self._draw(attempt, image.drawing, context)
                except InferqError as error:
                    # The message may quote the library, and the library may quote the prompt.
                    log.warning("The engine failed on %s. The job's error says why.", attempt.job.id)
                    attempt.fail(error)
                watchdog.disarm()
                self._model.revive()

    def _next(self) -> tuple[Attempt, PreparedImage]:
        while not self._waiting or not self._inbox.empty():
            for item in self._inbox.get().items():
                self._waiting.add(item[0].flow, item)
        item = self._waiting.heads(Counter())[0]
        self._waiting.remove(item[0].flow, item, served=True)
        return item

    def _draw(self, attempt: Attempt, drawing: Drawing, context: RunContext) -> None:
        started_at, watchdog = awake_time(), context.watchdog
        watchdog.note_progress()
        with closing(self._model.draw(drawing)) as reports:
            for report in reports:
                if report:
                    watchdog.note_progress()
                if isinstance(report, list):
                    _succeed(attempt, drawing, report)
                elif isinstance(report, Progress) and not attempt.job.batch_id:
                    context.publish(EventBatch([attempt.record(asdict(report))]))
                attempt.fail_if_overdue(awake_time() - started_at)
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
