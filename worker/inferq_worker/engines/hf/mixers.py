"""Layers that carry a state, in a packed batch, by the model's own code on any device.

Such a layer runs once for each length of feed: on those feeds as an ordinary batch, with their states in a cache.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from inferq_worker.engines.hf.step import Unsupported, running
from inferq_worker.engines.hf.survey import CACHE_NAMES, state_places


def find_mixers(model: Any) -> list[nn.Module]:
    def carries_state(module: nn.Module) -> bool:
        names = getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())
        convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
        return (convolves or "update_recurrent_state" in names) and bool(_cache_name(module))

    return list(filter(carries_state, model.modules()))


def run_in_groups(model: Any, mixers: list[nn.Module]) -> None:
    for mixer in mixers:
        mixer.forward = _Grouped(mixer, model.config)
        replace_in_steps(mixer, "mamba_scan_forward", _scan_token_by_token)


def replace_in_steps(mixer: nn.Module, name: str, replacement: Callable[..., Any]) -> None:
    """While a step runs, a function of the mixer's source file is replaced. The replacement is given it first."""
    source = sys.modules[type(mixer).__module__]
    if (function := getattr(source, name, None)) is None or hasattr(function, "replacement"):
        return

    @wraps(function)
    def choose(*arguments: Any, **options: Any) -> Any:
        if running.get(None) is None:
            return function(*arguments, **options)
        return replacement(function, *arguments, **options)

    choose.replacement = replacement  # type: ignore[attr-defined]
    setattr(source, name, choose)


class _Grouped:
    def __init__(self, mixer: nn.Module, config: Any) -> None:
        self._stock, self._cache_name = mixer.forward, _cache_name(mixer)
        self._signature = inspect.signature(mixer.forward)
        self._cache = DynamicCache(config=config)
        self._places: list[tuple[dict[int, Tensor], int]] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        step, bound = running.get(), self._signature.bind(*arguments, **options)
        bound.arguments[self._cache_name], step.in_groups = self._cache, True
        count, device = len(step.new_cells), step.new_cells.device

        def run(rows: Tensor) -> Any:
            """Takes [feeds, tokens]."""

            def select(value: Any) -> Any:
                return value[0][rows] if isinstance(value, Tensor) and value.shape[:2] == (1, count) else value

            return self._stock(*map(select, bound.args), **{name: select(v) for name, v in bound.kwargs.items()})

        if not self._places:
            self._find_states(partial(run, torch.zeros(1, 2, dtype=torch.long, device=device)))
        pools = [step.next_state(states[index].shape[1:], states[index]) for states, index in self._places]
        by_length = defaultdict(list)
        for span, slot in zip(step.spans, step.slots.tolist(), strict=True):
            by_length[span.length].append((span.row, slot))
        output = None
        for length, feeds in by_length.items():
            firsts, slots = torch.tensor(feeds, device=device).T
            for (states, index), pool in zip(self._places, pools, strict=True):
                states[index] = pool[slots]
            result = run(rows := firsts[:, None] + torch.arange(length, device=device))
            for (states, index), pool in zip(self._places, pools, strict=True):
                pool[slots], states[index] = states[index], states[index].new_empty(0, *pool.shape[1:])
            hidden = _first(result)
            output = hidden.new_empty(1, count, *hidden.shape[2:]) if output is None else output
            output[0, rows] = hidden
        return (output, *result[1:]) if isinstance(result, tuple) else output

    def _find_states(self, run_two_tokens: Callable[[], Any]) -> None:
        """A first call makes the cache's states, and marks them as holding a past. Zeros stand for no past."""
        run_two_tokens()
        self._places = list(state_places(self._cache))
        for poisoned in self._places:
            for place in self._places:
                place[0][place[1]].fill_(torch.nan if place is poisoned else 0)
            if not _first(run_two_tokens()).isnan().any():
                raise Unsupported("its recurrent layers forget their state when given several tokens")


def _first(result: Any) -> Tensor:
    hidden: Tensor = result[0] if isinstance(result, tuple) else result
    return hidden


def _cache_name(module: nn.Module) -> str:
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), "")


def _scan_token_by_token(
    stock: Any, mixer: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor, cache: Any, **options: Any
) -> Tensor:
    """Mamba's scan starts from its state only when it is given one token."""
    tokens = zip(x.split(1, 2), dt.split(1, 2), b.split(1, 1), c.split(1, 1), gate.split(1, 2), strict=True)
    return torch.cat([stock(mixer, *token, cache, **options) for token in tokens], dim=2)
