"""The engine's thread. Each step computes inputs of many jobs together, and a long job takes many steps."""

import logging
from queue import SimpleQueue

from inferq_shared.errors import InferqError, describe
from inferq_shared.process import log_failure
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.model import EmbeddingModel
from inferq_worker.embedding.planner import Plan, Planner
from inferq_worker.embedding.queue import InputQueue, Task
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.runner import RunContext, Runner

log = logging.getLogger(__name__)


class EmbeddingRunner(Runner[Plan]):
    def __init__(self, model: EmbeddingModel, settings: ModelSettings) -> None:
        self.kinds = [model.kind]
        self.device, self.set_threads, self.vram_bytes = model.device, model.set_threads, model.vram_bytes
        self.path = model.path
        self._model = model
        self._planner = Planner(model, settings.defaults)
        self._inbox: SimpleQueue[dict[Attempt, Plan]] = SimpleQueue()
        self._queue = InputQueue(settings.slots)
        self._plans: dict[Task, Plan] = {}

    def prepare(self, job: Job, body: Json) -> Plan:
        return self._planner.plan(body)

    def submit(self, prepared: dict[Attempt, Plan]) -> None:
        self._inbox.put(prepared)

    def run_forever(self, context: RunContext) -> None:
        context.run_steps(
            self.step,
            is_idle=lambda: not self._plans and self._inbox.empty(),
            wait=lambda: self._add(self._inbox.get()),
        )

    def step(self) -> None:
        while not self._inbox.empty():
            self._add(self._inbox.get())
        if chosen := self._choose():
            self._compute(chosen)
        for task in list(self._plans):
            task.settle_if_over()
            if task.attempt.outcome.done():
                del self._plans[task]

    def _add(self, prepared: dict[Attempt, Plan]) -> None:
        for attempt, plan in prepared.items():
            self._plans[self._queue.add(attempt, plan.answers, plan.inputs)] = plan

    def _choose(self) -> list[tuple[Task, int]]:
        chosen: list[tuple[Task, int]] = []
        room = self._model.step_tokens
        while task := self._queue.peek():
            room -= len(self._plans[task].inputs[task.waiting[0]].tokens)
            if room < 0 and chosen:
                break
            chosen.append((task, self._queue.take(task)))
        return chosen

    def _compute(self, chosen: list[tuple[Task, int]]) -> None:
        try:
            outputs = self._model.compute([self._plans[task].inputs[place] for task, place in chosen])
        except Exception as error:
            if len(chosen) == 1:
                log_failure(log, "The engine failed", error)
                chosen[0][0].attempt.fail(InferqError(f"The engine failed: {describe(error)}", "engine_error"))
                return
        else:
            for (task, place), output in zip(chosen, outputs, strict=True):
                try:
                    task.answers.add(place, output)
                except InferqError as error:
                    task.attempt.fail(error)
            return
        # One by one, so that only the job at fault fails.
        for task, place in chosen:
            if not task.attempt.outcome.done():
                self._compute([(task, place)])
