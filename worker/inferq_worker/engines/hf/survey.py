"""Runs a model its own way on two short prompts, to learn what packing it takes and which logits that must give."""

import io
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from inferq_worker.engines.base import Engine, Feed
from inferq_worker.engines.common.spans import Mask, Span, visible
from inferq_worker.engines.hf.precision import tolerance
from inferq_worker.engines.hf.step import AttentionCall, Unsupported
from inferq_worker.engines.hf.vision import HfVision, tile_ranges
from inferq_worker.engines.kernels import exactly
from inferq_worker.text.picture import Picture, Tile, flatten

_IMPLEMENTATION = "inferq_survey"
_PROBE_TOKENS = 12
# A model takes its cache back under the name that it returned it by.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

# Each attention call's keys and mask.
_Calls = list[tuple[Tensor, Any]]
_recorded: ContextVar[_Calls] = ContextVar("attention calls")


class Survey:
    @exactly()
    @torch.inference_mode()
    def __init__(self, model: Any, vision: HfVision | None) -> None:
        self._model = model
        self.prompts: list[list[int]] = np.random.default_rng(0).integers(10, 100, size=(2, _PROBE_TOKENS)).tolist()
        inputs = [{"input_ids": torch.tensor([tokens], device=model.device)} for tokens in self.prompts]
        self._tiles: dict[int, Tile] = {}
        if vision:
            png = io.BytesIO()
            Image.radial_gradient("L").save(png, "PNG")
            self.prompts[1][5:5], self._tiles = flatten(vision.layout(Picture(png.getvalue(), low_detail=True)))
            inputs[1] = vision.native_inputs(self.prompts[1], self._tiles)
        self.implementation = model.config.get_text_config()._attn_implementation
        set_text_attention(model, _IMPLEMENTATION)
        self._passes: list[_Calls] = [[], []]
        # Given a count and not rows, a model may leave the other rows out of its last layers.
        outputs, last_row = [], torch.tensor([-1], device=model.device)
        for given, calls in zip(inputs, self._passes, strict=True):
            token = _recorded.set(calls)
            outputs.append(model(**given, use_cache=given is inputs[0], **last_logits(model, last_row)))
            _recorded.reset(token)
        self._expected = torch.cat([output.logits[:, -1] for output in outputs]).float().cpu()
        self._cache = next((outputs[0][name] for name in CACHE_NAMES if name in outputs[0]), None)

    def attention_calls(self, context_tokens: int) -> list[AttentionCall]:
        if type(self._cache) is not DynamicCache:
            raise Unsupported("it keeps a cache of its own design")
        if not self._passes[0] and not self.states:
            raise Unsupported("it computes attention by code of its own")
        keys, calls = [id(key) for key, _ in self._passes[0]], []
        windows: dict[int, int | None] = {}
        span = Span(np.arange(len(self.prompts[1])), 0, len(self.prompts[1]), tile_ranges(self.prompts[1], self._tiles))
        for (key, text_mask), (_, mask) in zip(*self._passes, strict=True):
            if not hasattr(text_mask, "rule") or not hasattr(mask, "rule"):
                raise Unsupported("its attention has a mask of its own")
            if id(text_mask) not in windows:
                windows[id(text_mask)] = _window(text_mask, context_tokens)
            candidates = (Mask(windows[id(text_mask)], two_way) for two_way in (False, True))
            seen = (mask[0, 0] == 0).cpu().numpy()
            if (found := next((m for m in candidates if np.array_equal(seen, _matrix(span, m))), None)) is None:
                raise Unsupported("its text attends in both directions")
            calls.append(AttentionCall(found, keys.index(id(key))))
        return calls

    @property
    def states(self) -> int:
        """How many convolution and recurrent states it keeps for a sequence."""
        return len(list(state_places(self._cache)))

    @property
    def has_plain_scores(self) -> bool:
        """torch's own attention would leave out a soft cap."""
        return not getattr(self._model.config.get_text_config(), "attn_logit_softcapping", None)

    @property
    def caches_only_keys_and_values(self) -> bool:
        return type(self._cache) is DynamicCache and not self.states

    @exactly()
    def agrees_with(self, engine: Engine, pictures: bool = True) -> bool:
        """Whether the two prompts give the same logits side by side and in chunks."""
        chosen = [0, 1 if pictures else 0]
        (first, second), expected = (self.prompts[n] for n in chosen), self._expected[chosen]
        engine.feed([Feed(0, 0, first[:-1], 1), Feed(1, 0, second[:5], 1)])
        actual = engine.feed([Feed(0, len(first) - 1, first[-1:], 1), Feed(1, 5, second[5:], 1, self._tiles)])
        errors = (torch.from_numpy(actual) - expected).norm(dim=1) / expected.norm(dim=1)
        for slot in (0, 1):
            engine.free(slot)
        return bool(errors.max() < tolerance(self._model))


def set_text_attention(model: Any, implementation: str) -> None:
    has_parts = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": implementation} if has_parts else implementation)


def last_logits(model: Any, kept: int | Tensor) -> dict[str, Any]:
    """The option that spares the output head the other rows, if the model takes it."""
    return {"logits_to_keep": kept} if model._supports_logits_to_keep() else {}


def state_places(cache: Any) -> Iterator[tuple[dict[int, Tensor], int]]:
    """Where one of transformers' caches holds convolution and recurrent states."""
    for layer in getattr(cache, "layers", ()):
        for states in (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states")):
            yield from ((states, index) for index, state in states.items() if state is not None)


def _window(mask: Any, context_tokens: int) -> int | None:
    """A window may be longer than any prompt that is quick to run, so the mask's rule is asked about far positions."""
    keys, zero = torch.arange(context_tokens, device=mask.device), torch.zeros((), dtype=torch.long, device=mask.device)
    queries = keys[[-1, -2, context_tokens // 2, 1], None]
    seen = mask.rule(zero, zero, queries, keys)
    window = int(seen[0].sum())
    if not seen.equal((keys <= queries) & (keys > queries - window)):
        raise Unsupported("its attention is neither causal nor a sliding window")
    return window if window < context_tokens else None


def _matrix(span: Span, mask: Mask) -> Any:
    starts, ends = visible(span, mask)
    return (starts[:, None] <= span.cells) & (span.cells < ends[:, None])


def _recording_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
    _recorded.get().append((key, more[0] if more else options["attention_mask"]))
    stock = getattr(sys.modules[type(module).__module__], "eager_attention_forward", sdpa_attention_forward)
    return stock(module, query, key, value, *more, **options)


def _mask_with_rule(**options: Any) -> Any:
    if (mask := eager_mask(**options)) is not None:
        mask.rule = options["mask_function"]  # type: ignore[attr-defined]
    return mask


AttentionInterface.register(_IMPLEMENTATION, _recording_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask_with_rule)
