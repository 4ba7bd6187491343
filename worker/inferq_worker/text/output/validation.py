"""Checks finished answers against the whole of their schemas, of which a grammar may have enforced only a part."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_CHECK_S
from inferq_shared.protocol.text.constraints import content_schema, promised_arguments
from inferq_shared.protocol.text.requests import Schema, TextRequest
from inferq_shared.protocol.text.results import Choice
from inferq_worker.text.output.json_schema import first_problem

R = TypeVar("R", bound=TextRequest)
# A greedy answer would only come again.
_RESAMPLING_TEMPERATURE = 0.7
# Far from the neighbouring seeds, which a job's other answers may have.
_SEED_STRIDE = 1_000_003


@lru_cache(256)
def checker_for(owner: str) -> ThreadPoolExecutor:
    """Each key's checks have threads of their own, so that slow ones hold up nobody else's."""
    return ThreadPoolExecutor(2, "checking")


@dataclass(frozen=True)
class Promises:
    content: Schema | None
    # By function.
    arguments: Mapping[str, Schema]
    # A stop string or token may end the answer in the middle of its JSON.
    may_be_cut: bool

    def misfits(self, choices: Sequence[Choice]) -> dict[int, str]:
        """By index, why each answer that does not fit does not. Raises InferqError if that cannot be told."""
        deadline = time.thread_time() + MAX_CHECK_S
        found = {index: next(self._problems(choice, deadline), None) for index, choice in enumerate(choices)}
        return {index: problem for index, problem in found.items() if problem}

    def _problems(self, choice: Choice, deadline: float) -> Iterator[str]:
        if choice.finish_reason not in ("stop", "tool_calls"):
            return
        functions = [call["function"] for call in choice.tool_calls]
        parts = [(f"the call to {f['name']}", f["arguments"], self.arguments.get(f["name"])) for f in functions]
        for what, text, schema in parts or [("the content", choice.content, self.content)]:
            if schema is None:
                continue
            try:
                value = jsontext.parse(text.encode(errors="replace"))
            except InferqError:
                if not self.may_be_cut:
                    yield f"{what} is not JSON"
            else:
                if problem := first_problem(value, schema, deadline):
                    yield f"in {what}, {problem}"


def promises_of(request: TextRequest) -> Promises | None:
    content, arguments = content_schema(request), promised_arguments(request)
    if content is None and not arguments:
        return None
    return Promises(content, arguments, may_be_cut=bool(request.stop or request.stop_token_ids))


def for_resampling(request: R, samplings: int) -> R:
    """The request with which an answer is sampled after so many misfits. A reproducible one stays so."""
    seed = request.seed if request.seed is not None or request.temperature else 0
    changes = {
        "temperature": max(request.temperature, _RESAMPLING_TEMPERATURE),
        "seed": None if seed is None else seed + samplings * _SEED_STRIDE,
    }
    return request.model_copy(update=changes | ({"top_k": 0} if request.top_k == 1 else {}))


def misfit_error(problem: str, samplings: int) -> InferqError:
    tried = (
        f"It was sampled {samplings} times." if samplings > 1 else "It had been streamed, so it was not sampled again."
    )
    return InferqError(f"The answer does not fit the schema: {problem}. {tried}", "invalid_answer")
