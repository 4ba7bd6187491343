"""The body of POST /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from inferq_shared.limits import MAX_MESSAGES, MAX_TOOLS
from inferq_shared.protocol.body import Body, OpenBody, RequestBody
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.options import Metadata, WebhookUrl
from inferq_shared.protocol.responses.items import Item, Reference, only_types

_LOGPROBS = "message.output_text.logprobs"
# Fields that mean what they do in a chat request, which also checks their ranges.
SHARED_WITH_CHAT = {
    "cache",
    "chat_template_kwargs",
    "frequency_penalty",
    "min_p",
    "model",
    "parallel_tool_calls",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "stream",
    "temperature",
    "top_k",
    "top_logprobs",
    "top_p",
}
_REPEATED = {
    "background",
    "frequency_penalty",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "presence_penalty",
    "previous_response_id",
    "prompt_cache_key",
    "reasoning",
    "safety_identifier",
    "store",
    "temperature",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
    "user",
}


class FunctionTool(OpenBody):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class NamedFunction(OpenBody):
    type: Literal["function"]
    name: str


_ONLY_FUNCTIONS = only_types("tool", "function")


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Annotated[NamedFunction, _ONLY_FUNCTIONS]] = Field(max_length=MAX_TOOLS, fail_fast=True)


def _form_of_choice(choice: Any) -> str:
    return str(choice["type"] if isinstance(choice, dict) else getattr(choice, "type", "mode"))


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[NamedFunction, Tag("function")]
    | Annotated[AllowedTools, Tag("allowed_tools")],
    Discriminator(_form_of_choice),
    only_types("tool", "function", "allowed_tools"),
]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    definition: Json | None = Field(None, alias="schema")
    strict: bool = False

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("schema and the type json_schema go together")
        return self

    def to_json(self) -> Json:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextOptions(Body):
    format: TextFormat = TextFormat()
    # Only OpenAI's own models are trained to follow it, and agent libraries send it by the model's name.
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Body):
    ignored = frozenset({"generate_summary"})
    neutral: ClassVar = {"context": ["auto"], "mode": ["standard"]}

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # The reasoning itself is given, and so no summary of it.
    summary: Literal["auto", "concise", "detailed"] | None = None


_Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class ResponseRequest(RequestBody):
    ignored = frozenset(
        {
            "background_options",
            "client_metadata",
            "prompt_cache_options",
            "prompt_cache_retention",
            "service_tier",
            "storage_routing",
            "stream_options",
        }
    )
    neutral: ClassVar = {"context_management": [[]]}

    input: Annotated[
        _Items,
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | _Items,
        ),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"

    stream: bool = False
    background: bool = False
    store: bool = True
    webhook_url: WebhookUrl | None = None
    include: list[str] = Field([], max_length=64)

    tools: list[Annotated[FunctionTool, _ONLY_FUNCTIONS]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()

    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float = 1
    top_p: float = 1
    top_logprobs: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0

    # inferq's own.
    seed: int | None = None
    stop: str | list[str] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    chat_template_kwargs: Json | None = None
    cache: bool = True

    # These are only repeated in the response. The first counts calls of hosted tools.
    max_tool_calls: int | None = None
    metadata: Metadata = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("background", "webhook_url"):
            if getattr(self, name) and not self.store:
                raise ValueError(f"{name} needs store to be true")
        allowed = self.tool_choice.tools if isinstance(self.tool_choice, AllowedTools) else []
        if unknown := {tool.name for tool in allowed} - {tool.name for tool in self.tools}:
            raise ValueError(f"tool_choice allows {min(unknown)!r}, which is not in tools")
        return self

    @property
    def refers_to_stored(self) -> bool:
        return bool(self.previous_response_id) or any(isinstance(item, Reference) for item in self.input)

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or _LOGPROBS in self.include

    def options(self) -> Json:
        """The fields that the response repeats."""
        text = {"format": self.text.format.to_json(), "verbosity": self.text.verbosity}
        return {**self.model_dump(include=_REPEATED), "text": text, "service_tier": "default"}


def prompt_of_response(body: Json) -> Any:
    """The part of a request, valid or not, by which neighbouring jobs share work."""
    return [body.get(name) for name in ("instructions", "previous_response_id", "input")]
