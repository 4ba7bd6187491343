"""The parts of a chat request: messages, images and tools."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AliasChoices, Discriminator, Field, Tag, field_validator, model_validator

from inferq_shared.limits import MAX_PARTS, MAX_TOOLS
from inferq_shared.protocol.body import OpenBody


class TextPart(OpenBody):
    type: Literal["text"]
    text: str
    truncate: bool = Field(False, description="Its end may be cut off, if the prompt would not fit otherwise.")


class ImageUrl(OpenBody):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @field_validator("url")
    @classmethod
    def _not_a_path(cls, url: str) -> str:
        if not url[:8].lower().startswith(("data:", "http://", "https://")):
            raise ValueError("expected a data URL or an http(s) URL; files on the server are never read")
        return url


class ImagePart(OpenBody):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before", json_schema_input_type=str | ImageUrl)
    @classmethod
    def _from_string(cls, image_url: Any) -> Any:
        return {"url": image_url} if isinstance(image_url, str) else image_url


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class FunctionCall(OpenBody):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(OpenBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(OpenBody):
    neutral: ClassVar = {"reasoning": [""], "reasoning_content": [""]}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[Part] = Field([], max_length=MAX_PARTS, fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field([], max_length=MAX_PARTS, fail_fast=True)
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None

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
        if self.role in ("system", "developer", "user") and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self


class Function(OpenBody):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(OpenBody):
    type: Literal["function"]
    function: Function


class FunctionName(OpenBody):
    name: str


class NamedToolChoice(OpenBody):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(OpenBody):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice] = Field(max_length=MAX_TOOLS)


class AllowedToolChoice(OpenBody):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Mode = Literal["auto", "none", "required"]


def _form_of(choice: Any) -> str:
    if choice in get_args(Mode):
        return "mode"
    return str(choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None))


ToolChoice = Annotated[
    Annotated[Mode, Tag("mode")]
    | Annotated[NamedToolChoice, Tag("function")]
    | Annotated[AllowedToolChoice, Tag("allowed_tools")],
    Discriminator(
        _form_of,
        custom_error_type="tool_choice",
        custom_error_message="expected auto, none, required, or an object whose type is function or allowed_tools",
    ),
]


def convert_function_calls(messages: list[Message]) -> None:
    """Turn the legacy `function_call` and the role `function` into a tool call and its result, in place."""
    call_id = ""
    for place, message in enumerate(messages):
        if message.function_call:
            # Some clients give a call in both spellings.
            message.tool_calls = message.tool_calls or [ToolCall(id=f"call_{place}", function=message.function_call)]
            call_id, message.function_call = message.tool_calls[0].id, None
        if message.role == "function":
            message.role, message.tool_call_id = "tool", message.tool_call_id or call_id
