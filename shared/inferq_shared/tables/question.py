"""How a prompt becomes a request, and its response the cells of a row."""

import csv
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import CHAT, IMAGE
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.schema import closed, is_real, read_schema

log = logging.getLogger(__name__)

# Labels should repeat, and a small model that loops should not hold up the night.
_TEXT_DEFAULTS = {"temperature": 0, "max_tokens": 1024}
# The request fields that add to a response, each with its column and its value in a choice.
_RESULTS: dict[str, tuple[str, Callable[[Json], Any]]] = {
    "logprobs": ("logprobs", lambda choice: (choice["logprobs"] or {}).get("content")),
    "tools": ("tool_calls", lambda choice: choice["message"].get("tool_calls")),
}


class ImageQuestion:
    kind = IMAGE
    columns = ["image"]

    def __init__(self, options: BatchOptions) -> None:
        if options.schema or options.choices or options.system or options.image_column or options.keep_cut_off:
            raise InferqError(
                "An image model takes no --system, --schema, --choices, --image-column or --keep-cut-off."
            )
        self.fields = _free(options.fields)
        if self.fields.get("response_format", "b64_json") != "b64_json":
            raise InferqError("response_format cannot be set: the images are written as files.")
        self.settings: Json = {"instructions": "", **self.fields}
        jsontext.require_storable([options.prompt, self.fields])
        self.kind.parse(self.body("?"))

    def body(self, prompt: str, system: str | None = None, images: Sequence[Json] = ()) -> Json:
        return {**self.fields, "prompt": prompt, "response_format": "b64_json"}


class TextQuestion:
    kind = CHAT

    def __init__(self, options: BatchOptions) -> None:
        if options.schema is not None and options.choices is not None:
            raise InferqError("Give --schema or --choices, not both.")
        self._schema = None if options.schema is None else read_schema(options.schema)
        constraint: Json = {}
        # The model does not see a constraint, so it is told too. The system message is computed once for all rows.
        self._framing = ""
        if self._schema is not None:
            constraint["guided_json"] = self._schema
            shown = json.dumps(self._schema, ensure_ascii=False, separators=(",", ":"))
            self._framing = f"Answer in JSON that fits this schema: {shown}"
        if options.choices is not None:
            constraint["guided_choice"] = choices = _read_choices(options.choices)
            self._framing = f"Answer with one of: {', '.join(choices)}."
        self.fields: Json = _TEXT_DEFAULTS | _free(options.fields, *constraint) | constraint
        # What a run must share with an earlier one to resume it.
        self.settings: Json = {"instructions": self._instructions(options.system), **self.fields}
        jsontext.require_storable([options.prompt, self.settings])
        self._close_and_validate()
        self._keeps_cut_off = options.keep_cut_off
        self._properties: Json = (self._schema or {}).get("properties", {})
        # A column's type should not depend on whether the model happened to write 4 or 4.5.
        self._reals = {name for name, value in self._properties.items() if options.writes_types and is_real(value)}
        self._results = dict(result for name, result in _RESULTS.items() if self.fields.get(name))
        if options.keep_cut_off:
            self._results["cut_off"] = _is_cut_off
        self.columns = [*(self._properties or ["answer"]), *self._results]

    def body(self, prompt: str, system: str | None = None, images: Sequence[Json] = ()) -> Json:
        first = [{"role": "system", "content": text}] if (text := self._instructions(system)) else []
        content = [*images, {"type": "text", "text": prompt}] if images else prompt
        return {**self.fields, "messages": [*first, {"role": "user", "content": content}]}

    def cells(self, response: Json) -> list[Any]:
        """A text answer, as a value for each of `columns`."""
        choice = response["choices"][0]
        text = (choice["message"]["content"] or "").strip()
        if _is_cut_off(choice):
            answer = self._beginning(text, response["usage"]["completion_tokens"])
        elif text:
            answer = text if self._schema is None else _parsed(text)
        elif choice["message"].get("tool_calls"):
            answer = {} if self._properties else None
        else:
            raise InferqError("The answer was empty.")
        if self._properties and not isinstance(answer, dict):
            raise InferqError('The answer is not an object. Give the schema "type": "object".')
        values = [self._property(answer, name) for name in self._properties] or [answer]
        return values + [result(choice) for result in self._results.values()]

    def _property(self, answer: Json, name: str) -> Any:
        value = answer.get(name)
        return float(str(value)) if name in self._reals and type(value) is int else value

    def _instructions(self, system: str | None) -> str:
        return "\n\n".join(filter(None, [system, self._framing]))

    def _close_and_validate(self) -> None:
        if self._schema is not None:
            self.fields["guided_json"] = closed(self._schema)
            with suppress(InferqError):
                self._validate()
                return
            # The compiler refuses some recursive objects once they are closed, and closing makes a schema longer.
            self.fields["guided_json"] = self._schema
        self._validate()
        if self._schema is not None:
            log.warning("The schema's inner objects cannot be closed, so answers may have keys that it does not list.")

    def _validate(self) -> None:
        request = self.kind.parse(self.body("?"))
        try:
            self.kind.validate(request)
        except InferqError as error:
            message = error.message.replace("guided_json", "--schema").replace("guided_choice", "--choices")
            raise InferqError(" ".join(message.split())) from None

    def _beginning(self, text: str, tokens: int) -> Any:
        """What can be kept of an answer that was cut off. Part of a choice is no choice."""
        if self._keeps_cut_off and text and "guided_choice" not in self.fields:
            with suppress(ValueError):
                return text if self._schema is None else from_json(text, allow_partial="trailing-strings")
        raise InferqError(f"The answer was cut off after {tokens} tokens, by --max-tokens or the model's context.")


def _is_cut_off(choice: Json) -> bool:
    return bool(choice["finish_reason"] == "length")


def _parsed(text: str) -> Any:
    jsontext.require_storable(value := jsontext.parse(text.encode()))
    return value


def _free(fields: Json, *taken: str) -> Json:
    """Refuses the fields that would be overwritten, and `n`, since a row has room for one answer."""
    for name in fields.keys() & {"model", "messages", "prompt", "n", *taken}:
        raise InferqError(f"The field {name} cannot be set: the table and the other options decide it.", param=name)
    return fields


def _read_choices(given: str | Sequence[str]) -> list[str]:
    rows = csv.reader(given.splitlines(), skipinitialspace=True) if isinstance(given, str) else [list(given)]
    if len(choices := list(dict.fromkeys(filter(None, (cell.strip() for row in rows for cell in row))))) < 2:
        raise InferqError("--choices needs two or more answers with commas between them, such as yes,no.")
    return choices
