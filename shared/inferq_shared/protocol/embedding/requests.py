"""The bodies of /v1/embeddings and /v1/rerank. What they leave out comes from the model's defaults."""

from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from inferq_shared.protocol.body import RequestBody

# OpenAI's limit.
MAX_INPUTS = 2048

TokenIds = list[int]


class PoolingRequest(RequestBody):
    """What the two kinds share."""

    # One of the checkpoint's prompts, which goes before each input, or before the query.
    prompt_name: str | None = None
    truncate: bool = False
    # vLLM's way to ask for truncation: to this length, or with -1 to the model's.
    truncate_prompt_tokens: int | None = Field(None, ge=-1)

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _is_a_length(cls, value: int) -> int:
        if value == 0:
            raise ValueError("expected a number of tokens, or -1 for as many as the model takes")
        return value


class EmbeddingRequest(PoolingRequest):
    ignored = frozenset({"user"})
    neutral: ClassVar = {"add_special_tokens": [True], "stream": [False]}

    input: str | TokenIds | list[str] | list[TokenIds]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    # Whose vocabulary token ids are of.
    token_encoding: Literal["model", "cl100k_base"] | None = None
    # An input that is too long gets an error in place of its vector, and the others succeed.
    partial_results: bool = False

    @property
    def inputs(self) -> list[str] | list[list[int]]:
        return as_inputs(self.input)

    @field_validator("input", mode="before")
    @classmethod
    def _has_one_form(cls, value: Any) -> Any:
        """pydantic would complain of each form of the union in turn."""
        if not isinstance(value, str | list) or value == []:
            raise ValueError("expected a string, a list of token ids, or a list of either")
        if len(inputs := as_inputs(value)) > MAX_INPUTS:
            raise ValueError(f"a request takes at most {MAX_INPUTS:,} inputs")
        for index, item in enumerate(inputs):
            if not isinstance(item, str if isinstance(inputs[0], str) else list):
                raise ValueError("expected only strings, or only lists of token ids")
            if not item:
                raise ValueError(f"input {index} is empty")
            if isinstance(item, list) and not all(type(token) is int and 0 <= token < 2**31 for token in item):
                raise ValueError(f"input {index} holds something other than token ids")
        return value


class RerankRequest(PoolingRequest):
    ignored = frozenset({"user"})
    neutral: ClassVar = {"rank_fields": [["text"]], "max_chunks_per_doc": [1]}

    query: str = Field(min_length=1)
    documents: list[str] = Field(min_length=1, max_length=MAX_INPUTS)
    # vLLM's clients send 0 for all of them.
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        # Other keys are the caller's own notes, unless the model would be expected to look at them.
        if any(isinstance(item, dict) and ("text" not in item or "image" in item) for item in value):
            raise ValueError('a document is a string, or {"text": "…"}')
        return [item["text"] if isinstance(item, dict) else item for item in value]


def as_inputs(value: Any) -> list[Any]:
    """A string, or one list of token ids, is a list of one input."""
    return [value] if isinstance(value, str) or type(value[0]) is int else list(value)
