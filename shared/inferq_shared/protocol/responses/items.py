"""The items of a conversation, as callers send them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from inferq_shared.ids import new_id
from inferq_shared.limits import MAX_PARTS
from inferq_shared.protocol.body import OpenBody
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.messages import ImageUrl

ID_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_", "function_call_output": "fco_"}


def only_types(what: str, *types: str) -> BeforeValidator:
    """Refuses any other `type` by its name, in place of a complaint about each field that it lacks."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in types:
            raise ValueError(f"the {what} type {given.get('type')!r} is not supported; expected {', '.join(types)}")
        return given

    return BeforeValidator(check)


class Text(OpenBody):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(OpenBody):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Image(OpenBody):
    type: Literal["input_image"]
    image_url: Annotated[str, AfterValidator(lambda url: ImageUrl(url=url).url)]
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _not_a_file(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id"):
            raise ValueError("file_id is not supported; send the picture as image_url")
        return data


Part = Annotated[
    Text | Refusal | Image,
    Field(discriminator="type"),
    only_types("content", "input_text", "input_image", "output_text", "refusal", "text"),
]
_Parts = Annotated[list[Part], Field(max_length=MAX_PARTS, fail_fast=True)]
Content = Annotated[
    _Parts,
    BeforeValidator(
        lambda given: [{"type": "input_text", "text": given}] if isinstance(given, str) else given,
        json_schema_input_type=str | _Parts,
    ),
]
Texts = Annotated[list[Text], Field(max_length=MAX_PARTS, fail_fast=True)]


def output_text(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _spelled(part: Text | Refusal | Image, by_model: bool = False) -> Json:
    if isinstance(part, Image):
        return part.model_dump()
    return output_text(part.text, []) if by_model else {"type": "input_text", "text": part.text}


class Message(OpenBody):
    type: Literal["message"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def fields(self) -> Json:
        return {"role": self.role, "content": [_spelled(part, self.role == "assistant") for part in self.content]}


class Reasoning(OpenBody):
    type: Literal["reasoning"]
    id: str | None = None
    summary: Texts = []
    content: Texts = []

    def fields(self) -> Json:
        return {
            "summary": [{"type": "summary_text", "text": part.text} for part in self.summary],
            "content": [{"type": "reasoning_text", "text": part.text} for part in self.content],
        }


class FunctionCall(OpenBody):
    type: Literal["function_call"]
    id: str | None = None
    call_id: str
    name: str
    arguments: str = "{}"

    def fields(self) -> Json:
        return {"call_id": self.call_id, "name": self.name, "arguments": self.arguments}


class FunctionCallOutput(OpenBody):
    type: Literal["function_call_output"]
    id: str | None = None
    call_id: str
    output: Content

    def fields(self) -> Json:
        match self.output:
            case [Text(text=text)]:
                return {"call_id": self.call_id, "output": text}
        return {"call_id": self.call_id, "output": [_spelled(part) for part in self.output]}


class Reference(OpenBody):
    """Stands for an item of a stored response's output."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """Messages and references may leave their type out."""
    if isinstance(item, dict) and item.get("type") is None:
        return {**item, "type": "item_reference" if "id" in item and "role" not in item else "message"}
    return item


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionCallOutput | Reference,
    Field(discriminator="type"),
    only_types("item", *ID_PREFIXES, "item_reference"),
    BeforeValidator(_with_type),
]


def item_to_json(item: Message | Reasoning | FunctionCall | FunctionCallOutput) -> Json:
    return {"id": item.id, "type": item.type, "status": "completed", **item.fields()}


def with_unique_ids(items: list[Json]) -> list[Json]:
    """An id is the cursor of a list of items, but callers leave ids out, and some give every item the same."""
    by_id: dict[str, Json] = {}
    for item in items:
        item_id = item["id"] if item["id"] and item["id"] not in by_id else new_id(ID_PREFIXES[item["type"]])
        by_id[item_id] = {**item, "id": item_id}
    return list(by_id.values())
