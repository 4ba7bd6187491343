"""One answer from the server, whole or in chunks, as inferq's deltas."""

from itertools import accumulate

from inferq_shared.ids import new_id
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, TextRequest
from inferq_shared.protocol.text.results import Choice, top_logprobs, with_function_call
from inferq_shared.protocol.usage import Usage
from inferq_worker.engines.server.upstream import ServerFault


class Reply:
    def __init__(self, request: TextRequest) -> None:
        self.choice = Choice()
        # All zeros until the server has given it.
        self.usage = Usage()
        self.truncated = False
        self.deltas = 0
        # Each token with its alternatives, in the form that a chat has.
        self.tokens: list[Json] = []
        self._request = request
        self._calls = 0
        # The index and the id that the server gave the latest call.
        self._call_key: tuple[int, str | None] | None = None

    def add(self, chunk: Json) -> Json:
        """The chunk's delta, which may be empty."""
        try:
            if usage := chunk.get("usage"):
                self.usage = _usage(usage)
            delta = self._delta(choices[0]) if (choices := chunk.get("choices")) else {}
            self.choice.add(delta)
        except (AttributeError, LookupError, TypeError) as error:
            raise ServerFault(f"The server's reply is not in OpenAI's form: {error!r}") from None
        self.deltas += bool(delta)
        return delta

    def _delta(self, choice: Json) -> Json:
        said = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        calls = [self._call(place, call) for place, call in enumerate(said.get("tool_calls") or ())]
        tokens = _tokens(choice.get("logprobs") or {})
        delta = {
            "reasoning_content": said.get("reasoning_content") or said.get("reasoning"),
            "content": said.get("content"),
            "tool_calls": calls,
            "logprobs": self._logprobs(tokens) if tokens else None,
        }
        if isinstance(request := self._request, CompletionRequest) and request.reports_prompt:
            if request.max_tokens == 0:
                # vLLM writes a token regardless.
                delta, choice = delta if request.echo else {}, choice | {"finish_reason": "length"}
                self.usage = self.usage._replace(output_tokens=0)
            if request.prompt_logprobs is not None:
                delta["prompt_logprobs"] = [_ranked(row, request.prompt_logprobs) for row in choice["prompt_logprobs"]]
        if isinstance(request, ChatRequest) and request.functions:
            delta = with_function_call(delta)
        self.tokens += tokens
        if reason := choice.get("finish_reason"):
            if reason in ("abort", "error"):
                raise ServerFault(f"The server ended the answer with the reason {reason}.")
            called = reason == "stop" and self._call_key
            self.choice.finish_reason = "tool_calls" if called else reason
        return {name: value for name, value in delta.items() if value}

    def _call(self, place: int, call: Json) -> Json:
        """Some servers repeat a call's id in each chunk, and some give every call the index 0."""
        function, index = call.get("function") or {}, call.get("index", place)
        arguments = function.get("arguments") or ""
        if self._call_key and self._call_key[0] == index and call.get("id") in (None, "", self._call_key[1]):
            return {"index": self._calls - 1, "function": {"arguments": arguments}}
        self._call_key, self._calls = (index, call.get("id")), self._calls + 1
        opening = {"id": call.get("id") or new_id("call_"), "type": "function"}
        return {"index": self._calls - 1, **opening, "function": {"name": function["name"], "arguments": arguments}}

    def _logprobs(self, tokens: list[Json]) -> Json | None:
        if (count := self._request.alternatives) is None:
            return None
        if isinstance(self._request, ChatRequest):
            entries = [{**_entry(t), "top_logprobs": list(map(_entry, t["top_logprobs"][:count]))} for t in tokens]
            return {"content": entries}
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [_alternatives(token, count) for token in tokens],
            "text_offset": list(accumulate((len(t["token"]) for t in tokens[:-1]), initial=len(self.choice.content))),
        }


def _usage(usage: Json) -> Usage:
    return Usage(
        usage["prompt_tokens"],
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        usage["completion_tokens"],
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


def _tokens(logprobs: Json) -> list[Json]:
    """llama-server gives a completion's in a chat's form."""
    if "tokens" not in logprobs:
        return [{**token, "top_logprobs": token.get("top_logprobs") or []} for token in logprobs.get("content") or ()]
    rows = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=False)
    return [
        {"token": token, "logprob": own, "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()]}
        for token, own, top in rows
    ]


def _alternatives(token: Json, count: int) -> Json | None:
    """The likeliest, and the token itself, which vLLM puts first. An echo's first token has none."""
    if token["logprob"] is None:
        return None
    likeliest = sorted(token["top_logprobs"], key=lambda other: -other["logprob"])[:count]
    return top_logprobs((other["token"], other["logprob"]) for other in [*likeliest, token])


def _ranked(row: Json | None, count: int) -> Json | None:
    """A row of vLLM's `prompt_logprobs`: the prompt's own token, then the likeliest."""
    return row and {token: e for place, (token, e) in enumerate(row.items()) if not place or e["rank"] <= count}


def _entry(token: Json) -> Json:
    return {"token": token["token"], "logprob": token["logprob"], "bytes": list(spelling(token))}


def spelling(token: Json) -> bytes:
    return bytes(token.get("bytes") or token["token"].encode(errors="replace"))
