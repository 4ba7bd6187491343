"""How a prompt becomes a request, and its response the cells of a row."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import CHAT, IMAGE
from inferq_shared.tables.choices import Choices
from inferq_shared.tables.framing import as_schema, by_property
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.schema import closed, is_real, read_schema

log = logging.getLogger(__name__)

# Labels should repeat, and a small model that loops should not hold up the night.
_TEXT_DEFAULTS = {"temperature": 0, "max_tokens": 1024}
_TEXT_OPTIONS = (
    "system",
    "schema",
    "choices",
    "image_column",
    "keep_cut_off",
    "truncate",
    "confidence",
    "calibrate",
    "gold",
)
_PROBABILITIES = "choice_probabilities"
# A string, or text parts.
Text = str | list[Json]
# The request fields that add to a response, each with its column and its value in a choice.
_RESULTS: dict[str, tuple[str, Callable[[Json], Any]]] = {
    "logprobs": ("logprobs", lambda choice: (choice["logprobs"] or {}).get("content")),
    _PROBABILITIES: (_PROBABILITIES, lambda choice: choice[_PROBABILITIES]),
    "tools": ("tool_calls", lambda choice: choice["message"].get("tool_calls")),
}


class ImageQuestion:
    kind = IMAGE
    columns = ["image"]
    choices = None

    def __init__(self, options: BatchOptions) -> None:
        for name in _TEXT_OPTIONS:
            if getattr(options, name):
                raise InferqError(f"An image model takes no --{name.replace('_', '-')}.")
        self.fields = free_fields(options.fields)
        if self.fields.get("response_format", "b64_json") != "b64_json":
            raise InferqError("response_format cannot be set: the images are written as files.")
        self.settings: Json = {"instructions": "", **self.fields}
        jsontext.require_storable([options.prompt, self.fields])
        self.kind.parse(self.body("?"))

    def body(self, prompt: Text, system: Text | None = None, images: Sequence[Json] = ()) -> Json:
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
            self._framing = (as_schema if options.resumes_version_1 else by_property)(self._schema)
        self.choices = None if options.choices is None else Choices(options.choices, bare=options.resumes_version_1)
        if self.choices:
            constraint, self._framing = self.choices.fields, self.choices.instructions
        # It is set anyway, and asking for it adds its column.
        given = {name: value for name, value in options.fields.items() if not (self.choices and name == _PROBABILITIES)}
        self.fields: Json = _TEXT_DEFAULTS | free_fields(given, *constraint) | constraint
        # What a run must share with an earlier one to resume it.
        self.settings: Json = {"instructions": self._instructions(options.system), **self.fields}
        jsontext.require_storable([options.prompt, self.settings])
        self._close_and_validate()
        self._keeps_cut_off = options.keep_cut_off
        self._properties: Json = (self._schema or {}).get("properties", {})
        # A column's type should not depend on whether the model happened to write 4 or 4.5.
        self._reals = {name for name, value in self._properties.items() if options.writes_types and is_real(value)}
        self._results = dict(result for name, result in _RESULTS.items() if given.get(name))
        if options.keep_cut_off:
            self._results["cut_off"] = _is_cut_off
        self._truncates = options.truncate
        self._scores = self._score_columns(options)
        answers = self._properties or ["answer", *self._scores]
        self.columns = [*answers, *self._results, *(["truncated"] if options.truncate else [])]

    def body(self, prompt: Text, system: Text | None = None, images: Sequence[Json] = ()) -> Json:
        instructions = (
            self._instructions(system)
            if not isinstance(system, list)
            else [*system, *_parts(f"\n\n{self._framing}".rstrip())]
        )
        first = [{"role": "system", "content": instructions}] if instructions else []
        content = [*images, *_parts(prompt)] if images else prompt
        return {**self.fields, "messages": [*first, {"role": "user", "content": content}]}

    def label_cells(self, label: str, probabilities: dict[str, float]) -> list[Any]:
        """The first of a row's cells."""
        values = {"confidence": round(probabilities.get(label, 0), 4), _PROBABILITIES: probabilities}
        return [label, *(values[name] for name in self._scores)]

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
        if self.choices:
            values = self.label_cells(
                self.choices.label(text), self.choices.probabilities(choice) if self._scores else {}
            )
        truncated = [response.get("truncated", False)] if self._truncates else []
        return [*values, *(result(choice) for result in self._results.values()), *truncated]

    def _score_columns(self, options: BatchOptions) -> list[str]:
        if (options.confidence or options.calibrate or options.gold) and not self.choices:
            raise InferqError("--confidence, --calibrate and --gold need --choices.")
        wanted = {"confidence": options.confidence, _PROBABILITIES: self.choices and options.fields.get(_PROBABILITIES)}
        if (any(wanted.values()) or options.calibrate) and options.resumes_version_1:
            raise InferqError("The unfinished run was sent without probabilities. Add --force to start it again.")
        return [name for name, is_wanted in wanted.items() if is_wanted]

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


def _parts(text: Text) -> list[Json]:
    return [{"type": "text", "text": text}] if isinstance(text, str) else text


def _is_cut_off(choice: Json) -> bool:
    return bool(choice["finish_reason"] == "length")


def _parsed(text: str) -> Any:
    jsontext.require_storable(value := jsontext.parse(text.encode()))
    return value


def free_fields(fields: Json, *taken: str) -> Json:
    """Refuses the fields that would be overwritten, and `n`, since a row has room for one answer."""
    for name in fields.keys() & {"model", "messages", "prompt", "n", *taken}:
        raise InferqError(f"The field {name} cannot be set: the table and the other options decide it.", param=name)
    return fields
