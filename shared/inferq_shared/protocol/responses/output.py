"""A chat job's deltas as output items, and as the events that build them. An output is its stream, collected."""

from collections.abc import Iterable

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.responses.ids import output_item_id
from inferq_shared.protocol.responses.items import output_text


class Output:
    """One item is open at a time. The same deltas always give the same events, which is how a stream resumes."""

    def __init__(self, job_id: str) -> None:
        # Those that are done.
        self.items: list[Json] = []
        self._job_id = job_id
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        # Of tokens whose text is still held back, or is not a message's.
        self._unsent_logprobs: list[Json] = []
        self._events: list[Json] = []

    def add(self, delta: Json) -> list[Json]:
        self._unsent_logprobs += (delta.get("logprobs") or {}).get("content", ())
        if text := delta.get("reasoning_content"):
            self._continue("reasoning", summary=[], content=[])
            self._append("response.reasoning_text.delta", text, content_index=0)
        if text := delta.get("content"):
            self._continue("message", role="assistant", content=[])
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
            self._logprobs += logprobs
            self._append("response.output_text.delta", text, content_index=0, logprobs=logprobs)
        for call in delta.get("tool_calls", ()):
            self._add_call(call)
        return self._take_events()

    def finish(self, complete: bool) -> list[Json]:
        if complete and not self._open and not self.items:
            # An empty answer is still a message.
            self._continue("message", role="assistant", content=[])
        self._logprobs += self._unsent_logprobs
        self._close("completed" if complete else "incomplete")
        return self._take_events()

    def collect(self, deltas: Iterable[Json], complete: bool) -> list[Json]:
        for delta in deltas:
            self.add(delta)
        self.finish(complete)
        return self.items

    def _add_call(self, call: Json) -> None:
        function = call["function"]
        if "id" in call:
            self._begin("function_call", call_id=call["id"], name=function["name"], arguments="")
        if function["arguments"]:
            self._append("response.function_call_arguments.delta", function["arguments"])

    def _continue(self, item_type: str, **fields: object) -> None:
        if not self._open or self._open["type"] != item_type:
            self._begin(item_type, **fields)
            self._emit("response.content_part.added", content_index=0, part=_part(item_type, "", []))

    def _begin(self, item_type: str, **fields: object) -> None:
        self._close("completed")
        item_id = output_item_id(self._job_id, item_type, len(self.items))
        self._open = {"id": item_id, "type": item_type, "status": "in_progress", **fields}
        self._events.append({"type": "response.output_item.added", "output_index": len(self.items), "item": self._open})

    def _append(self, event_type: str, text: str, **fields: object) -> None:
        self._pieces.append(text)
        self._emit(event_type, delta=text, **fields)

    def _close(self, status: str) -> None:
        if not self._open:
            return
        item, text, logprobs = {**self._open, "status": status}, "".join(self._pieces), self._logprobs
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit("response.function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item["content"] = [part := _part(item["type"], text, logprobs)]
            reported = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._emit(f"response.{part['type']}.done", content_index=0, **reported)
            self._emit("response.content_part.done", content_index=0, part=part)
        self._events.append({"type": "response.output_item.done", "output_index": len(self.items), "item": item})
        self.items.append(item)
        self._open, self._pieces, self._logprobs = None, [], []

    def _emit(self, event_type: str, **fields: object) -> None:
        assert self._open
        self._events.append(
            {"type": event_type, "item_id": self._open["id"], "output_index": len(self.items), **fields}
        )

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events


def _part(item_type: str, text: str, logprobs: list[Json]) -> Json:
    return output_text(text, logprobs) if item_type == "message" else {"type": "reasoning_text", "text": text}
