"""A text job's result is its stream of deltas, collected. This module goes both ways."""

from dataclasses import dataclass, field

from inferq_shared.jobs import Job, Json


@dataclass
class Choice:
    """Collects one answer's deltas."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: Json | None = None

    def add(self, delta: Json) -> None:
        self.content += delta.get("content", "")
        self.reasoning += delta.get("reasoning_content", "")
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                self.tool_calls.append({"id": call["id"], "type": "function", "function": dict(call["function"])})
            else:
                self.tool_calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        if "logprobs" in delta:
            self.logprobs = self.logprobs or {name: [] for name in delta["logprobs"]}
            for name, values in delta["logprobs"].items():
                self.logprobs[name] += values

    def to_json(self, job: Job, index: int, finish_reason: str | None) -> Json:
        choice = {"index": index, "logprobs": self.logprobs, "finish_reason": finish_reason}
        if job.kind == "completion":
            return {**choice, "text": self.content}
        message: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message |= {"content": self.content or None, "tool_calls": self.tool_calls}
        return {**choice, "message": message}


def envelope(job: Job, *, chunk: bool = False) -> Json:
    """The fields that a response and each of its chunks begin with."""
    chat_object = "chat.completion.chunk" if chunk else "chat.completion"
    kind = "text_completion" if job.kind == "completion" else chat_object
    return {"id": job.id, "object": kind, "created": int(job.created_at), "model": job.model}


def usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int, reasoning_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def reused(job: Job, result: Json) -> Json:
    """Another job's result as this one's."""
    all_cached = {"prompt_tokens_details": {"cached_tokens": result["usage"]["prompt_tokens"]}}
    return {**result, **envelope(job), "usage": {**result["usage"], **all_cached}, "cached": True}


def deltas_of(result: Json) -> list[Json]:
    """A result as a stream, for a job that was not streamed as it ran."""
    deltas = []
    for choice in result.get("choices", ()):
        message = choice.get("message") or {"content": choice["text"]}
        calls = [{"index": index, **call} for index, call in enumerate(message.get("tool_calls", ()))]
        parts: list[Json] = [
            {"reasoning_content": message.get("reasoning_content")},
            {"content": message["content"], "logprobs": choice["logprobs"]},
            {"tool_calls": calls},
        ]
        place = {"index": choice["index"]} if len(result["choices"]) > 1 else {}
        deltas += [{k: v for k, v in part.items() if v} | place for part in parts if any(part.values())]
    return deltas
