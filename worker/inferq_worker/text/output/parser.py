"""From an answer's bytes to its deltas. Any split of the same bytes gives the same answer."""

import codecs
from collections.abc import Sequence

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.output.sections import BREAK, Sections
from inferq_worker.text.output.stops import Stops
from inferq_worker.text.output.tool_calls import ToolCalls


class Output:
    """UTF-8, then reasoning, then stop strings, then tool calls. So a stop string cannot cut reasoning short."""

    def __init__(
        self, stops: Sequence[Stops] = (), sections: Sections | None = None, tool_calls: ToolCalls | None = None
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._sections = sections
        self._tool_calls = tool_calls
        self.stopped = False

    @property
    def reasoning(self) -> bool:
        return bool(self._sections and self._sections.inside)

    @property
    def called(self) -> bool:
        return bool(self._tool_calls and self._tool_calls.count)

    def suspend_stops(self, suspended: bool) -> None:
        for stops in self._stops:
            stops.suspended = suspended

    def push(self, piece: bytes, *, last: bool = False) -> list[Json]:
        text = self._decoder.decode(piece, final=last)
        if not self._sections or self._sections.passing:
            return self._answer(text, last)
        deltas: list[Json] = []
        for part, is_reasoning in self._sections.push(text, last=last):
            deltas += [{"reasoning_content": part}] if is_reasoning else self._answer(part, last=False)
            if self.stopped:
                return deltas
        return deltas + self._answer("", last=True) if last else deltas

    def _answer(self, text: str, last: bool) -> list[Json]:
        for stops in self._stops:
            text = stops.push(text, last=last or self.stopped)
            self.stopped |= stops.stopped
        if self._tool_calls:
            deltas = self._tool_calls.push(text, last=last or self.stopped)
            self.stopped |= self._tool_calls.stopped
            return deltas
        return [{"content": text}] if (text := text.replace(BREAK, "")) else []
