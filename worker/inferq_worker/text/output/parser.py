"""From an answer's bytes to its deltas. Any split of the same bytes gives the same answer."""

import codecs
from collections.abc import Sequence

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.output.reasoning import Reasoning
from inferq_worker.text.output.stops import Stops
from inferq_worker.text.output.tool_calls import ToolCalls


class Output:
    """UTF-8, then reasoning, then stop strings, then tool calls. So a stop string cannot cut reasoning short."""

    def __init__(
        self, stops: Sequence[Stops] = (), reasoning: Reasoning | None = None, tool_calls: ToolCalls | None = None
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._reasoning = reasoning
        self._tool_calls = tool_calls
        self.stopped = False

    @property
    def reasoning(self) -> bool:
        return bool(self._reasoning and self._reasoning.inside)

    @property
    def called(self) -> bool:
        return bool(self._tool_calls and self._tool_calls.count)

    def push(self, piece: bytes, *, last: bool = False) -> list[Json]:
        deltas: list[Json] = []
        text = self._decoder.decode(piece, final=last)
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, last=last)
            if reasoning:
                deltas.append({"reasoning_content": reasoning})
        for stops in self._stops:
            text = stops.push(text, last=last or self.stopped)
            self.stopped |= stops.stopped
        if self._tool_calls:
            deltas += self._tool_calls.push(text, last=last or self.stopped)
            self.stopped |= self._tool_calls.stopped
        elif text:
            deltas.append({"content": text})
        return deltas
