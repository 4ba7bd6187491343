"""A request for one answer, in a server's dialect. A field that the server would ignore is refused by name."""

import hashlib
import json
import secrets
from itertools import groupby

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.text.constraints import content_regex, enforced_content
from inferq_shared.protocol.text.messages import ImagePart, Message, NamedToolChoice, TextPart
from inferq_shared.protocol.text.requests import THINKING_SUFFIX, ChatRequest, CompletionRequest, TextRequest
from inferq_shared.protocol.text.rewriting import without_pattern_properties
from inferq_worker.engines.server.dialects import Dialect
from inferq_worker.text.discovery.template import require_settable, thinking_options
from inferq_worker.text.prompts.fitting import room_to_leave, tokens_to_keep

_OF_OPENAI = {"temperature", "top_p", "stop", "logit_bias", "presence_penalty", "frequency_penalty", "reasoning_effort"}
_EXTENSIONS = (
    "top_k",
    "min_p",
    "repetition_penalty",
    "ignore_eos",
    "skip_special_tokens",
    "chat_template_kwargs",
    "stop_count",
    "penalty_decay",
    "no_repeat_ngram_size",
    "min_tokens",
    "stop_token_ids",
    "truncate_prompt_tokens",
    "continue_final_message",
    "echo",
    "prompt_logprobs",
)
# llama.cpp's seeds have 32 bits, and its highest means random.
_SEEDS = 2**31


class Bodies:
    def __init__(self, dialect: Dialect, model: str, context_tokens: int | None = None) -> None:
        self.dialect = dialect
        self.model = model
        self._context_tokens = context_tokens
        self._salt = secrets.token_hex()

    def require_supported(self, request: TextRequest) -> None:
        fields, dialect = type(request).model_fields, self.dialect
        asked = [n for n in _EXTENSIONS if n in fields and getattr(request, n) != fields[n].default]
        refused = [name for name in asked if name not in dialect.extensions and (name != "top_k" or request.top_k > 0)]
        if content_regex(request) is not None and dialect.grammars != "structured_outputs":
            refused.append("guided_regex" if request.guided_regex is not None else "structured_outputs.regex")
        if isinstance(request, ChatRequest):
            require_settable(request.chat_template_kwargs, ("chat_template", "bos_token", "eos_token"))
            if dialect.forces_calls_by == "name" and request.must_call and len(request.callable_functions) > 1:
                refused.append("tool_choice")
            answers_itself = request.messages[-1].role == "assistant" and not request.continue_final_message
            if dialect.continues_last_message and answers_itself:
                refused.append(f"messages[{len(request.messages) - 1}].role")
        if refused:
            message = f"{refused[0]}: this model runs on {dialect.name}, which does not take it"
            raise InferqError(message, "unsupported_parameter", refused[0])

    def of(self, job: Job, request: ChatRequest | CompletionRequest, slot: int | None = None) -> Json:
        """What is unset is left to the server, which applies the makers' settings."""
        dialect = self.dialect
        given = request.model_dump(include=request.model_fields_set & {*_OF_OPENAI, *dialect.extensions})
        body = {dialect.extensions.get(name, name): value for name, value in given.items()}
        body |= {"model": self.model, "max_tokens": self.limit(request, request.max_tokens)}
        if request.seed is not None:
            body["seed"] = request.seed % _SEEDS
        if slot is not None:
            body["id_slot"] = slot
        if dialect.takes_cache_salt:
            body["cache_salt"] = hashlib.sha256((self._salt + job.owner).encode()).hexdigest()
        if dialect.takes_priority:
            body["priority"] = job.priority
        if isinstance(request, ChatRequest):
            body |= {"messages": list(map(_message, request.messages))} | self._tools(request) | self._thinking(request)
            if request.continue_final_message:
                body["add_generation_prompt"] = False
        else:
            body["prompt"] = request.prompt[0]
            if request.echo and request.prompt_logprobs is not None:
                # With both, vLLM gives the echo only as many alternatives as this field asks for.
                body["prompt_logprobs"] = request.prompt_alternatives
            # vLLM takes 0 only with an echo. The token that it then writes is dropped.
            if request.max_tokens == 0 and not request.echo:
                body["max_tokens"] = 1
        if request.truncate_prompt_tokens:
            body["truncate_prompt_tokens"] = self.kept_tokens(request)
        if request.alternatives is not None:
            body |= logprobs_fields(request, request.alternatives)
        if content := enforced_content(request):
            body |= self.schema_fields(request, content.schema)
        if (regex := content_regex(request)) is not None:
            body["structured_outputs"] = {"regex": regex}
        return body

    def limit(self, request: TextRequest, max_tokens: int | None) -> int | None:
        """vLLM refuses a limit past its context, and gives 16 tokens to a completion that has none."""
        if self._context_tokens and max_tokens != 0 and (max_tokens or isinstance(request, CompletionRequest)):
            return min(max_tokens or self._context_tokens, self._context_tokens)
        return max_tokens

    def kept_tokens(self, request: TextRequest) -> int | None:
        if not self._context_tokens:
            return request.truncate_prompt_tokens
        return tokens_to_keep(request, self._context_tokens, 1, room_to_leave(request.max_tokens, self._context_tokens))

    def schema_fields(self, request: TextRequest, schema: Json) -> Json:
        if self.dialect.grammars == "grammar":
            schema = without_pattern_properties(schema)
            if isinstance(request, CompletionRequest):
                return {"json_schema": schema}
        if not self.dialect.has_json_schema:
            return {"response_format": {"type": "json_object", "schema": schema}}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def _tools(self, request: ChatRequest) -> Json:
        if not (functions := request.callable_functions):
            return {}
        choice: str | Json = "required" if request.must_call else "auto"
        form = self.dialect.forces_calls_by or ("name" if isinstance(request.tool_choice, NamedToolChoice) else None)
        if request.must_call and form == "name":
            choice = {"type": "function", "function": {"name": functions[0].name}}
        tools = [{"type": "function", "function": function.model_dump(exclude_none=True)} for function in functions]
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": request.may_call_several}

    def _thinking(self, request: ChatRequest) -> Json:
        if not request.reasoning_effort and not (request.model or "").endswith(THINKING_SUFFIX):
            return {}
        if "chat_template_kwargs" not in self.dialect.extensions:
            return {"reasoning_effort": request.reasoning_effort or "medium"}
        options = thinking_options(request.reasoning_effort != "none")
        return {"chat_template_kwargs": options | request.chat_template_kwargs}


def logprobs_fields(request: TextRequest, alternatives: int) -> Json:
    # llama.cpp takes 0 for no log probabilities at all.
    count = max(1, alternatives)
    return {"logprobs": True, "top_logprobs": count} if isinstance(request, ChatRequest) else {"logprobs": count}


def _message(message: Message) -> Json:
    spelled = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    spelled["role"] = message.role
    parts: list[Json] = []
    for is_text, run in groupby(message.content, lambda part: isinstance(part, TextPart)):
        if is_text:
            # Servers put line breaks between text parts, or join a marker's halves.
            parts.append({"type": "text", "text": "".join(part.text for part in run if isinstance(part, TextPart))})
        else:
            parts += [part.model_dump(include={"type": True, "image_url": {"url"}}) for part in run]
    has_pictures = any(isinstance(part, ImagePart) for part in message.content)
    spelled["content"] = parts if has_pictures else "".join(part["text"] for part in parts)
    for call in message.tool_calls:
        arguments = call.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.function.name, "arguments": text}
        spelled.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return spelled
