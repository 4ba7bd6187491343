"""A text job's result is its stream of deltas, collected. This module goes both ways."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from inferq_shared.protocol.jobs import Json


@dataclass
class Choice:
    """Collects one answer's deltas."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: Json | None = None
    probabilities: Json | None = None
    prompt_logprobs: list[Json | None] | None = None
    # Its one call is spelled as the legacy `function_call`.
    legacy: bool = False
    finish_reason: str | None = None

    def add(self, delta: Json) -> None:
        self.content += delta.get("content", "")
        self.reasoning += delta.get("reasoning_content", "")
        self.probabilities = delta.get("choice_probabilities", self.probabilities)
        self.prompt_logprobs = delta.get("prompt_logprobs", self.prompt_logprobs)
        if function := delta.get("function_call"):
            self.legacy = True
            delta = {
                **delta,
                "tool_calls": [{"index": 0, "function": function} | ({} if self.tool_calls else {"id": ""})],
            }
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                self.tool_calls.append({"id": call["id"], "type": "function", "function": dict(call["function"])})
            else:
                self.tool_calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        if "logprobs" in delta:
            self.logprobs = self.logprobs or {name: [] for name in delta["logprobs"]}
            for name, values in delta["logprobs"].items():
                self.logprobs[name] += values

    def as_deltas(self) -> list[Json]:
        calls = [{"index": index, **call} for index, call in enumerate(self.tool_calls)]
        parts: list[Json] = [
            {"reasoning_content": self.reasoning},
            {"content": self.content, "logprobs": self.logprobs, "prompt_logprobs": self.prompt_logprobs},
            {"tool_calls": calls, "choice_probabilities": self.probabilities},
        ]
        deltas = [{name: value for name, value in part.items() if value} for part in parts if any(part.values())]
        return list(map(with_function_call, deltas)) if self.legacy else deltas

    def outcome(self) -> Json:
        """What a response's choice has beside the answer itself."""
        reason = "function_call" if self.legacy and self.finish_reason == "tool_calls" else self.finish_reason
        asked = {"choice_probabilities": self.probabilities, "prompt_logprobs": self.prompt_logprobs}
        return {"logprobs": self.logprobs, "finish_reason": reason} | {name: v for name, v in asked.items() if v}

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            calls = (
                {"function_call": self.tool_calls[0]["function"]} if self.legacy else {"tool_calls": self.tool_calls}
            )
            message |= {"content": self.content or None, **calls}
        return message


def top_logprobs(ranked: Iterable[tuple[str, float]]) -> dict[str, float]:
    """A completion's alternatives, likeliest first. Parts of characters all spell alike, and the likeliest stays."""
    top: dict[str, float] = {}
    for text, logprob in ranked:
        top.setdefault(text, logprob)
    return top


def with_function_call(delta: Json) -> Json:
    """A delta for a request with the legacy `functions`, whose answer has room for one call."""
    parts = [call["function"] for call in delta.get("tool_calls", ()) if call["index"] == 0]
    rest = {name: value for name, value in delta.items() if name != "tool_calls"}
    if not parts:
        return rest
    return rest | {"function_call": parts[0] | {"arguments": "".join(part["arguments"] for part in parts)}}


def deltas_of(result: Json) -> list[Json]:
    """A result as a stream, for a job that was not streamed as it ran."""
    deltas = []
    for choice in result["choices"]:
        message = choice.get("message") or {"content": choice["text"]}
        said = message["content"] or "", message.get("reasoning_content", ""), message.get("tool_calls", [])
        whole = Choice(*said, choice["logprobs"], choice.get("choice_probabilities"), choice.get("prompt_logprobs"))
        whole.add({"function_call": message.get("function_call")})
        place = {"index": choice["index"]} if len(result["choices"]) > 1 else {}
        deltas += [delta | place for delta in whole.as_deltas()]
    return deltas
