"""The engine's thread. Other threads hand it attempts; it steps the scheduler and settles them."""

import logging
from collections.abc import Callable, Collection
from queue import SimpleQueue

from inferq_shared.errors import InferqError, describe
from inferq_shared.outbound import Network
from inferq_shared.process import log_failure
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.text.kinds import text_kinds
from inferq_shared.redis.events import EventBatch, Fragment
from inferq_shared.settings import ModelSettings
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.runner import RunContext, Runner
from inferq_worker.text.answers import Answers
from inferq_worker.text.decoding.draft_model import DraftModel
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.model import TextModel
from inferq_worker.text.output.validation import checker_for
from inferq_worker.text.planner import Planner

log = logging.getLogger(__name__)


def scheduler_for(model: TextModel, settings: ModelSettings) -> Scheduler:
    small, step_tokens = model.draft_engine, settings.step_tokens
    draft_model = DraftModel(small, len(model.vocabulary.pieces), step_tokens) if small else None
    return Scheduler(model.engine, step_tokens, settings.draft_tokens, model.max_drafting_jobs, draft_model)


class TextRunner(Runner[Answers]):
    def __init__(self, model: TextModel, settings: ModelSettings, allowed_networks: Collection[Network]) -> None:
        chats = settings.chat_template or model.chat_template
        self.kinds = text_kinds(vision=model.vision is not None) if chats else ("completion",)
        self.device, self.set_threads, self.vram_bytes = model.device, model.set_threads, model.vram_bytes
        self.path = getattr(model.engine, "path", "batched")
        self._planner = Planner(model, settings, allowed_networks)
        self._scheduler = scheduler_for(model, settings)
        self._inbox: SimpleQueue[dict[Attempt, Answers]] = SimpleQueue()
        self._answers: dict[Attempt, Answers] = {}
        self._attempts: dict[Scheduled, Attempt] = {}
        # To be published at the end of the step.
        self._fragments: list[Fragment] = []

    def prepare(self, job: Job, body: Json) -> Answers:
        return self._planner.plan(job, body)

    def submit(self, prepared: dict[Attempt, Answers]) -> None:
        self._inbox.put(prepared)

    def run_forever(self, context: RunContext) -> None:
        context.run_steps(
            lambda: self.step(context.publish),
            is_idle=lambda: not self._answers and self._inbox.empty(),
            wait=lambda: self._add(self._inbox.get()),
        )

    def step(self, publish: Callable[[EventBatch], None]) -> None:
        while not self._inbox.empty():
            self._add(self._inbox.get())
        for attempt, answers in list(self._answers.items()):
            attempt.fail_if_overdue(answers.running_s)
            if attempt.outcome.done():
                self._drop(attempt)
        self._report(self._scheduler.step(), publish)

    def _add(self, prepared: dict[Attempt, Answers]) -> None:
        for attempt, answers in prepared.items():
            self._answers[attempt] = answers
            self._schedule(attempt, answers.start())
            # An echo may need no step at all.
            for answer in answers.sequences:
                if answer.deltas:
                    self._take_deltas(attempt, answer)
            self._settle_if_over(attempt)

    def _schedule(self, attempt: Attempt, sequences: list[Scheduled]) -> None:
        for sequence in sequences:
            self._attempts[sequence] = attempt
            self._scheduler.add(sequence)

    def _report(self, changed: list[Scheduled], publish: Callable[[EventBatch], None]) -> None:
        attempts = [self._attempts[sequence] for sequence in changed]
        for sequence, attempt in zip(changed, attempts, strict=True):
            answers = self._answers[attempt]
            answer = answers.sequences[answers.scheduled[sequence]]
            try:
                if sequence.stopped:
                    del self._attempts[sequence]
                    self._schedule(attempt, answers.after(sequence))
            except InferqError as error:
                attempt.fail(error)
            else:
                self._take_deltas(attempt, answer)
        fragments, self._fragments = self._fragments, []
        publish(EventBatch(fragments))
        for attempt in dict.fromkeys(attempts):
            self._settle_if_over(attempt)

    def _take_deltas(self, attempt: Attempt, answer: Sequence) -> None:
        answers = self._answers[attempt]
        try:
            deltas = answers.take_deltas(answer)
        except InferqError as error:
            attempt.fail(error)
            return
        # Batch lines publish no tokens: a subscriber gets their text when they end.
        if answers.streams and not attempt.job.batch_id and not attempt.outcome.done():
            self._fragments += map(attempt.record, deltas)

    def _settle_if_over(self, attempt: Attempt) -> None:
        answers = self._answers[attempt]
        if not answers.scheduled and not attempt.outcome.done():
            self._drop(attempt)
            if answers.promises:
                checker_for(attempt.job.owner).submit(self._check, attempt, answers)
            else:
                _succeed(attempt, answers)

    def _check(self, attempt: Attempt, answers: Answers) -> None:
        """On a thread of its own, while the engine's thread does not hold the job."""
        try:
            if answers.check(streamed=attempt.has_output):
                _succeed(attempt, answers)
            else:
                self.submit({attempt: answers})
        except InferqError as error:
            attempt.fail(error)
        except Exception as error:
            log_failure(log, "Checking an answer failed", error)
            attempt.fail(InferqError(f"The answer could not be checked: {describe(error)}", "engine_error"))

    def _drop(self, attempt: Attempt) -> None:
        for sequence in self._answers.pop(attempt).scheduled:
            del self._attempts[sequence]
            self._scheduler.remove(sequence)


def _succeed(attempt: Attempt, answers: Answers) -> None:
    seconds = answers.running_s
    attempt.succeed(answers.result(), round(answers.usage.output_tokens / seconds, 1) if seconds else None)
