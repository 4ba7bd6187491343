"""What each server takes beyond OpenAI's protocol. All of them ignore a field that they do not know."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Dialect:
    name: str
    # inferq's own request fields, by the server's names for them.
    extensions: Mapping[str, str] = field(default_factory=dict)
    # What constrains an answer besides a schema: vLLM's regexes and choices, or llama.cpp's GBNF.
    grammars: Literal["structured_outputs", "grammar"] | None = None
    # Whether it has OpenAI's json_schema format. Otherwise the schema goes beside the type json_object.
    has_json_schema: bool = True
    # The one form of tool_choice that forces a call, for a server that has only one.
    forces_calls_by: Literal["required", "name"] | None = None
    # Whose /tokenize it has.
    tokenizer: Literal["vllm", "llama-server"] | None = None
    takes_cache_salt: bool = False
    takes_priority: bool = False
    # A prefix is reused only by the next request in the slot that computed it.
    caches_by_slot: bool = False
    # A second request ends the first one's stream.
    takes_one_request: bool = False
    # It goes on with a last message of the assistant's, though nothing asks for that.
    continues_last_message: bool = False


_LLAMA_SAMPLING = {"top_k": "top_k", "min_p": "min_p", "repetition_penalty": "repeat_penalty"}
_OF_VLLM = (
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "skip_special_tokens", "chat_template_kwargs"),
    *("min_tokens", "stop_token_ids", "truncate_prompt_tokens", "continue_final_message", "echo", "prompt_logprobs"),
)

VLLM = Dialect("vLLM", {name: name for name in _OF_VLLM}, "structured_outputs", tokenizer="vllm", takes_cache_salt=True)
LLAMA_SERVER = Dialect(
    "llama-server",
    _LLAMA_SAMPLING | {name: name for name in ("ignore_eos", "chat_template_kwargs", "continue_final_message")},
    "grammar",
    forces_calls_by="required",
    tokenizer="llama-server",
    caches_by_slot=True,
    continues_last_message=True,
)
LLAMA_CPP_PYTHON = Dialect(
    "llama-cpp-python",
    _LLAMA_SAMPLING,
    "grammar",
    has_json_schema=False,
    forces_calls_by="name",
    takes_one_request=True,
)
PLAIN = Dialect("an OpenAI-compatible server")

# By `owned_by` in the server's list of models.
DIALECTS = {"vllm": VLLM, "llamacpp": LLAMA_SERVER, "me": LLAMA_CPP_PYTHON}
