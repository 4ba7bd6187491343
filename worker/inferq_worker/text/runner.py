"""The engine's thread. Other threads hand it attempts; it steps the scheduler and settles them."""

from collections.abc import Callable, Collection
from queue import SimpleQueue

from inferq_shared.errors import InferqError
from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.text.kinds import text_kinds
from inferq_shared.redis.events import EventBatch, Fragment
from inferq_shared.settings import ModelSettings
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.runner import RunContext, Runner
from inferq_worker.text.answers import Answers, Planner
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.model import TextModel


class TextRunner(Runner[Answers]):
    def __init__(self, model: TextModel, settings: ModelSettings, allowed_networks: Collection[Network]) -> None:
        self.kinds = text_kinds(vision=model.vision is not None)
        self.device, self.set_threads, self.vram_bytes = model.device, model.set_threads, model.vram_bytes
        self._planner = Planner(model, settings, allowed_networks)
        self._scheduler = Scheduler(model.engine, settings.step_tokens, settings.draft_tokens, model.max_drafting_jobs)
        self._inbox: SimpleQueue[dict[Attempt, Answers]] = SimpleQueue()
        self._answers: dict[Attempt, Answers] = {}
        self._attempts: dict[Sequence, Attempt] = {}

    def prepare(self, job: Job, body: Json) -> Answers:
        return self._planner.plan(job, body)

    def submit(self, prepared: dict[Attempt, Answers]) -> None:
        self._inbox.put(prepared)

    def run_forever(self, context: RunContext) -> None:
        cores, watchdog = context.cores, context.watchdog
        while True:
            while not self._inbox.empty() or not self._scheduler.busy:
                if self._inbox.empty():
                    cores.mark_idle()
                    watchdog.disarm()
                for attempt, answers in self._inbox.get().items():
                    self._add(attempt, answers)
            watchdog.note_progress()
            for attempt, answers in list(self._answers.items()):
                attempt.fail_if_overdue(answers.running_s)
                if attempt.outcome.done():
                    self._drop(attempt)
            cores.mark_busy()
            self._report(self._scheduler.step(), context.publish)

    def _add(self, attempt: Attempt, answers: Answers) -> None:
        self._answers[attempt] = answers
        for sequence in answers.sequences:
            self._attempts[sequence] = attempt
            if not sequence.ended:
                self._scheduler.add(sequence)
        # An earlier attempt may have sent the whole answer.
        self._settle_if_over(attempt)

    def _report(self, changed: list[Sequence], publish: Callable[[EventBatch], None]) -> None:
        fragments: list[Fragment] = []
        for sequence in changed:
            attempt = self._attempts[sequence]
            try:
                deltas = self._answers[attempt].take_deltas(sequence)
            except InferqError as error:
                attempt.fail(error)
                continue
            # Batch lines publish no tokens: a subscriber gets their text when they end.
            if not attempt.job.batch_id and not attempt.outcome.done():
                fragments += map(attempt.record, deltas)
        publish(EventBatch(fragments))
        for attempt in dict.fromkeys(self._attempts[sequence] for sequence in changed if sequence.ended):
            self._settle_if_over(attempt)

    def _settle_if_over(self, attempt: Attempt) -> None:
        answers = self._answers[attempt]
        if error := next((sequence.error for sequence in answers.sequences if sequence.error), None):
            attempt.fail(error)
        elif all(sequence.ended for sequence in answers.sequences):
            result, seconds = answers.result(), answers.running_s
            attempt.succeed(result, round(answers.usage.output_tokens / seconds, 1) if seconds else None)
        if attempt.outcome.done():
            self._drop(attempt)

    def _drop(self, attempt: Attempt) -> None:
        for sequence in self._answers.pop(attempt).sequences:
            del self._attempts[sequence]
            if not sequence.ended:
                self._scheduler.remove(sequence)
