"""A choice constraint on a server, and the choices' probabilities from the alternatives to each token that it wrote.

A branch that the server did not take is asked for on its own if it could hold the likeliest choice.
"""

import json
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.lark import literal
from inferq_shared.protocol.text.requests import ChatRequest, TextRequest
from inferq_worker.engines.server.bodies import Bodies, logprobs_fields
from inferq_worker.engines.server.reply import Reply, spelling
from inferq_worker.text.decoding.sampler import Sampler

# OpenAI's limit, and vLLM's by default.
_ALTERNATIVES = 20
# A choice that is not among the alternatives gets this much of the least of them.
_UNLISTED_SHARE = 0.1
# Room for the white space that a server's JSON grammar allows.
_SPARE_TOKENS = 32

Ask = Callable[[Json], Awaitable[Reply]]
Branch = dict[str, float]


class Constraint:
    """The fields that hold an answer to these choices, and how the server then spells each."""

    def __init__(self, bodies: Bodies, request: TextRequest, choices: list[str]) -> None:
        grammars, schema = bodies.dialect.grammars, _object_schema(choices)
        self.spellings = {choice: choice for choice in choices}
        self.fields: Json
        if grammars == "structured_outputs":
            self.fields, self._as_json = {grammars: {"choice": choices}}, False
        elif grammars == "grammar" and not (schema and isinstance(request, ChatRequest)):
            self.fields, self._as_json = {grammars: f"root ::= {' | '.join(map(literal, choices))}"}, False
        else:
            # Unlike llama.cpp's raw grammar, a schema leaves a model free to reason first.
            self.fields, self._as_json = bodies.schema_fields(request, schema or {"enum": choices}), True
            if not schema:
                self.spellings = {choice: json.dumps(choice, ensure_ascii=False) for choice in choices}

    def choice_in(self, text: str) -> str:
        for form in (str, str.strip, _parsed) if self._as_json else (str, str.strip):
            written = form(text)
            for choice, spelled in self.spellings.items():
                if form(spelled) == written:
                    return choice
        raise InferqError("The server did not hold the answer to the choices.", "engine_error")

    def comparable(self, text: bytes) -> bytes:
        """In JSON, the model picks the white space."""
        return b"".join(text.split()) if self._as_json else text


async def choose(bodies: Bodies, request: TextRequest, body: Json, ask: Ask) -> Reply:
    if not request.choice_probabilities:
        constraint = Constraint(bodies, request, request.choices)
        reply = await ask(body | constraint.fields)
        if reply.choice.finish_reason == "stop":
            reply.choice.content = constraint.choice_in(reply.choice.content)
        return reply
    # As on the other engines, max_tokens limits only the reasoning, and the sampling settings pick among whole choices.
    room = request.max_tokens and request.max_tokens + max(len(c.encode()) for c in request.choices) + _SPARE_TOKENS
    greedy: Json = (
        body
        | {"temperature": 0, "max_tokens": bodies.limit(request, room), "stop": []}
        | logprobs_fields(request, _ALTERNATIVES)
    )
    first, branches = await _explore(bodies, request, greedy, ask, request.choices)
    while undecided := [b for b in branches if len(b) > 1 and sum(b.values()) > _best_single(branches)]:
        branches.remove(branch := max(undecided, key=lambda branch: sum(branch.values())))
        _, inner = await _explore(bodies, request, greedy, ask, list(branch))
        inner = inner or [{choice: 1 / len(branch)} for choice in branch]
        branches += [{choice: weight * sum(branch.values()) for choice, weight in part.items()} for part in inner]
    if branches:
        weights = {choice: weight for branch in branches for choice, weight in branch.items()}
        first.choice.probabilities = {choice: weights[choice] for choice in request.choices}
        scores = np.log(np.maximum(list(first.choice.probabilities.values()), 1e-30)).astype(np.float32)
        first.choice.content = request.choices[Sampler(request).pick(scores)]
    return first


async def _explore(
    bodies: Bodies, request: TextRequest, body: Json, ask: Ask, choices: list[str]
) -> tuple[Reply, list[Branch]]:
    """Gives no branches if the answer was cut off, or the server gave no log probabilities."""
    constraint = Constraint(bodies, request, choices)
    reply = await ask(body | constraint.fields)
    if reply.choice.finish_reason != "stop":
        return reply, []
    reply.choice.content = constraint.choice_in(reply.choice.content)
    return reply, branches_along(constraint, reply.choice.content, reply.tokens)


def branches_along(constraint: Constraint, written: str, tokens: list[Json]) -> list[Branch]:
    """The choices with their probabilities, grouped by the token at which they left the written one's path."""
    pieces = [constraint.comparable(spelling(token)) for token in tokens]
    # What is left of each choice that is still on the path.
    rests = {choice: constraint.comparable(text.encode()) for choice, text in constraint.spellings.items()}
    # Reasoning comes first, and its last token may begin the answer.
    if (start := b"".join(pieces).rfind(rests[written])) < 0:
        return []
    branches: list[Branch] = []
    weight = 1.0
    for token, piece in zip(tokens, pieces, strict=True):
        if start >= len(piece):
            start -= len(piece)
            continue
        rests, start = {choice: piece[:start] + rest for choice, rest in rests.items()}, 0
        ended = not rests[written]
        staying = {
            c: rest[len(piece) :] for c, rest in rests.items() if (not rest if ended else rest.startswith(piece))
        }
        if written not in staying:
            break
        if len(staying) < len(rests):
            shares, openings = _shares(constraint, token, rests)
            leaving: defaultdict[Any, Branch] = defaultdict(dict)
            for choice in rests.keys() - staying.keys():
                leaving[openings.get(choice, choice)][choice] = weight * shares[choice]
            branches += leaving.values()
            weight *= sum(shares[choice] for choice in staying)
        rests = staying
        if ended:
            break
    return [*branches, *({choice: weight * (choice == written)} for choice in rests)]


def _shares(constraint: Constraint, token: Json, rests: dict[str, bytes]) -> tuple[Branch, dict[str, bytes]]:
    """Each choice's share of the probability at this token, and its likeliest next token."""
    listed = {spelling(other): other["logprob"] for other in [*token["top_logprobs"], token]}
    masses: Branch = defaultdict(float)
    openings: dict[str, bytes] = {}
    for text, logprob in sorted(listed.items(), key=lambda item: -item[1]):
        piece = constraint.comparable(text)
        fitting = [choice for choice, rest in rests.items() if piece and rest.startswith(piece)]
        for choice in fitting:
            masses[choice] += math.exp(logprob) / len(fitting)
            openings.setdefault(choice, text)
    # A choice that another continues is taken wherever the model does not continue it.
    rest_of_mass, floor = 1 - sum(masses.values()), max(1e-30, math.exp(min(listed.values())) * _UNLISTED_SHARE)
    weights = {choice: max(floor, masses[choice] if rest else rest_of_mass) for choice, rest in rests.items()}
    total = sum(weights.values())
    return {choice: weight / total for choice, weight in weights.items()}, openings


def _best_single(branches: list[Branch]) -> float:
    return max(weight for branch in branches if len(branch) == 1 for weight in branch.values())


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return None


def _object_schema(choices: list[str]) -> Json | None:
    """For choices such as {"answer": "yes"}, which tables use."""
    objects = [_parsed(choice) for choice in choices]
    if not all(isinstance(found, dict) and len(found) == 1 and found.keys() == objects[0].keys() for found in objects):
        return None
    (name,) = objects[0]
    properties = {name: {"enum": [found[name] for found in objects]}}
    return {"type": "object", "properties": properties, "required": [name], "additionalProperties": False}
