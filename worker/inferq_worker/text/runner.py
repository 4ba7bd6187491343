"""The engine's thread. Other threads hand it attempts; it steps the scheduler and settles them."""

import time
from collections.abc import Callable
from queue import SimpleQueue

from inferq_shared.events import News
from inferq_shared.jobs import Job, Json
from inferq_shared.requests import Kind, parse_request
from inferq_shared.results import to_result
from inferq_shared.settings import ModelSettings
from inferq_worker.attempt import Attempt
from inferq_worker.engines.base import TextModel
from inferq_worker.text.prompt import PromptFormat
from inferq_worker.text.scheduler import Scheduler
from inferq_worker.text.sequence import Sequence


class TextRunner:
    def __init__(self, model: TextModel, settings: ModelSettings, publish: Callable[[News], None]) -> None:
        self._model = model
        self.kinds: list[Kind] = ["chat", "completion"]
        self._publish = publish
        self._format = PromptFormat(model)
        self._scheduler = Scheduler(model.engine, settings.step_tokens)
        self._inbox: SimpleQueue[dict[Sequence, Attempt]] = SimpleQueue()
        self._attempts: dict[Sequence, Attempt] = {}
        self._published_chars: dict[Sequence, int] = {}

    def prepare(self, job: Job, body: Json) -> Sequence:
        """Check and tokenise a request, on the caller's thread."""
        request = parse_request(job.kind, body)
        return Sequence(self._model, request, self._format.tokens(request), job.priority)

    def submit(self, prepared: dict[Attempt, Sequence]) -> None:
        self._inbox.put({sequence: attempt for attempt, sequence in prepared.items()})

    def run_forever(self) -> None:
        while True:
            while not self._inbox.empty() or not self._scheduler.busy:
                for sequence, attempt in self._inbox.get().items():
                    self._attempts[sequence] = attempt
                    self._scheduler.add(sequence)
            self._drop_unwanted()
            self._report(self._scheduler.step())

    def _drop_unwanted(self) -> None:
        now = time.monotonic()
        for sequence, attempt in list(self._attempts.items()):
            attempt.fail_if_overdue(now - (sequence.started_at or now))
            if attempt.outcome.done():
                self._scheduler.remove(sequence)
                self._forget(sequence)

    def _report(self, changed: list[Sequence]) -> None:
        fragments = []
        for sequence in changed:
            job, offset = self._attempts[sequence].job, self._published_chars.get(sequence, 0)
            # Batch lines publish no tokens: a subscriber gets their text when they end.
            if len(sequence.text) > offset and not job.batch_id:
                fragments.append(self._attempts[sequence].record({"content": sequence.text[offset:]}))
                self._published_chars[sequence] = len(sequence.text)
        self._publish(News(fragments))
        for sequence in changed:
            if sequence.ended:
                _settle(self._forget(sequence), sequence)

    def _forget(self, sequence: Sequence) -> Attempt:
        self._published_chars.pop(sequence, None)
        return self._attempts.pop(sequence)


def _settle(attempt: Attempt, sequence: Sequence) -> None:
    if sequence.error:
        attempt.fail(sequence.error)
        return
    assert sequence.started_at
    answer = sequence.answer()
    rate = round(answer.completion_tokens / (time.monotonic() - sequence.started_at), 1)
    attempt.succeed(to_result(attempt.job, answer), rate)
