"""The OpenAI request bodies, with the extensions that vLLM and llama-server have in common use."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator
from pydantic_core import from_json

from inferq_shared.limits import MAX_CHOICES, MAX_IMAGES, MAX_MESSAGES, MAX_SCORED_CHOICES, MAX_STOP_TOKENS, MAX_TOOLS
from inferq_shared.protocol.body import Body, RequestBody
from inferq_shared.protocol.text.messages import (
    AllowedToolChoice,
    Function,
    FunctionName,
    ImagePart,
    Message,
    NamedToolChoice,
    Tool,
    ToolChoice,
    convert_function_calls,
)

# After a model's name, this turns on reasoning.
THINKING_SUFFIX = ":thinking"

Schema = dict[str, Any]
# vLLM also takes a schema as JSON text.
SchemaOrText = Annotated[
    Schema,
    BeforeValidator(
        lambda given: from_json(given) if isinstance(given, str) else given, json_schema_input_type=str | Schema
    ),
]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


class StreamOptions(Body):
    ignored = frozenset({"chunk_include_usage", "continuous_usage_stats", "include_obfuscation"})

    include_usage: bool = False


class NamedSchema(Body):
    ignored = frozenset({"description", "name", "strict"})

    definition: Schema = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # llama-server's place for the schema.
    definition: Schema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema and self.definition is None:
            raise ValueError("json_schema is required")
        return self


class StructuredOutputs(Body):
    definition: SchemaOrText | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)


class TextRequest(RequestBody):
    ignored = frozenset(
        {
            "cache_control",
            "cache_prompt",
            "id_slot",
            "keep_alive",
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "request_id",
            "return_progress",
            "safety_identifier",
            "service_tier",
            "session_id",
            "store",
            "timings_per_token",
            "usage",
            "user",
        }
    )
    neutral: ClassVar = {
        "best_of": [1],
        "extra_body": [{}],
        "include_stop_str_in_output": [False],
        "max_tokens": [-1],
        "mirostat": [0],
        "modalities": [["text"]],
        "n_predict": [-1],
        "response_format": [{"type": "text"}],
        "seed": [-1],
        "suffix": [""],
        "truncation_side": ["left"],
        "typical_p": [1],
        "use_beam_search": [False],
        "verbosity": ["medium"],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache: bool = Field(True, description="Whether a stored answer to the same request may be reused.")

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_tokens", "n_predict"))
    min_tokens: int = Field(0, ge=0, description="No end token or stop string ends a shorter answer.")
    stop: Stops = []
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_TOKENS)
    stop_count: int = Field(1, ge=1, description="Stop at this occurrence of a stop string.")
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="Keep the last so many. -1 keeps all that fit.")

    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 and -1 turn it off.")
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    penalty_decay: float = Field(1, gt=0, le=1)
    repetition_penalty: float = Field(
        1, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    no_repeat_ngram_size: int = Field(0, ge=0, le=128)

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = Field(None, validation_alias=AliasChoices("guided_json", "json_schema"))
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1)
    choice_probabilities: bool = Field(False, description="Choose among whole choices, and report their probabilities.")

    @model_validator(mode="after")
    def _can_score_choices(self) -> Self:
        if self.choice_probabilities and not 0 < len(self.choices) <= MAX_SCORED_CHOICES:
            raise ValueError(f"choice_probabilities needs guided_choice, with at most {MAX_SCORED_CHOICES} choices")
        if self.choice_probabilities and (
            self.alternatives is not None or getattr(self, "tools", None) or self.logit_bias
        ):
            raise ValueError("choice_probabilities cannot be combined with logprobs, logit_bias or tools")
        return self

    def _require_sound_lengths(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is more than max_tokens")
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens: 0 would leave no prompt")

    @property
    def is_reusable(self) -> bool:
        """Whether an equal request's answer may stand for this one's."""
        return self.cache and (not self.temperature or self.seed is not None)

    @property
    def choices(self) -> list[str]:
        """What a choice constraint allows."""
        return list(dict.fromkeys(self.guided_choice or self.structured_outputs.choice or ()))

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to report beside each one; None if no log probabilities are wanted."""
        return None

    @property
    def prompt_alternatives(self) -> int | None:
        """The same, for the prompt's tokens."""
        return None


class ChatRequest(TextRequest):
    neutral: ClassVar = TextRequest.neutral | {"echo": [False]}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = Field([], max_length=MAX_TOOLS, description="The legacy form of tools.")
    function_call: Literal["auto", "none"] | FunctionName | None = None
    continue_final_message: bool = Field(False, description="Go on with the last message, which is the assistant's.")
    add_generation_prompt: bool | None = Field(None, description="The opposite of continue_final_message.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _convert_legacy_functions(self) -> Self:
        convert_function_calls(self.messages)
        if self.functions:
            if self.tools and [tool.function for tool in self.tools] != self.functions:
                raise ValueError("give either functions or tools")
            self.tools = [Tool(type="function", function=function) for function in self.functions]
        if call := self.function_call:
            choice: ToolChoice = call if isinstance(call, str) else NamedToolChoice(type="function", function=call)
            if "tool_choice" in self.model_fields_set and self.tool_choice != choice:
                raise ValueError("give either function_call or tool_choice")
            self.tool_choice = choice
        return self

    @model_validator(mode="after")
    def _can_continue(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("add_generation_prompt must be false with continue_final_message, and true without it")
        if self.continue_final_message and (self.messages[-1].role != "assistant" or self.messages[-1].tool_calls):
            raise ValueError("continue_final_message needs a last message of the assistant's, with no tool calls")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        named = self._named_functions
        if (self.must_call and not self.callable_functions) or (
            named and named - {t.function.name for t in self.tools}
        ):
            raise ValueError("tool_choice asks for a call to a function that is not in tools")
        if len(self.images) > MAX_IMAGES:
            raise ValueError(f"messages hold more than {MAX_IMAGES} images")
        if self.truncate_prompt_tokens and self.images:
            raise ValueError("truncate_prompt_tokens could cut an image; mark text parts with truncate instead")
        # One field holds the limit, so that a model's default under either name yields to a request's under the other.
        if self.max_completion_tokens:
            self.max_tokens = self.max_completion_tokens
        self._require_sound_lengths()
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message.content if isinstance(part, ImagePart)]

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedToolChoice):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not self.functions and not isinstance(self.tool_choice, NamedToolChoice)

    @property
    def callable_functions(self) -> list[Function]:
        named = self._named_functions
        return [tool.function for tool in self.tools if named is None or tool.function.name in named]

    @property
    def _named_functions(self) -> set[str] | None:
        """Those that tool_choice limits calls to, if it does."""
        if isinstance(choice := self.tool_choice, str):
            return set() if choice == "none" else None
        named = choice.allowed_tools.tools if isinstance(choice, AllowedToolChoice) else [choice]
        return {tool.function.name for tool in named}


class CompletionRequest(TextRequest):
    neutral: ClassVar = TextRequest.neutral | {"add_generation_prompt": [True], "continue_final_message": [False]}

    prompt: list[str | Annotated[list[int], Field(fail_fast=True)]] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=0, validation_alias=AliasChoices("max_tokens", "n_predict"))
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = Field(False, description="Begin the text, and its log probabilities, with the prompt.")
    prompt_logprobs: int | None = Field(None, ge=0, le=20)

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]])
    @classmethod
    def _as_list(cls, prompt: Any) -> Any:
        one = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
        return [prompt] if one else prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompt: the prompts times n come to more than {MAX_CHOICES}; send a batch")
        if self.max_tokens == 0 and not self.reports_prompt:
            raise ValueError("max_tokens: 0 needs echo or prompt_logprobs")
        if self.prompt_logprobs is not None and self.stream:
            raise ValueError("prompt_logprobs cannot be streamed; use echo with logprobs")
        self._require_sound_lengths()
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompt_alternatives(self) -> int | None:
        counts = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in counts if count is not None), default=None)

    @property
    def reports_prompt(self) -> bool:
        return self.echo or self.prompt_logprobs is not None
