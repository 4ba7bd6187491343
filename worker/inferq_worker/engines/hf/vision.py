"""Images for a transformers image-text-to-text model."""

import copy
import inspect
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from inferq_shared.errors import InferqError, describe
from inferq_worker.engines.base import Feed
from inferq_worker.engines.common.history import History
from inferq_worker.engines.common.spans import Span
from inferq_worker.engines.common.tile_cache import new_tile_cache
from inferq_worker.text.picture import Picture, Tile

_LOW_DETAIL_PIXELS = 512
# What image processors call cutting a picture into tiles.
_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


class _Encoded(NamedTuple):
    features: Tensor
    # With M-RoPE, each token's position on each axis, counted from the tile's start.
    grid: Tensor | None
    # How many positions the tile takes.
    positions: int

    @property
    def nbytes(self) -> int:
        return self.features.nbytes


class HfVision:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        # The engine's thread and a job's both use the processor, whose tokenizer is not safe to share.
        self._processing = threading.Lock()
        self._cache = new_tile_cache()
        self._untiled = {name: False for name in _TILING_OPTIONS if hasattr(processor.image_processor, name)}
        self._encoder = model.base_model if hasattr(model.base_model, "get_image_features") else model
        self._has_grid = hasattr(self._encoder, "get_rope_index")
        # The encoder's output for the small picture of the check at load, and its inputs.
        self._example: Any = None
        self._example_inputs: dict[str, Tensor] = {}
        self._token: int = model.config.image_token_id
        self.placeholder: str | None = processor.image_token

    def layout(self, picture: Picture) -> list[int | Tile]:
        items: list[int | Tile] = []
        indices = itertools.count()
        for token, run in itertools.groupby(self.process([picture])["input_ids"][0].tolist()):
            length = len(list(run))
            items += [Tile(picture, next(indices), length)] if token == self._token else [token] * length
        return items

    def process(self, pictures: Sequence[Picture]) -> Any:
        """The model's inputs for a text of nothing but these pictures."""
        images = [_pixels(picture) for picture in pictures]
        options = self._untiled if all(picture.low_detail for picture in pictures) else {}
        try:
            with self._processing:
                text = self._processor.image_token * len(images)
                return self._processor(
                    text=text, images=images, add_special_tokens=False, return_tensors="pt", **options
                )
        except ValueError as error:
            raise InferqError(f"The model cannot take this image: {describe(error)}", "invalid_image") from None

    def encoded(self, tile: Tile) -> _Encoded:
        found: _Encoded | None = self._cache.get(tile.token)
        return found or self._encode(tile)

    @contextmanager
    def pictures(
        self, inputs: dict[str, Tensor], feeds: Sequence[Feed], spans: Sequence[Span], histories: Sequence[History]
    ) -> Iterator[dict[str, Tensor]]:
        """A packed batch's inputs, with its pictures. The model places their features itself, as it has its own ways.

        Meanwhile its encoder is replaced by one that returns the features of the step's tiles.
        """
        ids, positions, tiles = inputs["input_ids"], inputs["position_ids"], []
        for feed, span, history in zip(feeds, spans, histories, strict=True):
            for placed in history.placed if self._has_grid else ():
                # The text after a tile goes on from the tile's highest position.
                if (first := max(0, placed.end - feed.position)) < span.length:
                    start = placed.end_position + feed.position + first - placed.end
                    positions[0, span.row + first : span.row + span.length] = start + torch.arange(span.length - first)
            for first, last in span.tiles:
                tile = self.encoded(feed.tiles[feed.tokens[first]])
                tiles.append((slice(span.row + first, span.row + last), history.position(feed.position + first), tile))
        if not tiles:
            yield inputs
            return
        for rows, start, tile in tiles:
            if tile.grid is not None:
                positions = positions if positions.ndim == 3 else positions.repeat(len(tile.grid), 1, 1)
                positions[:, 0, rows] = start + tile.grid
        output = _with_features(self._example, torch.cat([tile.features for *_, tile in tiles], dim=1))
        self._encoder.get_image_features = lambda *_, **__: output
        try:
            yield self._example_inputs | {"input_ids": ids.masked_fill(ids < 0, self._token), "position_ids": positions}
        finally:
            del self._encoder.get_image_features

    def native_inputs(self, tokens: list[int], tiles: Mapping[int, Tile]) -> dict[str, Any]:
        """What the model's own forward pass takes for a whole prompt."""
        held = (tiles[tokens[first]] for first, _ in tile_ranges(tokens, tiles))
        pictures = [tile.picture for tile in held if tile.index == 0]
        ids = torch.tensor([tokens], device=self._model.device)
        inputs = dict(self.process(pictures).to(self._model.device, self._model.dtype))
        inputs.pop("attention_mask", None)
        inputs |= {name: (ids < 0).long() for name in inputs if name.endswith("token_type_ids")}
        return inputs | {"input_ids": ids.masked_fill(ids < 0, self._token)}

    def _encode(self, wanted: Tile) -> _Encoded:
        """Encode and cache all the tiles of a picture."""
        inputs = self.process([wanted.picture]).to(self._model.device, self._model.dtype)
        given = _taken_by(self._encoder.get_image_features, inputs)
        outputs = [self._encoder.get_image_features(**piece, return_dict=True) for piece in _pieces(given)]
        features = torch.cat([_features(output) for output in outputs], dim=1)
        if self._example is None:
            self._example, self._example_inputs = outputs[0], given
        grid, tiles, done = self._grid(inputs), [], 0
        is_image = (inputs["input_ids"][0] == self._token).tolist()
        starts = (n for n, inside in enumerate(is_image) if inside and not (n and is_image[n - 1]))
        lengths = (len(list(run)) for inside, run in itertools.groupby(is_image) if inside)
        for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            tile = _Encoded(features[:, done : done + length], None, length)
            if grid is not None:
                first = grid[:, start - 1].max() + 1 if start else 0
                own = grid[:, start : start + length]
                tile = tile._replace(grid=own - first, positions=int(grid[:, start + length].max() - first))
            tiles.append(tile)
            self._cache[Tile(wanted.picture, index, length).token] = tile
            done += length
        return tiles[wanted.index]

    def _grid(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """M-RoPE's positions, [axes, tokens], for these inputs and a token of text after them."""
        if not self._has_grid:
            return None
        given = _taken_by(self._encoder.get_rope_index, inputs)
        given.pop("attention_mask", None)
        given |= {
            name: functional.pad(ids, (0, 1)) for name, ids in given.items() if name.endswith(("input_ids", "type_ids"))
        }
        grid: Tensor = self._encoder.get_rope_index(**given)[0][:, 0]
        return grid


def tile_ranges(tokens: Sequence[int], tiles: Mapping[int, Tile]) -> tuple[tuple[int, int], ...]:
    """Where each tile starts and ends."""
    ranges, row = [], 0
    while tiles and row < len(tokens):
        length = tiles[tokens[row]].length if tokens[row] < 0 else 0
        ranges += [(row, row + length)] if length else []
        row += length or 1
    return tuple(ranges)


def _taken_by(function: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: inputs[name] for name in inspect.signature(function).parameters if name in inputs}


def _features(output: Any) -> Tensor:
    """[1 + the layers that DeepStack adds features to, tokens, hidden size]. Each comes as a tensor or in parts."""
    every = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in _parts(one)]) for one in every])


def _parts(features: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [features] if isinstance(features, Tensor) else features


def _with_features(example: Any, features: Tensor) -> Any:
    """An encoder's output in the form of `example`."""

    def shaped(like: Any, rows: Tensor) -> Any:
        rows = rows[None] if _parts(like)[0].ndim == 3 else rows
        return rows if isinstance(like, Tensor) else (rows,)

    output = copy.copy(example)
    output.pooler_output = shaped(example.pooler_output, features[0])
    if len(features) > 1:
        output.deepstack_features = list(map(shaped, example.deepstack_features, features[1:]))
    return output


def _pieces(inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Tiles that come with nothing about their layout are encoded apart, so that a CPU's work stays in its cache."""
    pixels = inputs.get("pixel_values")
    if (
        pixels is None
        or not pixels.is_cpu
        or pixels.ndim != 5
        or not inputs.keys() <= {"pixel_values", "pixel_attention_mask"}
    ):
        return [inputs]
    return [{name: tiles[:, n : n + 1] for name, tiles in inputs.items()} for n in range(pixels.shape[1])]


def _pixels(picture: Picture) -> Image.Image:
    image = picture.pixels()
    if picture.low_detail:
        image.thumbnail((_LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS))
    return image
