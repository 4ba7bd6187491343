"""What a slot was fed: enough to compute it again, and to find a token's position in the model's terms."""

from dataclasses import dataclass, field
from typing import NamedTuple

from inferq_worker.text.picture import Tile


class Placed(NamedTuple):
    tile: Tile
    # The index of the token after it, and that token's position. With M-RoPE a tile takes fewer positions than tokens.
    end: int
    end_position: int


@dataclass
class History:
    tokens: list[int] = field(default_factory=list)
    placed: list[Placed] = field(default_factory=list)

    @property
    def tiles(self) -> dict[int, Tile]:
        return {placed.tile.token: placed.tile for placed in self.placed}

    def position(self, index: int) -> int:
        for placed in reversed(self.placed):
            if placed.end <= index:
                return placed.end_position + index - placed.end
        return index

    def splits_tile(self, length: int) -> bool:
        return any(placed.end - placed.tile.length < length < placed.end for placed in self.placed)

    def prefix(self, length: int) -> "History":
        return History(self.tokens[:length], [placed for placed in self.placed if placed.end <= length])

    def add_tile(self, tile: Tile, end_position: int) -> None:
        self.tokens += [tile.token] * tile.length
        self.placed.append(Placed(tile, len(self.tokens), end_position))
