"""The OpenAI request bodies."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from inferq_shared.body import Body
from inferq_shared.errors import InferqError
from inferq_shared.image_request import ImageRequest

Kind = Literal["chat", "vision", "completion", "image"]
ENDPOINT_KINDS: dict[str, Kind] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
    "/v1/images/generations": "image",
}


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    ignored = frozenset({"annotations", "parsed", "refusal"})
    neutral: ClassVar = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]
    name: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("expected a string or a list of content parts")
        return content


class StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


class TextRequest(Body):
    ignored = frozenset(
        {
            "cache_prompt",
            "metadata",
            "parallel_tool_calls",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )
    neutral: ClassVar = {
        "best_of": [1],
        "echo": [False],
        "frequency_penalty": [0],
        "logit_bias": [{}],
        "modalities": [["text"]],
        "n": [1],
        "presence_penalty": [0],
        "response_format": [{"type": "text"}],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 and -1 turn it off.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens


class ChatRequest(TextRequest):
    neutral: ClassVar = {**TextRequest.neutral, "logprobs": [False], "top_logprobs": [0]}

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionRequest(TextRequest):
    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))):
            raise ValueError("expected one string or one list of token ids; send several prompts as a batch")
        return prompt


Request = ChatRequest | CompletionRequest | ImageRequest
_REQUEST_TYPES: dict[Kind, type[Request]] = {
    "chat": ChatRequest,
    "vision": ChatRequest,
    "completion": CompletionRequest,
    "image": ImageRequest,
}


def parse_request(kind: Kind, body: Any) -> Request:
    try:
        return _REQUEST_TYPES[kind].model_validate(body)
    except ValidationError as error:
        raise InferqError.from_validation(error.errors()) from None
