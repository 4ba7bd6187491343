"""Turns a request into the model's inputs: prompted, tokenised, and truncated or refused if they are too long."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.requests import EmbeddingRequest, RerankRequest
from inferq_shared.protocol.jobs import Json
from inferq_worker.embedding.answers import Answers, require_dimensions
from inferq_worker.embedding.defaults import Defaults, Request
from inferq_worker.embedding.model import EmbeddingModel, Encoded
from inferq_worker.embedding.token_ids import resolve_inputs

# A tokenizer takes about a hundred bytes a character, so a text is read only this far for each token of the context.
_CHARS_A_TOKEN = 64
_TEXTS_A_CALL = 64


class Plan(NamedTuple):
    answers: Answers
    # By their places in the request. Those that were refused are missing.
    inputs: dict[int, Encoded]
    # Looking a vector up would cost about as much as computing it.
    answer_key: None = None


class Tokenized(NamedTuple):
    tokens: list[int]
    # False if the text was too long to be read to its end.
    whole: bool


class Planner:
    def __init__(self, model: EmbeddingModel, defaults: Json) -> None:
        self._model = model
        self._most_chars = _CHARS_A_TOKEN * model.context_tokens
        self._defaults = Defaults(model.kind, defaults)
        try:
            self._check(self._defaults.example)
        except InferqError as error:
            raise InferqError(f"Bad setting defaults.{error}") from None

    def plan(self, body: Json) -> Plan:
        self._check(request := self._defaults.apply(body))
        plan = Plan(Answers(request, self._model.normalizes), {})
        inputs = self._inputs(request) if isinstance(request, EmbeddingRequest) else self._pairs(request)
        for index, (encoded, length, shortened) in enumerate(inputs):
            if (length is None or length > self._limit(request)) and not request.truncates:
                found = f"{length:,} tokens" if length else f"over {self._most_chars:,} characters"
                plan.answers.refuse_as_too_long(index, f"It has {found}, and {self._limit(request):,} tokens fit.")
                continue
            if not len(encoded.tokens):
                raise InferqError(f"Input {index} has no tokens.", param="input")
            if shortened or length != len(encoded.tokens):
                plan.answers.mark_truncated(index)
            plan.inputs[index] = encoded
            plan.answers.tokens += len(encoded.tokens)
        return plan

    def _check(self, request: Request) -> None:
        model = self._model
        if request.prompt_name is not None and request.prompt_name not in model.prompts:
            known = f"expected one of {', '.join(model.prompts)}" if model.prompts else "this model has no prompts"
            raise InferqError(f"prompt_name: {known}", param="prompt_name")
        if not model.frame.size < self._limit(request) <= model.context_tokens:
            message = f"truncate_prompt_tokens: expected -1, or {model.frame.size + 1} to {model.context_tokens:,}"
            raise InferqError(message, param="truncate_prompt_tokens")
        if isinstance(request, EmbeddingRequest):
            require_dimensions(request, model.dimensions)

    def _limit(self, request: Request) -> int:
        wanted = request.truncate_prompt_tokens
        return wanted if wanted and wanted > 0 else self._model.context_tokens

    def _prompt(self, request: Request) -> str:
        name = self._model.default_prompt_name if request.prompt_name is None else request.prompt_name
        return "" if name is None else self._model.prompts[name]

    def _inputs(self, request: EmbeddingRequest) -> Iterator[tuple[Encoded, int | None, bool]]:
        """Each is cut to fit. With it come its whole length, if that is known, and whether it was shortened besides."""
        frame, prompt = self._model.frame, self._prompt(request)
        inputs: list[Any] = resolve_inputs(request, frame)
        if not isinstance(inputs[0], str):
            yield from ((self._own_ids(request, tokens), len(tokens), False) for tokens in inputs)
            return
        prompt_tokens = len(self._model.tokenize([prompt])[0]) if prompt else 0
        for tokens, whole in self._tokenized(inputs, prompt):
            encoded = frame.around(self._cut(tokens, self._limit(request) - frame.size), (), prompt_tokens)
            yield encoded, len(tokens) + frame.size if whole else None, False

    def _own_ids(self, request: EmbeddingRequest, tokens: list[int]) -> Encoded:
        """They are read as they are, so nothing is added to them."""
        if request.prompt_name is not None and self._prompt(request):
            raise InferqError("prompt_name: a prompt cannot be added to token ids", param="prompt_name")
        if max(tokens) >= self._model.vocabulary_size:
            raise InferqError(f"input: this model has no token {max(tokens)}", param="input")
        if len(tokens) > (limit := self._limit(request)):
            # A model may be pooled at the special token that ends its input.
            after = list(self._model.frame.after)
            ending = after if tokens[-len(after) :] == after else []
            tokens = tokens[: limit - len(ending)] + ending
        return Encoded(np.array(tokens, np.int32))

    def _pairs(self, request: RerankRequest) -> Iterator[tuple[Encoded, int | None, bool]]:
        frame, most = self._model.frame, request.max_tokens_per_doc
        (query,) = self._tokenized([request.query], self._prompt(request))
        for tokens, whole in self._tokenized(request.documents, ""):
            shortened = most is not None and len(tokens) > most
            document = tokens[:most]
            first, second = _longest_first(len(query.tokens), len(document), self._limit(request) - frame.size)
            encoded = frame.around(self._cut(query.tokens, first), self._cut(document, second))
            known = query.whole and (whole or shortened)
            yield encoded, len(query.tokens) + len(document) + frame.size if known else None, shortened

    def _tokenized(self, texts: list[str], prompt: str) -> Iterator[Tokenized]:
        most, left = self._most_chars, self._model.truncates_left
        for start in range(0, len(texts), _TEXTS_A_CALL):
            group = texts[start : start + _TEXTS_A_CALL]
            read = self._model.tokenize([prompt + (text[-most:] if left else text[:most]) for text in group])
            yield from (Tokenized(tokens, len(text) <= most) for tokens, text in zip(read, group, strict=True))

    def _cut(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(0, len(tokens) - count) :] if self._model.truncates_left else tokens[:count]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that a pair keeps. The longer part loses tokens until both are level, and then both do."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
