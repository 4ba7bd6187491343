"""The rule for request bodies: a field is honoured or refused by name, unless it cannot change the answer."""

from functools import cache
from typing import Any, ClassVar

from pydantic import AliasChoices, BaseModel, ConfigDict, model_validator


class Body(BaseModel):
    """A JSON object in which null means absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # Fields that cannot change the answer, whatever their value.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Fields that inferq does not implement, with the values that ask for nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("expected a JSON object")
        given = {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }
        for name, other in _second_spellings(cls):
            if name in given and other in given and given.pop(other) != given[name]:
                raise ValueError(f"{name} and {other} are one field, and their values differ")
        return given


class OpenBody(Body):
    """A message, a tool or a part of one. Clients keep notes of their own there, so unknown keys are ignored."""

    model_config = ConfigDict(extra="ignore")


class RequestBody(Body):
    """The request of a job of any kind."""

    model: str | None = None


@cache
def _second_spellings(body: type[Body]) -> list[tuple[str, str]]:
    aliases = (field.validation_alias for field in body.model_fields.values())
    spellings = (alias.choices for alias in aliases if isinstance(alias, AliasChoices))
    return [(str(first), str(other)) for first, *others in spellings for other in others]
