"""A job as requests to the server: one for each answer, since servers differ in what they make of `n`."""

import itertools
from dataclasses import dataclass, field

from inferq_shared.protocol.fair_share import Flow
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest
from inferq_worker.jobs.attempt import Attempt

_arrivals = itertools.count()
# A hash of each of a prompt's beginnings, a block longer each time.
Blocks = list[int]


@dataclass(eq=False)
class Call:
    attempt: Attempt
    # With one prompt, and for one answer.
    request: ChatRequest | CompletionRequest
    # Its place among the job's answers.
    index: int
    blocks: Blocks
    arrival: int = field(default_factory=_arrivals.__next__)
    # Others wait for the server to have read its prompt.
    leads: bool = False
    # Its slot in a server that has a cache for each.
    slot: int | None = None
    # Subscribers have seen a part of its answer, so only a new attempt can start it again.
    has_output: bool = False
    started_at: float | None = None

    @property
    def flow(self) -> Flow:
        return self.attempt.flow

    @property
    def is_line(self) -> bool:
        return bool(self.attempt.job.batch_id)
