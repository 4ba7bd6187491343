"""The seam between inferq and a text model's library: tokens in, logits out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from inferq_worker.text.picture import Picture, Tile
from inferq_worker.text.shortlist import Logits as Logits

# For a model that names no limit, such as a recurrent one.
DEFAULT_CONTEXT_TOKENS = 8192


class Feed(NamedTuple):
    """Tokens for a slot. They replace whatever it held from `position` on, so a failed step can be repeated."""

    slot: int
    position: int
    tokens: Sequence[int]
    # Logits are wanted for this many of the last tokens.
    logits: int
    # What each negative token stands for. A feed holds a tile whole or not at all, and wants no logits of it.
    tiles: Mapping[int, Tile] = {}
    # The sequence is longer than the engine's `short_context_tokens`, though this feed may end before that.
    long: bool = False
    # For a sequence that is sampled with a seed, where its answer starts. Its logits should not depend on other feeds.
    seeded_from: int | None = None


class Rows(NamedTuple):
    """Feeds laid end to end, a row for each token."""

    tokens: list[int]
    positions: list[int]
    slots: list[int]
    # The rows whose logits are wanted.
    wanted: list[int]

    @classmethod
    def of(cls, feeds: Sequence[Feed]) -> "Rows":
        rows = cls([], [], [], [])
        for feed in feeds:
            rows.tokens.extend(feed.tokens)
            rows.positions.extend(range(feed.position, feed.position + len(feed.tokens)))
            rows.slots.extend([feed.slot] * len(feed.tokens))
            rows.wanted.extend(range(len(rows.tokens) - feed.logits, len(rows.tokens)))
        return rows


class Engine(Protocol):
    """Holds sequences in slots. One thread calls it.

    It may also have:

        shares                False if `share` never succeeds, so that no ended job's slot is kept.
        short_context_tokens  A sequence that grows past this is computed again, and shares nothing with shorter ones.
        shortlist             Called in place of `feed`, with each wanted row's temperature too. It returns Shortlists.
        path                  A few words for users on how jobs run, and why.
    """

    # Slots are numbered from 0. Half of them run jobs, and the rest keep prefixes. At least 2.
    slots: int
    # The longest sequence. It fits in an otherwise empty engine.
    context_tokens: int
    # Whether it can share, or cheaply go back to, any point in a slot. A recurrent model knows only the end,
    # so the scheduler stops it at the points that are worth sharing.
    rewinds: bool

    @property
    def free_tokens(self) -> int:
        """How many more tokens fit in memory. A token that slots share takes room once."""

    def feed(self, feeds: Sequence[Feed]) -> Logits:
        """Compute all feeds, at most one a slot. Returns the wanted rows of logits, valid until the next feed."""

    def share(self, source: int, target: int, length: int) -> int:
        """Start an empty slot with another's first `length` tokens. Returns `length`, or 0 if it cannot."""

    def free(self, slot: int) -> None: ...


class Vocabulary(ABC):
    def __init__(
        self,
        pieces: Sequence[bytes],
        controls: Collection[int],
        end_tokens: Collection[int],
        start_token: int | None = None,
        pads_first_word: bool = False,
        added: Collection[int] = (),
    ) -> None:
        # Each token's bytes. For a control token, its spelling, such as "<|im_end|>", or nothing.
        self.pieces = pieces
        self.controls = frozenset(controls)
        # Tokens that end an answer.
        self.end_tokens = frozenset(end_tokens)
        # The BOS token, if the model wants one before a raw prompt.
        self.start_token = start_token
        # SentencePiece spells a text's first word with a space that is not part of the text.
        self.pads_first_word = pads_first_word
        # Tokens that are not control tokens, but are found in any text before it is split, such as Qwen's "<think>".
        self.added = frozenset(added)

    @abstractmethod
    def encode(self, text: str, *, controls: bool) -> list[int]:
        """Adds no BOS. With `controls` off, a control token's spelling is ordinary text. Any thread may call it."""

    def parse_response(self, text: str, response_template: Mapping[str, Any], tools: list[Any]) -> Mapping[str, Any]:
        """The message that a whole text spells, by the tokenizer's own parser. Empty if there is none, or it fails."""
        return {}


class Vision(Protocol):
    # What the model's own chat template writes for an image, if the template is the one to place it.
    placeholder: str | None

    def layout(self, picture: Picture) -> list[int | Tile]:
        """The text tokens and tiles that stand for a picture. One thread at a time, never the engine's, calls it."""


@dataclass(frozen=True)
class TextModel:
    engine: Engine
    vocabulary: Vocabulary
    device: str
    chat_template: str | None
    # What the template may refer to, such as bos_token.
    template_variables: Mapping[str, str] = field(default_factory=dict)
    # Request fields that the model's makers recommend. Its `stop` applies to chat only.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    vision: Vision | None = None
    # Drafts make a step's feeds unequal. With more jobs running than this, that costs the engine more than they save.
    max_drafting_jobs: float = math.inf
    # Changes when the weights do, so that stored answers are not reused across them.
    weights_id: str = ""
    # Called between steps, on the engine's thread.
    set_threads: Callable[[int], None] | None = None
    # Any thread may call it.
    vram_bytes: Callable[[], int] | None = None
    # How to parse an answer, in transformers' terms, if the tokenizer says.
    response_template: Mapping[str, Any] | None = None
    # A smaller model's, of the same vocabulary. It guesses the next tokens of a job that runs alone.
    draft_engine: Engine | None = None
