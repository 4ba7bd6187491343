"""Pictures through an mmproj file and llama.cpp's mtmd library."""

import ctypes
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp
from numpy.typing import NDArray
from PIL import Image

from inferq_shared.errors import InferqError
from inferq_worker.engines.base import Vocabulary
from inferq_worker.engines.common.tile_cache import new_tile_cache
from inferq_worker.engines.llama.context import Context
from inferq_worker.engines.llama.native import Handle, take_reason
from inferq_worker.text.picture import Picture, Tile

# Up to this size, models that split only large pictures make one tile, and those that scale with it make a short one.
_LOW_DETAIL_PIXELS = 448
# mtmd scales the short side of a thinner picture to nothing.
_MAX_ASPECT_RATIO = 64
# Where a tile's tokens all attend to each other, llama.cpp must have them in one batch.
_WHOLE_TILE_TOKENS = 2048


@dataclass(frozen=True)
class _Chunks:
    """mtmd's division of a picture: text, an image, text, and so on, ending in text. Any text may be empty."""

    owner: Handle
    texts: list[list[int]]
    images: list[Any]


@dataclass(frozen=True)
class _Encoded:
    # A chunk without its pixels, from which mtmd works out positions.
    shape: Handle
    embedding: NDArray[np.float32]

    @property
    def nbytes(self) -> int:
        return self.embedding.nbytes


class Projector:
    placeholder: str | None = None

    def __init__(self, path: Path, model: Handle, vocabulary: Vocabulary, threads: int, gpu: bool) -> None:
        params = mtmd_cpp.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.print_timings, params.warmup = gpu, threads, False, False
        if not (pointer := mtmd_cpp.mtmd_init_from_file(os.fsencode(path), model.pointer, params)):
            raise InferqError(f"llama.cpp cannot load {path} as this model's mmproj: {take_reason()}")
        self._mtmd = Handle(pointer, mtmd_cpp.mtmd_free, model)
        if not mtmd_cpp.mtmd_support_vision(pointer):
            raise InferqError(f"{path} has no encoder for images.")
        self._vocabulary = vocabulary
        self._width = llama_cpp.llama_model_n_embd_inp(model.pointer)
        self._encoded = new_tile_cache()
        # A picture's tiles are encoded one after another, and scaling it is too slow to repeat for each.
        self._latest: tuple[bytes, _Chunks] | None = None
        self.min_batch_tokens = _WHOLE_TILE_TOKENS if mtmd_cpp.mtmd_decode_use_non_causal(pointer, None) else 0

    def layout(self, picture: Picture) -> list[int | Tile]:
        chunks = self._divide(picture, with_pixels=False)
        parts: list[int | Tile] = [*chunks.texts[0]]
        for index, (image, text) in enumerate(zip(chunks.images, chunks.texts[1:], strict=True)):
            length = mtmd_cpp.mtmd_input_chunk_get_n_tokens(image)
            if 0 < self.min_batch_tokens < length:
                raise InferqError(f"The image takes {length} tokens in one tile. Send a smaller one.", "invalid_image")
            parts += [Tile(picture, index, length), *text]
        return parts

    def decode(self, context: Context, tile: Tile, slot: int, position: int) -> int:
        """Append a tile to a slot, on the engine's thread. Returns the position after it."""
        encoded = self._encoded.get(tile.token)
        if encoded is None:
            encoded = self._encoded[tile.token] = self._encode(tile)
        end = llama_cpp.llama_pos()
        status = mtmd_cpp.mtmd_helper_decode_image_chunk(
            self._mtmd.pointer,
            context.handle.pointer,
            encoded.shape.pointer,
            encoded.embedding.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            llama_cpp.llama_pos(position),
            llama_cpp.llama_seq_id(slot),
            context.batch_tokens,
            ctypes.pointer(end),
            mtmd_cpp.mtmd_helper_post_decode_callback(),
            None,
        )
        if status:
            raise RuntimeError(f"Reading an image returned {status}: {take_reason()}")
        return end.value

    def _encode(self, tile: Tile) -> _Encoded:
        if not self._latest or self._latest[0] != tile.picture.key:
            self._latest = tile.picture.key, self._divide(tile.picture, with_pixels=True)
        image = self._latest[1].images[tile.index]
        if (length := mtmd_cpp.mtmd_input_chunk_get_n_tokens(image)) != tile.length:
            raise RuntimeError(f"A tile that was laid out as {tile.length} tokens has {length}.")
        if mtmd_cpp.mtmd_encode_chunk(self._mtmd.pointer, image):
            raise RuntimeError(f"Encoding an image failed: {take_reason()}")
        output: Any = mtmd_cpp.mtmd_get_output_embd(self._mtmd.pointer)
        shape = Handle(mtmd_cpp.mtmd_input_chunk_get_placeholder(image), mtmd_cpp.mtmd_input_chunk_free)
        return _Encoded(shape, np.ctypeslib.as_array(output, (length, self._width)).copy())

    def _divide(self, picture: Picture, *, with_pixels: bool) -> _Chunks:
        image = picture.pixels()
        if not picture.low_detail:
            return self._tokenize(image, with_pixels)
        small = image.copy()
        small.thumbnail((_LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS))
        if len(self._tokenize(small, with_pixels=False).images) == 1:
            return self._tokenize(small, with_pixels)
        # The models that split even a small picture put an overview of it last.
        chunks = self._tokenize(image, with_pixels)
        pieces = self._vocabulary.pieces
        opening = list(itertools.dropwhile(lambda token: pieces[token].isspace(), chunks.texts[-2]))
        image_start = [token for token in chunks.texts[0][:1] if token not in opening]
        return _Chunks(chunks.owner, [image_start + opening, chunks.texts[-1]], chunks.images[-1:])

    def _tokenize(self, image: Image.Image, with_pixels: bool) -> _Chunks:
        """Any thread may call it. Without pixels mtmd only counts, which is quick."""
        shortest = max(2, max(image.size) // _MAX_ASPECT_RATIO)
        if min(image.size) < shortest:
            image = image.resize((max(image.width, shortest), max(image.height, shortest)))
        pixels: Any = np.asarray(image).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)) if with_pixels else None
        bitmap = Handle(mtmd_cpp.mtmd_bitmap_init(image.width, image.height, pixels), mtmd_cpp.mtmd_bitmap_free)
        owner = Handle(mtmd_cpp.mtmd_input_chunks_init(), mtmd_cpp.mtmd_input_chunks_free)
        marker = mtmd_cpp.mtmd_default_marker()
        prompt = mtmd_cpp.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        bitmaps = (ctypes.c_void_p * 1)(bitmap.pointer)
        if mtmd_cpp.mtmd_tokenize(self._mtmd.pointer, owner.pointer, ctypes.pointer(prompt), bitmaps, 1):
            raise InferqError(f"The model cannot take this image: {take_reason()}", "invalid_image")
        return _read_chunks(owner)


def _read_chunks(owner: Handle) -> _Chunks:
    chunks = _Chunks(owner, texts=[[]], images=[])
    for index in range(mtmd_cpp.mtmd_input_chunks_size(owner.pointer)):
        chunk: Any = mtmd_cpp.mtmd_input_chunks_get(owner.pointer, index)
        if mtmd_cpp.mtmd_input_chunk_get_type(chunk) == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT:
            count = ctypes.c_size_t()
            tokens: Any = mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
            # mtmd writes -1 for a separator that the vocabulary lacks.
            chunks.texts[-1] += [token for token in tokens[: count.value] if token >= 0]
        else:
            chunks.images.append(chunk)
            chunks.texts.append([])
    return chunks
