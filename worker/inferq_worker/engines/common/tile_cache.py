"""Recent images' embeddings, so that an image is encoded once wherever in a prompt it comes."""

from operator import attrgetter
from typing import Any

from cachetools import LRUCache

_CACHE_BYTES = 512 * 2**20


def new_tile_cache() -> LRUCache[int, Any]:
    """Maps a tile's token to its array or tensor."""
    return LRUCache(_CACHE_BYTES, getsizeof=attrgetter("nbytes"))
