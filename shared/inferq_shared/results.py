"""A job's result: the OpenAI response."""

from dataclasses import dataclass
from typing import Any

from inferq_shared.jobs import Job, Json


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def envelope(job: Job, *, chunk: bool = False) -> Json:
    """The fields that a response and each of its chunks begin with."""
    chat_object = "chat.completion.chunk" if chunk else "chat.completion"
    kind = "text_completion" if job.kind == "completion" else chat_object
    return {"id": job.id, "object": kind, "created": int(job.created_at), "model": job.model}


def to_result(job: Job, answer: Answer) -> Json:
    choice: dict[str, Any] = {"index": 0, "logprobs": None, "finish_reason": answer.finish_reason}
    if job.kind == "completion":
        choice["text"] = answer.text
    else:
        choice["message"] = {"role": "assistant", "content": answer.text}
    usage = {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }
    return {**envelope(job), "choices": [choice], "usage": usage}


def deltas_of(result: Json) -> list[Json]:
    """A result as a stream, for a job that was not streamed as it ran."""
    texts = [
        choice["text"] if "text" in choice else choice["message"]["content"] for choice in result.get("choices", [])
    ]
    return [{"content": text} for text in texts if text]
