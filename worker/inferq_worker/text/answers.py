"""A text job as sequences for the scheduler, and those sequences as the job's result."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from inferq_shared.limits import MAX_SAMPLINGS
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import text_kind
from inferq_shared.protocol.text import results
from inferq_shared.protocol.text.requests import ChatRequest, TextRequest
from inferq_shared.protocol.usage import Usage
from inferq_shared.redis.events import TOKENS_FIELD
from inferq_worker.machine.clock import awake_time
from inferq_worker.text.decoding.choices import Rounds
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.output.validation import Promises, for_resampling, misfit_error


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
    truncated: bool
    # What finished answers are checked for.
    promises: Promises | None
    # Whether subscribers may have deltas as they are written.
    streams: bool
    # A new sequence and its rounds, for a request and an index.
    start_answer: Callable[[TextRequest, int], tuple[Sequence, Rounds]]
    # The tokens that the result holds so far.
    result_tokens: int = 0
    # What is in the scheduler, each with the index of the answer that it is for.
    scheduled: dict[Scheduled, int] = field(default_factory=dict)
    _started_at: float | None = None
    _choices: defaultdict[int, results.Choice] = field(default_factory=lambda: defaultdict(results.Choice))
    _reported: dict[int, int] = field(default_factory=dict)
    _samplings: int = 1
    # Of the answers that were sampled again.
    _discarded_tokens: int = 0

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
        if isinstance(self.request, ChatRequest) and self.request.functions:
            deltas = list(map(results.with_function_call, deltas))
        for delta in deltas:
            self._choices[sequence.index].add(delta)
        if deltas:
            tokens = sequence.tokens[self._reported.get(sequence.index, sequence.prompt_tokens) :]
            deltas[-1][TOKENS_FIELD], self._reported[sequence.index] = tokens, len(sequence.tokens)
            self.result_tokens += len(tokens)
            text_kind(self.job.kind).require_room(self.request, self.result_tokens)
        return deltas if len(self.sequences) == 1 else [{**delta, "index": sequence.index} for delta in deltas]

    def resume(self, deltas: list[Json]) -> None:
        """Go on from what an earlier attempt sent."""
        for delta in deltas:
            sequence = self.sequences[delta.get("index", 0)]
            self._choices[sequence.index].add(delta)
            sequence.resume(delta.get(TOKENS_FIELD, ()))
            self._reported[sequence.index] = len(sequence.tokens)

    def check(self, streamed: bool) -> bool:
        """Whether all the finished answers fit their schemas. Any that do not start again. Raises InferqError.

        It can take seconds, so it is not for the engine's thread.
        """
        misfits = self.promises.misfits(self._finished()) if self.promises else {}
        if misfits and (streamed or self._samplings == MAX_SAMPLINGS):
            raise misfit_error(next(iter(misfits.values())), self._samplings)
        for index in misfits:
            self._start_again(self.sequences[index])
        self._samplings += bool(misfits)
        return not misfits

    def _start_again(self, old: Sequence) -> None:
        new, self.rounds[old.index] = self.start_answer(for_resampling(self.request, self._samplings), old.index)
        new.follow(old)
        self.sequences[old.index] = new
        self.result_tokens -= old.answer_tokens
        self._discarded_tokens += old.answer_tokens
        new.reasoning_tokens = old.reasoning_tokens
        self._choices.pop(old.index, None)
        self._reported.pop(old.index, None)

    @property
    def usage(self) -> Usage:
        firsts = self.sequences[:: self.request.n]
        return Usage(
            input_tokens=sum(sequence.prompt_tokens for sequence in firsts),
            cached_tokens=sum(sequence.cached_tokens for sequence in firsts),
            output_tokens=self._discarded_tokens + sum(sequence.answer_tokens for sequence in self.sequences),
            reasoning_tokens=sum(sequence.reasoning_tokens for sequence in self.sequences),
        )

    def result(self) -> Json:
        return text_kind(self.job.kind).result(self.job, self._finished(), self.usage, self.truncated)

    def _finished(self) -> list[results.Choice]:
        return [replace(self._choices[s.index], finish_reason=s.finish_reason) for s in self.sequences]
