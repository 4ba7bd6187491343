"""What the user asked for."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError


@dataclass(frozen=True)
class BatchOptions:
    source: Path
    output: Path
    prompt: str | None = None
    system: str | None = None
    schema: Path | None = None
    choices: str | None = None
    models: list[str] = field(default_factory=list)
    # Sent with every request.
    fields: dict[str, Any] = field(default_factory=dict)
    low_detail: bool = False
    sheet: str | None = None
    encoding: str | None = None
    limit: int | None = None


def request_fields(assignments: list[str], **named: object) -> dict[str, Any]:
    fields = {name: value for name, value in named.items() if value is not None}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or name in ("model", "messages", "prompt", "n"):
            raise InferqError(f"--set {assignment}: expected NAME=VALUE, for any field but model, messages, prompt, n.")
        try:
            fields[name] = json.loads(text)
        except ValueError:
            fields[name] = text
    return fields
