"""The OpenAI request bodies, with the extensions that vLLM and llama-server have in common use."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator
from pydantic_core import from_json

from inferq_shared.limits import MAX_CHOICES, MAX_IMAGES, MAX_MESSAGES, MAX_SCORED_CHOICES
from inferq_shared.protocol.body import Body, RequestBody
from inferq_shared.protocol.text.messages import Function, ImagePart, Message, NamedToolChoice, Tool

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
    ignored = frozenset({"include_obfuscation"})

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
            "cache_prompt",
            "metadata",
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
        "add_generation_prompt": [True],
        "best_of": [1],
        "continue_final_message": [False],
        "echo": [False],
        "include_stop_str_in_output": [False],
        "max_tokens": [-1],
        "min_tokens": [0],
        "mirostat": [0],
        "modalities": [["text"]],
        "n_predict": [-1],
        "response_format": [{"type": "text"}],
        "seed": [-1],
        "stop_token_ids": [[]],
        "suffix": [""],
        "typical_p": [1],
        "use_beam_search": [False],
        "verbosity": ["medium"],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache: bool = Field(True, description="Whether a stored answer to the same request may be reused.")

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_tokens", "n_predict"))
    stop: Stops = []
    stop_count: int = Field(1, ge=1, description="Stop at this occurrence of a stop string.")
    ignore_eos: bool = False
    skip_special_tokens: bool = True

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


class ChatRequest(TextRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=512)
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.must_call and not self.callable_functions:
            raise ValueError("tool_choice asks for a call to a function that is not in tools")
        if len(self.images) > MAX_IMAGES:
            raise ValueError(f"messages hold more than {MAX_IMAGES} images")
        # One field holds the limit, so that a model's default under either name yields to a request's under the other.
        if self.max_completion_tokens:
            self.max_tokens = self.max_completion_tokens
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message.content if isinstance(part, ImagePart)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_functions(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedToolChoice):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return functions


class CompletionRequest(TextRequest):
    prompt: list[str | Annotated[list[int], Field(fail_fast=True)]] = Field(min_length=1, fail_fast=True)
    logprobs: int | None = Field(None, ge=0, le=20)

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
    def _few_enough(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompt: the prompts times n come to more than {MAX_CHOICES}; send a batch")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs
