"""Chooses among whole answers by their probability, which choosing a token at a time does not.

The choices' tokens form a trie. Each node costs one more token on the shared prompt, and a choice's probability is that
of its path as far as the token at which it parts from all the others.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from inferq_shared.errors import InferqError
from inferq_worker.text.decoding.sampler import likeliest
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.formats.answer import AnswerFormat, Section, Start
from inferq_worker.text.formats.notation import shared_start
from inferq_worker.text.markers import Markers
from inferq_worker.text.model import Logits
from inferq_worker.text.shortlist import Shortlist

# A node this much less likely than the best choice found is not computed. Its choices share its probability evenly.
_NEGLIGIBLE = math.log(1e-3)

# Rounds of sequences to run. Each round is asked for once the one before has stopped.
Rounds = Iterator[list[Scheduled]]


class Probe(Scheduled):
    """Reads the distribution of the token that would follow an answer so far and some more tokens."""

    def __init__(self, answer: Sequence, more: list[int], wanted: list[int]) -> None:
        tokens = answer.tokens + more
        super().__init__(tokens, answer.tiles, answer.flow, len(tokens) + 1, greedy=True)
        # It keeps its job's place in the queue.
        self.arrival = answer.arrival
        self.likeliest: int | None = None
        self.log_probabilities: dict[int, float] = {}
        self._wanted = wanted

    @property
    def stopped(self) -> bool:
        return self.likeliest is not None or self.error is not None

    @property
    def temperature(self) -> float:
        return 1

    def advance(self, logits: Logits | Shortlist) -> None:
        if isinstance(logits, Shortlist):
            assert logits.block_weights is not None
            top, weight = logits.logits[best := likeliest(logits.logits)], logits.block_weights.sum()
            self.likeliest, size, fetch = int(logits.tokens[best]), logits.size, logits.fetch
        else:
            top = logits[best := likeliest(logits)]
            self.likeliest, size, fetch, weight = best, len(logits), logits.__getitem__, np.exp(logits - top).sum()
        known, total = [token for token in self._wanted if token < size], float(top) + math.log(weight)
        self.log_probabilities = dict.fromkeys(self._wanted, -math.inf)
        self.log_probabilities |= {
            token: float(logit) - total for token, logit in zip(known, fetch(known), strict=True)
        }


class Chooser:
    def __init__(self, markers: Markers, form: AnswerFormat, context_tokens: int) -> None:
        self._markers = markers
        self._format = form
        self._encode = lru_cache(8192)(markers.encode_text)
        self._context_tokens = context_tokens

    def longest(self, choices: list[str]) -> int:
        """The tokens that the longest choice takes, with the white space and markers before it."""
        return 2 + len(self._lead(Start())) + max(len(self._encode(choice)) for choice in choices)

    def rounds(self, answer: Sequence, choices: list[str], start: Start | None) -> Rounds:
        """`start`: None for a raw prompt."""
        section = start.reasoning if start and start.may_reason else None
        if start and section and start.place == "before" and not (yield from self._opens(answer, section, start)):
            section = None
        if section and not answer.ended:
            yield [answer]
        if len(answer.tokens) + self.longest(choices) > self._context_tokens:
            answer.finish_reason = "length"
        if answer.ended:
            return
        lead = self._lead(start, section) if start else []
        spaced = answer.padded and not section and not lead
        paths = [lead + self._encode(f" {choice}" if spaced else choice) for choice in choices]
        scores = yield from _search(answer, paths)
        if not np.isfinite(scores.max()):
            raise InferqError("The model gives none of the choices any probability.", "engine_error")
        answer.conclude(paths, scores.astype(np.float32))
        weights = np.exp(scores - scores.max())
        answer.deltas.append(
            {"choice_probabilities": dict(zip(choices, (weights / weights.sum()).tolist(), strict=True))}
        )

    def _lead(self, start: Start, reasoned: Section | None = None) -> list[int]:
        """What the model's format has before the content."""
        content = self._format.content
        text = reasoned.closer.removeprefix(reasoned.closer.rstrip()) if reasoned else ""
        if start.place != "content" and (content.marked or not reasoned):
            text += content.opener
        return self._markers.encode(text, continues=True)

    def _opens(self, answer: Sequence, reasoning: Section, start: Start) -> Generator[list[Scheduled], None, bool]:
        """Open the reasoning if that is likeliest where its opener parts from the content's."""
        pieces, opener = self._markers.vocabulary.pieces, self._markers.encode(reasoning.opener, continues=True)
        shared = shared_start(opener, self._lead(start))
        yield from _run(answer, probe := Probe(answer, shared, []))
        rest = b"".join(pieces[token] for token in opener[len(shared) :]).strip()
        first = b"".join(pieces[(token := probe.likeliest or 0) : token + 1]).strip()
        if opens := bool(first) and (rest.startswith(first) or first.startswith(rest)):
            answer.force(opener)
        return opens


def _search(answer: Sequence, paths: list[list[int]]) -> Generator[list[Scheduled], None, NDArray[np.float64]]:
    """Each path's log probability, less that of the tokens that all of them begin with."""
    scores, best = np.zeros(len(paths)), -math.inf
    common = len(shared_start(*paths))
    # Each node: its depth, and the paths through it, which all have its score so far.
    frontier = [(common, list(range(len(paths))))]
    while frontier:
        floor = _NEGLIGIBLE + max(best, *(scores[members[0]] for _, members in frontier))
        if not (nodes := [node for node in frontier if scores[node[1][0]] >= floor]):
            break
        frontier = [node for node in frontier if scores[node[1][0]] < floor]
        children = [_children(paths, depth, members) for depth, members in nodes]
        probes = [
            Probe(answer, paths[members[0]][:depth], [token for token in branches if token is not None])
            for (depth, members), branches in zip(nodes, children, strict=True)
        ]
        yield from _run(answer, *probes)
        for (depth, _), branches, probe in zip(nodes, children, probes, strict=True):
            # A choice that another continues is taken wherever the model does not continue it.
            rest = math.log(max(1e-30, 1 - sum(map(math.exp, probe.log_probabilities.values()))))
            for token, members in branches.items():
                scores[members] += rest - math.log(len(members)) if token is None else probe.log_probabilities[token]
                if token is None or len(members) == 1:
                    best = max(best, scores[members[0]])
                else:
                    frontier.append((depth + 1, members))
    for _, members in frontier:
        scores[members] -= math.log(len(members))
    return scores


def _children(paths: list[list[int]], depth: int, members: list[int]) -> dict[int | None, list[int]]:
    """The paths by their next token, or by None if they end here."""
    branches: defaultdict[int | None, list[int]] = defaultdict(list)
    for member in members:
        branches[paths[member][depth] if depth < len(paths[member]) else None].append(member)
    return branches


def _run(answer: Sequence, *probes: Probe) -> Rounds:
    yield list(probes)
    answer.follow(probes[0])
