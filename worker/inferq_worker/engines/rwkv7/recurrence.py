"""The only part of RWKV-7 in which tokens depend on earlier ones, for many sequences at once.

Each head has a state S of keys by values. A token, with its vectors r, w, k, v, a and b, does this:

    S = diag(exp(w)) S + b (a' S) + k v'
    output = r' S
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

# A chunk divides by its decay, which is at least exp(-0.61) a token. Past 140 tokens that would overflow float32.
_CHUNK_TOKENS = 32


class Batch:
    """Sequences whose tokens lie end to end, one a row: those of one token first, then the others, longest first."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        bounds = torch.tensor([0, *accumulate(lengths)])
        self._firsts, self._lasts = bounds[:-1].to(device), (bounds[1:] - 1).to(device)
        self._singles = lengths.count(1)
        longer = lengths[self._singles :]
        # For each round, the rows of the next chunk of every sequence that has one. Short chunks are padded with a
        # row past the end.
        self._chunks = []
        for start in range(0, max(longer, default=0), _CHUNK_TOKENS):
            end = self._singles + sum(length > start for length in longer)
            rows = bounds[self._singles : end, None] + torch.arange(start, min(start + _CHUNK_TOKENS, longer[0]))
            inside = rows < bounds[self._singles + 1 : end + 1, None]
            self._chunks.append(rows.where(inside, bounds[-1]).to(device))

    def shift(self, rows: Tensor, carried: Tensor) -> Tensor:
        """The row before each row. `carried` holds each sequence's last row from one step to the next."""
        previous = rows.roll(1, 0)
        previous[self._firsts] = carried
        carried.copy_(rows[self._lasts])
        return previous

    def recur(self, state: Tensor, vectors: Sequence[Tensor]) -> Tensor:
        """Advance each sequence's state in place. `vectors` are r, w, k, v, a and b, each of rows by channels."""
        singles, (_, heads, size, _) = self._singles, state.shape
        count = len(vectors[0])
        outputs = state.new_empty(count + 1, heads, size)
        if singles:
            parts = [vector[:singles].float().view(-1, 1, size) for vector in vectors]
            outputs[:singles] = _advance_token(state[:singles].view(-1, size, size), *parts).view(-1, heads, size)
        if self._chunks:
            # A token of zeros leaves the state as it is.
            padded = [torch.cat([vector, state.new_zeros(1, heads * size)]) for vector in vectors]
            for rows in self._chunks:
                sequences, length = rows.shape
                parts = [_by_head(vector.index_select(0, rows.flatten()), length, heads, size) for vector in padded]
                output = _advance_chunk(state[singles : singles + sequences].view(-1, size, size), *parts)
                outputs[rows] = output.view(sequences, heads, length, size).transpose(1, 2)
        return outputs[:count].flatten(1)


def _by_head(rows: Tensor, length: int, heads: int, size: int) -> Tensor:
    return rows.view(-1, length, heads, size).transpose(1, 2).reshape(-1, length, size)


def _advance_token(state: Tensor, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    recalled = a @ state
    state.mul_(w.exp().mT).baddbmm_(torch.cat([b, k], 1).mT, torch.cat([recalled, v], 1))
    return r @ state


def _advance_chunk(state: Tensor, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The same as a token at a time, in matrix products.

    With the decay so far divided out, S is its first value plus a sum of outer products. Each token's `a' S` is then
    linear in those of the tokens before it, so one triangular system gives them all.
    """
    length = r.shape[1]
    total = w.cumsum(1)
    decay = total.exp()
    readers = torch.cat([a * (total - w).exp(), r * decay], 1)
    writers = torch.cat([b / decay, k / decay], 1)
    a_state, r_state = (readers @ state).split(length, 1)
    (a_b, a_k), (r_b, r_k) = (half.split(length, 2) for half in (readers @ writers.mT).split(length, 1))
    known = a_state.baddbmm(a_k.tril(-1), v)
    recalled: Tensor = torch.linalg.solve_triangular(-a_b, known, upper=False, unitriangular=True)
    state.baddbmm_(writers.mT, torch.cat([recalled, v], 1)).mul_(decay[:, -1:].mT)
    output: Tensor = r_state.baddbmm(r_b.tril(), recalled).baddbmm_(r_k.tril(), v)
    return output
