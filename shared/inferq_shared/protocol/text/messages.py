"""The parts of a chat request: messages, images and tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from inferq_shared.limits import MAX_PARTS
from inferq_shared.protocol.body import Body


class TextPart(Body):
    ignored = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str
    truncate: bool = Field(False, description="Its end may be cut off, if the prompt would not fit otherwise.")


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @field_validator("url")
    @classmethod
    def _not_a_path(cls, url: str) -> str:
        if not url[:8].lower().startswith(("data:", "http://", "https://")):
            raise ValueError("expected a data URL or an http(s) URL; files on the server are never read")
        return url


class ImagePart(Body):
    ignored = TextPart.ignored

    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before", json_schema_input_type=str | ImageUrl)
    @classmethod
    def _from_string(cls, image_url: Any) -> Any:
        return {"url": image_url} if isinstance(image_url, str) else image_url


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class FunctionCall(Body):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    ignored = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    ignored = frozenset({"annotations", "parsed", "refusal"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = Field([], max_length=MAX_PARTS, fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field([], max_length=MAX_PARTS, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part])
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("expected a string or a list of content parts")
        return content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: str


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionName
