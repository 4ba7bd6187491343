"""How --schema tells the model what to write. benchmarks/labels.py measures it."""

import json
from typing import Any

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.rewriting import referenced

_DEFINITIONS = ("$defs", "definitions")
_OF_PLAIN_OBJECTS = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}


def as_schema(schema: Json) -> str:
    return f"Answer in JSON that fits this schema: {_compact(schema)}"


def by_property(schema: Json) -> str:
    """A small model picks an enum's value far better from lines like those that it will write than from a schema."""
    properties = schema.get("properties")
    if not isinstance(properties, dict) or schema.keys() - _OF_PLAIN_OBJECTS - set(_DEFINITIONS):
        return as_schema(schema)
    enums = {name: found for name, value in properties.items() if (found := _enum(value, schema))}
    if not enums:
        return as_schema(schema)
    paragraphs = ["Read the user's text, and reply with a JSON object.", schema.get("description")]
    for name, value in properties.items():
        key = _compact(name)
        if enum := enums.get(name):
            about = f" ({enum['description']})" if enum.get("description") else ""
            lines = (f"{key}: {_compact(option)}" for option in enum["enum"])
            paragraphs.append("\n".join([f"For {key}{about}, choose the best of these:", *lines]))
        else:
            paragraphs.append(f"For {key}, give a value that fits this schema: {_compact(value)}")
    if any('"$ref"' in _compact(value) for name, value in properties.items() if name not in enums):
        paragraphs.append(f"Definitions: {_compact({key: schema[key] for key in _DEFINITIONS if key in schema})}")
    return "\n\n".join(map(str, filter(None, paragraphs)))


def _enum(value: Any, root: Json) -> Json | None:
    """pydantic puts an Enum class among the definitions."""
    if not isinstance(value, dict):
        return None
    target = referenced(value.get("$ref"), root)
    whole = (target if isinstance(target, dict) else {}) | value
    return whole if isinstance(whole.get("enum"), list) else None


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
