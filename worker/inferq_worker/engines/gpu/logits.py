"""A step's logits, reduced on the device to what sampling needs of them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.engines.base import Logits
from inferq_worker.text.shortlist import BLOCK_TOKENS, Shortlist

# A longer list saves more rows from being fetched whole.
_GREEDY_TOKENS, _SAMPLED_TOKENS = 128, 1024


def shortlists(logits: Tensor, temperatures: Sequence[float]) -> list[Shortlist]:
    """They can read `logits` until the next step overwrites it."""
    rows, size = logits.shape
    sampled = any(temperatures)
    scores = logits.float()
    likeliest, tokens = scores.topk(min(size, _SAMPLED_TOKENS if sampled else _GREEDY_TOKENS), sorted=False)
    tokens, order = tokens.int().sort()
    found = [tokens, likeliest.gather(1, order)]
    if sampled:
        divisors = torch.tensor([temperature or 1 for temperature in temperatures], device=logits.device)[:, None]
        weights = ((scores - likeliest.amax(1, keepdim=True)) / divisors).exp_()
        found.append(functional.pad(weights, (0, -size % BLOCK_TOKENS)).unflatten(1, (-1, BLOCK_TOKENS)).sum(2))
    ids, values, *blocks = (tensor.cpu().numpy() for tensor in found)
    return [
        Shortlist(ids[row], values[row], size, blocks[0][row] if blocks else None, partial(_fetch, logits, row))
        for row in range(rows)
    ]


def _fetch(logits: Tensor, row: int, tokens: slice | list[int]) -> Logits:
    fetched: Logits = logits[row, tokens].float().cpu().numpy()
    return fetched
