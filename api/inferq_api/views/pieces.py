"""Long replies, as pieces of a size that is worth a write."""

from collections.abc import Iterable, Iterator

_PIECE_BYTES = 2**20


def in_pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)
