"""A text job's result is its stream of deltas, collected. This module goes both ways."""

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
    finish_reason: str | None = None

    def add(self, delta: Json) -> None:
        self.content += delta.get("content", "")
        self.reasoning += delta.get("reasoning_content", "")
        self.probabilities = delta.get("choice_probabilities", self.probabilities)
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
            {"content": self.content, "logprobs": self.logprobs},
            {"tool_calls": calls, "choice_probabilities": self.probabilities},
        ]
        return [{name: value for name, value in part.items() if value} for part in parts if any(part.values())]

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message |= {"content": self.content or None, "tool_calls": self.tool_calls}
        return message


def deltas_of(result: Json) -> list[Json]:
    """A result as a stream, for a job that was not streamed as it ran."""
    deltas = []
    for choice in result["choices"]:
        message = choice.get("message") or {"content": choice["text"]}
        said = message["content"], message.get("reasoning_content", ""), message.get("tool_calls", [])
        whole = Choice(*said, choice["logprobs"], choice.get("choice_probabilities"))
        place = {"index": choice["index"]} if len(result["choices"]) > 1 else {}
        deltas += [delta | place for delta in whole.as_deltas()]
    return deltas
