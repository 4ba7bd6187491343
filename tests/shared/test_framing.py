"""What --schema tells the model."""

import enum
import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from inferq_shared.tables.framing import by_property


class Mood(enum.Enum):
    good = "très bien"
    bad = "bad"


class Place(BaseModel):
    city: str


class Review(BaseModel):
    """A guest's review."""

    mood: Mood = Field(description="how they feel")
    stars: Literal[1, 2]
    place: Place


def test_enums_are_listed_as_they_will_be_written_and_nothing_else_is_left_out():
    *paragraphs, definitions = by_property(Review.model_json_schema()).split("\n\n")
    assert paragraphs[1:] == [
        "A guest's review.",
        'For "mood" (how they feel), choose the best of these:\n"mood": "très bien"\n"mood": "bad"',
        'For "stars", choose the best of these:\n"stars": 1\n"stars": 2',
        'For "place", give a value that fits this schema: {"$ref":"#/$defs/Place"}',
    ]
    assert "city" in json.loads(definitions.removeprefix("Definitions: "))["$defs"]["Place"]["properties"]


@pytest.mark.parametrize(
    "schema",
    [{"enum": [1, 2]}, {"properties": {"a": True}}, {"properties": {"a": {"enum": [1]}}, "anyOf": [{"required": []}]}],
)
def test_any_other_schema_is_shown_whole(schema):
    assert json.loads(by_property(schema).partition(": ")[2]) == schema
