"""The rule for request bodies: a field is honoured or refused by name, unless it cannot change the answer."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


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
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }


class RequestBody(Body):
    """The request of a job of any kind."""

    model: str | None = None
