"""Images for a transformers image-text-to-text model."""

import inspect
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from inferq_shared.errors import InferqError, describe
from inferq_worker.engines.common.tile_cache import new_tile_cache
from inferq_worker.text.picture import Picture, Tile

_LOW_DETAIL_PIXELS = 512
# What image processors call cutting a picture into tiles.
_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


class HfVision:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        # The engine's thread and a job's both use the processor, whose tokenizer is not safe to share.
        self._processing = threading.Lock()
        self._cache = new_tile_cache()
        self._untiled = {name: False for name in _TILING_OPTIONS if hasattr(processor.image_processor, name)}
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

    def embed(self, tokens: list[int], tiles: Mapping[int, Tile]) -> Tensor:
        """Input embeddings, [1, tokens, hidden size]."""
        ids = torch.tensor([tokens], device=self._model.device)
        embeddings: Tensor = self._model.get_input_embeddings()(ids.clamp(min=0))
        row = 0
        while row < len(tokens):
            if (tile := tiles.get(tokens[row])) is not None:
                features = self._cache.get(tile.token)
                embeddings[0, row : row + tile.length] = self._encode(tile) if features is None else features
            row += tile.length if tile else 1
        return embeddings

    def native_inputs(self, tokens: list[int], tiles: Mapping[int, Tile]) -> dict[str, Any]:
        """What the model's own forward pass takes for a whole prompt."""
        pictures, row = [], 0
        while row < len(tokens):
            if (tile := tiles.get(tokens[row])) is not None and tile.index == 0:
                pictures.append(tile.picture)
            row += tile.length if tile else 1
        ids = torch.tensor([tokens], device=self._model.device)
        inputs = dict(self.process(pictures).to(self._model.device, self._model.dtype))
        inputs.pop("attention_mask", None)
        inputs |= {name: (ids < 0).long() for name in inputs if name.endswith("token_type_ids")}
        return inputs | {"input_ids": ids.masked_fill(ids < 0, self._token)}

    def _encode(self, wanted: Tile) -> Tensor:
        """Encode and cache all the tiles of a picture."""
        inputs = self.process([wanted.picture]).to(self._model.device, self._model.dtype)
        encode = getattr(self._model, "get_image_features", None) or self._model.model.get_image_features
        given = {name: inputs[name] for name in inspect.signature(encode).parameters if name in inputs}
        outputs = (encode(**piece).pooler_output for piece in _pieces(given))
        features = torch.cat([part.reshape(-1, part.shape[-1]) for output in outputs for part in output])
        runs = itertools.groupby(inputs["input_ids"][0].tolist())
        parts: Sequence[Tensor] = features.split([len(list(run)) for token, run in runs if token == self._token])
        for index, part in enumerate(parts):
            self._cache[Tile(wanted.picture, index, len(part)).token] = part
        return parts[wanted.index]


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
