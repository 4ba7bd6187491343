"""The rule for the `custom_id` of a batch file's lines, for the gateway and the command line alike."""

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json

_MAX_CHARS = 1024


class CustomIds:
    def __init__(self) -> None:
        self._first_lines: dict[str, int] = {}

    def add(self, record: Json, number: int) -> None:
        """Raises InferqError, with a message that names the line, unless its id is usable and new."""
        custom_id = record.get("custom_id")
        if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _MAX_CHARS:
            message = f"Line {number} needs a custom_id: a string of 1 to {_MAX_CHARS} characters."
            raise InferqError(message, "invalid_custom_id", "custom_id")
        try:
            jsontext.require_storable(custom_id)
        except InferqError as error:
            raise error.prefixed(f"Line {number}: ") from None
        if (first := self._first_lines.setdefault(custom_id, number)) != number:
            message = f"Line {number} repeats the custom_id {custom_id!r} of line {first}."
            raise InferqError(message, "duplicate_custom_id", "custom_id")
