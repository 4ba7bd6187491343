"""What the model would read, with nothing sent."""

import json
from dataclasses import replace

from inferq.batch.inputs import opened, source_for
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.options import BatchOptions

_ROWS = 5


def previews(options: BatchOptions) -> list[Json]:
    with opened(replace(options, limit=options.limit or _ROWS)) as options:
        return list(source_for(options).previews())


def as_text(preview: Json) -> str:
    lines = [f"--- {preview['row']} ---"]
    if preview["picture"]:
        lines.append(f"[picture] {preview['picture']}")
    for message in preview["messages"]:
        content = message.get("content")
        lines.append(f"[{message.get('role')}] {content if isinstance(content, str) else json.dumps(content)}")
    return "\n".join(lines) + "\n"
