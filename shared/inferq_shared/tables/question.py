"""How a prompt becomes a request, and its response the cells of a row."""

import csv
import json
from typing import Any

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import CHAT, IMAGE, VISION
from inferq_shared.tables.formats.text import open_text
from inferq_shared.tables.options import BatchOptions

# Labels should repeat, and a small model that loops should not hold up the night.
_TEXT_DEFAULTS = {"temperature": 0, "max_tokens": 1024}


class ImageQuestion:
    kind = IMAGE
    system = ""
    columns = ["image"]

    def __init__(self, options: BatchOptions) -> None:
        if options.schema or options.choices or options.system:
            raise InferqError("An image model takes no --system, --schema or --choices.")
        self.fields = options.fields
        jsontext.require_storable([options.prompt, self.fields])
        self.kind.parse(self.body("?"))

    def body(self, prompt: str, photo: Json | None = None) -> Json:
        return {**self.fields, "prompt": prompt, "response_format": "b64_json"}


class TextQuestion:
    def __init__(self, options: BatchOptions) -> None:
        if options.schema and options.choices is not None:
            raise InferqError("Give --schema or --choices, not both.")
        self.kind = VISION if options.source.is_dir() else CHAT
        self.fields: Json = _TEXT_DEFAULTS | options.fields
        self._schema = _read_schema(options)
        # The model does not see a constraint, so it is told too. The system message is computed once for all rows.
        instructions = [options.system]
        if self._schema is not None:
            self.fields["guided_json"] = self._schema
            shown = json.dumps(self._schema, ensure_ascii=False, separators=(",", ":"))
            instructions.append(f"Answer in JSON that fits this schema: {shown}")
        if options.choices is not None:
            self.fields["guided_choice"] = choices = _read_choices(options.choices)
            instructions.append(f"Answer with one of: {', '.join(choices)}.")
        self.system = "\n\n".join(filter(None, instructions))
        jsontext.require_storable([options.prompt, self.system, self.fields])
        request = self.kind.parse(self.body("?"))
        try:
            self.kind.validate(request)
        except InferqError as error:
            message = error.message.replace("guided_json", "--schema").replace("guided_choice", "--choices")
            raise InferqError(" ".join(message.split())) from None
        self._properties = list((self._schema or {}).get("properties", ()))
        self.columns = self._properties or ["answer"]

    def body(self, prompt: str, photo: Json | None = None) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        content = [photo, {"type": "text", "text": prompt}] if photo else prompt
        return {**self.fields, "messages": [*system, {"role": "user", "content": content}]}

    def cells(self, response: Json) -> list[Any]:
        """A text answer, as a value for each of `columns`."""
        choice = response["choices"][0]
        if choice["finish_reason"] == "length":
            tokens = response["usage"]["completion_tokens"]
            raise InferqError(f"The answer was cut off after {tokens} tokens, by --max-tokens or the model's context.")
        if not (text := (choice["message"]["content"] or "").strip()):
            raise InferqError("The answer was empty.")
        if self._schema is None:
            return [text]
        jsontext.require_storable(value := jsontext.parse(text.encode()))
        if self._properties and not isinstance(value, dict):
            raise InferqError('The answer is not an object. Give the schema "type": "object".')
        return [value.get(name) for name in self._properties] or [value]


def _read_schema(options: BatchOptions) -> Json | None:
    if not options.schema:
        return None
    with open_text(options.schema) as file:
        text = file.read()
    try:
        schema = jsontext.parse(text.encode())
    except InferqError as error:
        raise InferqError(f"{options.schema}: {error}") from None
    keywords = {"type", "properties", "enum", "$ref", "anyOf", "oneOf", "allOf"}
    if not isinstance(schema, dict) or not keywords & schema.keys():
        example = '{"properties": {"stars": {"type": "integer"}}}'
        raise InferqError(f"{options.schema} is not a JSON Schema. One looks like {example}.")
    if isinstance(schema.get("properties"), dict):
        # Each property is a column to fill, and any other would have nowhere to go.
        return {"type": "object", "required": list(schema["properties"]), "additionalProperties": False, **schema}
    return schema


def _read_choices(text: str) -> list[str]:
    cells = (cell.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for cell in row)
    if len(choices := list(dict.fromkeys(filter(None, cells)))) < 2:
        raise InferqError("--choices needs two or more answers with commas between them, such as yes,no.")
    return choices
