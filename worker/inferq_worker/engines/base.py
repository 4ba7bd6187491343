"""The seam between inferq and a model library: tokens in, logits out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Feed(NamedTuple):
    """Tokens for a slot. They replace whatever it held from `position` on, so a failed step can be repeated."""

    slot: int
    position: int
    tokens: Sequence[int]
    # Logits are wanted for this many of the last tokens.
    logits: int


class Engine(Protocol):
    """Holds sequences in slots, numbered from 0 to twice the model's `slots` setting. One thread calls it."""

    # The longest sequence. It fits in an otherwise empty engine.
    context_tokens: int

    @property
    def free_tokens(self) -> int:
        """How many more tokens fit in memory. A token that slots share takes room once."""

    def feed(self, feeds: Sequence[Feed]) -> Logits:
        """Compute all feeds, at most one a slot. Returns the wanted rows of logits, in order."""

    def share(self, source: int, target: int, length: int) -> int:
        """Start an empty slot with up to `length` of another's first tokens. Returns how many it could."""

    def free(self, slot: int) -> None: ...


class Vocabulary(Protocol):
    size: int
    # Tokens that end an answer.
    end_tokens: Collection[int]
    # The spellings of control tokens, such as "<|im_end|>".
    control_texts: Collection[str]
    longest_token_bytes: int

    def encode(self, text: str, *, controls: bool) -> list[int]:
        """Adds nothing. With `controls` off, a control token's spelling is encoded as ordinary text."""

    def with_start(self, tokens: list[int]) -> list[int]:
        """A raw prompt with the BOS token in front, if the model wants one and it is not there."""

    def piece(self, token: int, *, first: bool) -> bytes:
        """What a token adds to the output: nothing for a control token. `first` is the start of a message."""


@dataclass(frozen=True)
class TextModel:
    engine: Engine
    vocabulary: Vocabulary
    device: str
    chat_template: str | None
    # What the template may refer to, such as bos_token.
    template_variables: Mapping[str, str] = field(default_factory=dict)
