"""The seam between inferq and the library of an embedder or a cross-encoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferq_shared.protocol.embedding.vectors import Vectors
from inferq_shared.protocol.jobs import Kind

Tokens = NDArray[np.int32]


class Encoded(NamedTuple):
    """One input, or one query with a document, and its special tokens."""

    tokens: Tokens
    # Where the tokens of the second type begin, for a model that marks a pair's parts so.
    second_type_at: int | None = None
    # How many of the first tokens are a prompt's.
    prompt_tokens: int = 0


class Frame(NamedTuple):
    """The special tokens around a text, or around and between a query and a document."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    # How many of `between` are of the query's type. None if all tokens are of one type.
    first_type_between: int | None = None

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: Sequence[int], second: Sequence[int] = (), prompt_tokens: int = 0) -> Encoded:
        tokens = np.array([*self.before, *first, *self.between, *second, *self.after], np.int32)
        split = None if self.first_type_between is None else len(self.before) + len(first) + self.first_type_between
        return Encoded(tokens, split, prompt_tokens and len(self.before) + prompt_tokens)


@dataclass(frozen=True)
class EmbeddingModel:
    # embedding or rerank
    kind: Kind
    # Without special tokens. Several threads may call it at once.
    tokenize: Callable[[list[str]], list[list[int]]]
    frame: Frame
    vocabulary_size: int
    # The longest input, with its special tokens.
    context_tokens: int
    # Returns [inputs, dimensions]. A score is a vector of one number.
    compute: Callable[[list[Encoded]], Vectors]
    dimensions: int
    # The tokens that `compute` is given at once, unless one input is longer.
    step_tokens: int
    device: str
    path: str
    # Whether its vectors have length 1, which they keep when they are shortened.
    normalizes: bool = False
    truncates_left: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    set_threads: Callable[[int], None] | None = None
    vram_bytes: Callable[[], int] | None = None
