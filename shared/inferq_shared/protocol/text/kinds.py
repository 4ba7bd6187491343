"""Chats, with or without pictures, and raw completions."""

from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

from inferq_shared.errors import InferqError
from inferq_shared.limits import too_large
from inferq_shared.protocol.jobs import Job, Json, Kind
from inferq_shared.protocol.kind import Content, JobKind
from inferq_shared.protocol.text.attachments import user_message
from inferq_shared.protocol.text.constraints import require_compilable
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, TextRequest
from inferq_shared.protocol.text.results import Choice, deltas_of
from inferq_shared.protocol.usage import Usage

R = TypeVar("R", bound=TextRequest)
# What each takes of a result, with its event.
_TOKEN_BYTES, _LOGPROB_BYTES = 16, 64


def text_kinds(vision: bool) -> tuple[Kind, ...]:
    """The kinds that a text model takes."""
    return ("chat", "completion", "vision") if vision else ("chat", "completion")


class TextKind(JobKind[R]):
    max_result_bytes = 16 * 2**20
    event = "delta"
    # The `object` of a response, and of a chunk of its stream.
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def choice_fields(self, choice: Choice) -> Json:
        """What holds the answer in a response's choice."""

    @abstractmethod
    def chunk_fields(self, delta: Json) -> Json:
        """What holds a delta in a chunk's choice."""

    def envelope(self, job: Job, *, chunk: bool = False) -> Json:
        """The fields that a response and each of its chunks begin with."""
        name = self.chunk_object if chunk else self.response_object
        return {"id": job.id, "object": name, "created": int(job.created_at), "model": job.model}

    def result(self, job: Job, choices: list[Choice], usage: Usage, truncated: bool) -> Json:
        spelled = [{"index": n, **choice.outcome(), **self.choice_fields(choice)} for n, choice in enumerate(choices)]
        result = {**self.envelope(job), "choices": spelled, "usage": usage.to_completion_json()}
        return result | {"truncated": True} if truncated else result

    def validate(self, request: R) -> Kind:
        require_compilable(request)
        if request.ignore_eos and request.max_tokens:
            self.require_room(request, self.width(request) * request.max_tokens)
        return self.name

    def require_room(self, request: R, answer_tokens: int) -> None:
        """Refuse answers that are too long for a result, before memory is spent on them. An echo counts too."""
        logprobs = self._logprobs_a_token(request)
        if answer_tokens > (most := self.max_result_bytes // (_TOKEN_BYTES + _LOGPROB_BYTES * logprobs)):
            error = too_large("result", self.max_result_bytes)
            hint = f"It holds {most:,} such tokens: lower n, max_tokens or the number of logprobs."
            raise InferqError(f"{error} {hint}", error.code)

    def _logprobs_a_token(self, request: R) -> int:
        return 0 if request.alternatives is None else 1 + request.alternatives

    def width(self, request: R) -> int:
        return request.n

    def usage(self, result: Json) -> Usage:
        return Usage.from_completion_json(result["usage"])

    def replay(self, result: Json) -> list[Json]:
        return deltas_of(result)

    def reused(self, job: Job, result: Json) -> Json:
        usage = self.usage(result)
        all_cached = usage._replace(cached_tokens=usage.input_tokens)
        return {**super().reused(job, result), "usage": all_cached.to_completion_json()}


class ChatKind(TextKind[ChatRequest]):
    name: ClassVar[Kind] = "chat"
    endpoint = "/v1/chat/completions"
    request_type = ChatRequest
    example = {"stream": True, "messages": [{"role": "user", "content": "What is a job queue?"}]}
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def validate(self, request: ChatRequest) -> Kind:
        name = super().validate(request)
        return VisionKind.name if request.images else name

    def request_for(self, prompt: Content) -> Json:
        return {"messages": [user_message(prompt)]}

    def prompt_of(self, request: Json) -> Any:
        return request.get("messages")

    def preview(self, request: Json) -> str:
        asked = [message["content"] for message in request["messages"] if message["role"] == "user"]
        return _text_in(asked[-1]) if asked else ""

    def text(self, result: Json) -> str:
        return result["choices"][0]["message"]["content"] or ""

    def choice_fields(self, choice: Choice) -> Json:
        return {"message": choice.message()}

    def chunk_fields(self, delta: Json) -> Json:
        return {"delta": delta}


class VisionKind(ChatKind):
    name = "vision"
    depends_on_weights = True


class CompletionKind(TextKind[CompletionRequest]):
    name = "completion"
    endpoint = "/v1/completions"
    request_type = CompletionRequest
    example = {"stream": True, "prompt": "A job queue is", "max_tokens": 40}
    response_object = chunk_object = "text_completion"

    def _logprobs_a_token(self, request: CompletionRequest) -> int:
        # vLLM's form, with ids and ranks, takes twice the room.
        ranked = 0 if request.prompt_logprobs is None else 2 * (1 + request.prompt_logprobs)
        return super()._logprobs_a_token(request) + ranked

    def width(self, request: CompletionRequest) -> int:
        return request.n * len(request.prompt)

    def preview(self, request: Json) -> str:
        return _text_in(request["prompt"])

    def text(self, result: Json) -> str:
        return str(result["choices"][0]["text"])

    def choice_fields(self, choice: Choice) -> Json:
        return {"text": choice.content}

    def chunk_fields(self, delta: Json) -> Json:
        return {"text": delta.get("content", "")}


def _text_in(content: Any) -> str:
    """The strings and text parts of a prompt or a message. Pictures and token ids are left out."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return " ".join(text for text in texts if isinstance(text, str))
