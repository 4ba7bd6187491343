"""A text job as sequences for the scheduler, and those sequences as the job's result."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import text_kind
from inferq_shared.protocol.text import results
from inferq_shared.protocol.text.requests import TextRequest
from inferq_shared.protocol.usage import Usage
from inferq_shared.redis.events import TOKENS_FIELD
from inferq_worker.machine.clock import awake_time
from inferq_worker.text.decoding.choices import Rounds
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.decoding.sequence import Sequence


@dataclass
class Answers:
    job: Job
    request: TextRequest
    # Each prompt's n sequences in turn.
    sequences: list[Sequence]
    # For each of `sequences`, what the scheduler is to run: the sequence itself, or a search among choices.
    rounds: list[Rounds]
    # Equal for attempts that can continue each other.
    fingerprint: str
    answer_key: str | None
    truncated: bool = False
    # What is in the scheduler, each with the index of the answer that it is for.
    scheduled: dict[Scheduled, int] = field(default_factory=dict)
    _started_at: float | None = None
    _choices: defaultdict[int, results.Choice] = field(default_factory=lambda: defaultdict(results.Choice))
    _reported: dict[int, int] = field(default_factory=dict)
    _answer_tokens: int = 0

    @property
    def running_s(self) -> float:
        self._started_at = self._started_at or next((s.started_at for s in self.scheduled if s.started_at), None)
        return awake_time() - self._started_at if self._started_at else 0

    def start(self) -> list[Scheduled]:
        """What to add to the scheduler. An earlier attempt may have sent some answers whole."""
        return [new for sequence in self.sequences if not sequence.ended for new in self._next_round(sequence.index)]

    def after(self, stopped: Scheduled) -> list[Scheduled]:
        """What to add to the scheduler, now that this has left it. Raises InferqError."""
        self._started_at = self._started_at or stopped.started_at
        index = self.scheduled.pop(stopped)
        if stopped.error:
            raise stopped.error
        return [] if index in self.scheduled.values() else self._next_round(index)

    def _next_round(self, index: int) -> list[Scheduled]:
        new = next(self.rounds[index], [])
        self.scheduled |= dict.fromkeys(new, index)
        return new

    def take_deltas(self, sequence: Sequence) -> list[Json]:
        """Raises InferqError once the answers are too long for a result."""
        deltas, sequence.deltas = sequence.deltas, []
        for delta in deltas:
            self._choices[sequence.index].add(delta)
        if deltas:
            tokens = sequence.tokens[self._reported.get(sequence.index, sequence.prompt_tokens) :]
            deltas[-1][TOKENS_FIELD], self._reported[sequence.index] = tokens, len(sequence.tokens)
            self._answer_tokens += len(tokens)
            text_kind(self.job.kind).require_room(self.request, self._answer_tokens)
        return deltas if len(self.sequences) == 1 else [{**delta, "index": sequence.index} for delta in deltas]

    def resume(self, deltas: list[Json]) -> None:
        """Go on from what an earlier attempt sent."""
        for delta in deltas:
            sequence = self.sequences[delta.get("index", 0)]
            self._choices[sequence.index].add(delta)
            sequence.resume(delta.get(TOKENS_FIELD, ()))
            self._reported[sequence.index] = len(sequence.tokens)

    @property
    def usage(self) -> Usage:
        firsts = self.sequences[:: self.request.n]
        return Usage(
            input_tokens=sum(sequence.prompt_tokens for sequence in firsts),
            cached_tokens=sum(sequence.cached_tokens for sequence in firsts),
            output_tokens=sum(len(sequence.tokens) - sequence.prompt_tokens for sequence in self.sequences),
            reasoning_tokens=sum(sequence.reasoning_tokens for sequence in self.sequences),
        )

    def result(self) -> Json:
        choices = [replace(self._choices[s.index], finish_reason=s.finish_reason) for s in self.sequences]
        return text_kind(self.job.kind).result(self.job, choices, self.usage, self.truncated)
