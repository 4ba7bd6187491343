"""What the scheduler runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from inferq_shared.errors import InferqError
from inferq_shared.protocol.fair_share import Flow
from inferq_worker.text.decoding.drafts import Drafter
from inferq_worker.text.decoding.logprobs import PromptScores
from inferq_worker.text.decoding.sampler import likeliest
from inferq_worker.text.model import Logits
from inferq_worker.text.picture import Tile
from inferq_worker.text.shortlist import Shortlist


class Scheduled(ABC):
    """Tokens to compute, and what to do with the logits after them."""

    def __init__(self, tokens: list[int], tiles: dict[int, Tile], flow: Flow, max_length: int, greedy: bool) -> None:
        # The prompt, then the answer so far.
        self.tokens = list(tokens)
        self.prompt_tokens = len(tokens)
        self.tiles = tiles
        self.flow = flow
        self.priority, self.owner = flow
        self.max_length = max_length
        self.greedy = greedy
        # It is sampled with a seed.
        self.seeded = False
        self.error: InferqError | None = None
        # With these, it wants the logits after each of its tokens, and not only after the last.
        self.scores: PromptScores | None = None

        # The scheduler's bookkeeping.
        self.arrival = 0
        self.slot = -1
        self.computed = 0
        # It is past the engine's `short_context_tokens`.
        self.long = False
        # Lengths at which to keep a copy of the slot, on an engine that cannot rewind to them.
        self.snapshots: set[int] = set()
        self.cached_tokens = 0
        # What it finds cached, its own job has computed.
        self.follows = False
        self.started_at: float | None = None
        self.drafter: Drafter | None = None

    @property
    def scope(self) -> tuple[str, bool, bool]:
        """Only sequences of one scope share prefixes. cached_tokens would tell one owner what another has asked."""
        return self.owner, self.long, self.seeded

    @property
    def order(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    @abstractmethod
    def stopped(self) -> bool:
        """It needs no more steps, and leaves the scheduler."""

    @property
    def temperature(self) -> float:
        """At which a shortlist's blocks are to be weighed. 0 if they are not needed."""
        return 0

    def predictor(self) -> Callable[[Logits], int]:
        """Picks its coming tokens from another model's logits, as it would from its own."""
        return likeliest

    def follow(self, first: "Scheduled") -> None:
        """Take the place in the queue of what has read the prompt in this one's stead."""
        if not self.arrival:
            self.follows = True
            self.arrival, self.cached_tokens = first.arrival, min(first.cached_tokens, self.prompt_tokens)

    @abstractmethod
    def advance(self, logits: Logits | Shortlist) -> None: ...
