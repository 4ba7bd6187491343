"""Jobs' inputs, handed out in the order of fair shares."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

from inferq_shared.protocol.fair_share import Flow
from inferq_worker.embedding.answers import Answers
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.fair_queue import FairQueue
from inferq_worker.machine.clock import awake_time


@dataclass(eq=False)
class Task:
    attempt: Attempt
    answers: Answers
    # The places of the inputs that have not been handed out.
    waiting: deque[int]
    started_at: float | None = None

    def settle_if_over(self) -> None:
        if self.started_at is not None:
            self.attempt.fail_if_overdue(awake_time() - self.started_at)
        if self.answers.complete and not self.attempt.outcome.done():
            self.attempt.succeed(self.answers.result(self.attempt.job))


class InputQueue:
    """An input ends in the step that starts it, so the last `slots` to be handed out stand for those that run."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._waiting: FairQueue[Task] = FairQueue(slots, age=lambda task: task.attempt.job.id)
        self._recent: deque[Flow] = deque()
        self._shares: Counter[Flow] = Counter()

    def add(self, attempt: Attempt, answers: Answers, places: Iterable[int]) -> Task:
        if (task := Task(attempt, answers, deque(places))).waiting:
            self._waiting.add(attempt.flow, task)
        task.settle_if_over()
        return task

    def peek(self) -> Task | None:
        """The job whose input is next. Those that have ended or been cancelled are dropped."""
        while self._waiting:
            task = self._waiting.heads(self._shares)[0]
            if not task.attempt.outcome.done():
                return task
            self._waiting.remove(task.attempt.flow, task)
        return None

    def take(self, task: Task) -> int:
        flow, place = task.attempt.flow, task.waiting.popleft()
        if task.started_at is None:
            task.started_at = awake_time()
        # Counted as served each time, so that keys that tie take turns.
        self._waiting.remove(flow, task, served=True)
        if task.waiting:
            self._waiting.add(flow, task)
        self._recent.append(flow)
        self._shares[flow] += 1
        if len(self._recent) > self._slots:
            self._shares -= Counter([self._recent.popleft()])
        return place
