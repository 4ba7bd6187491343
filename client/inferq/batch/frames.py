"""`inferq batch` for a pandas or Polars frame. Neither library is imported unless the caller has done so."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from inferq.batch.resume import claim_unnamed
from inferq.batch.run import answer
from inferq.connection import Connection
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.formats.typed import Columnar, added_columns
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.rows import Rows
from inferq_shared.tables.source import Failures, RecordOf
from inferq_shared.tables.table import Added, as_text

log = logging.getLogger(__name__)

Frame = TypeVar("Frame")
Schema = type[BaseModel] | Mapping[str, Any] | str | PathLike[str]

_OPTION = re.compile(
    r"--(prompt|system|schema|choices|image-column|paths-as-text|low-detail|confidence|calibrate|gold)\b"
)


def table(
    connection: Connection,
    frame: Frame,
    prompt: str,
    *,
    system: str | None = None,
    choices: Iterable[Any] | None = None,
    schema: Schema | None = None,
    model: str | Sequence[str] | None = None,
    image_column: str | None = None,
    paths_as_text: bool = False,
    low_detail: bool = False,
    keep_cut_off: bool = False,
    truncate: bool = False,
    confidence: bool = False,
    calibrate: bool = False,
    gold: str | None = None,
    limit: int | None = None,
    force: bool = False,
    **fields: Any,
) -> Frame:
    """A copy of the frame with the answers' columns and `error`. The options are the command's, and `fields` its --set.

    Repeating a call that was interrupted, or in which rows failed, sends only what is missing. With `force`, the
    answers of a call that ended with failed rows are not used again.
    """
    library = _library(frame)
    if limit is not None and limit < 1:
        raise InferqError("limit must be 1 or more.", param="limit")
    options = BatchOptions(
        prompt=prompt,
        system=system,
        schema=None if schema is None else _schema(schema),
        choices=None if choices is None else _choices(choices),
        models=list(dict.fromkeys([model] if isinstance(model, str) else model or [])),
        fields=_json({name: value for name, value in fields.items() if value is not None}),
        low_detail=low_detail,
        limit=limit,
        image_column=image_column,
        paths_as_text=paths_as_text,
        keep_cut_off=keep_cut_off,
        truncate=truncate,
        confidence=confidence,
        calibrate=calibrate,
        gold=gold,
    )
    try:
        rows = Rows(options, Columnar(library.names, [[]] * library.length, load=library.values))
    except InferqError as error:
        message = _OPTION.sub(lambda found: found[1].replace("-", "_"), error.message)
        raise InferqError(message, error.code, error.param) from None
    added = _answers(connection, rows, options, force)
    return cast(Frame, library.extended(added_columns(added, range(library.length))))


def _answers(connection: Connection, rows: Rows, options: BatchOptions, force: bool) -> Added:
    keys = {request.key for request in rows.requests()}
    added = Added([], {})

    def deliver(record_of: RecordOf) -> Failures:
        nonlocal added
        added, failures = rows.answers(record_of)
        if failures.first:
            log.warning(failures.describe("repeating the call"))
        return failures

    with claim_unnamed(connection.url, {"limit": options.limit, **rows.settings}, keys, force) as claim:
        answer(connection, rows, options, keys, claim, deliver)
    return added


class _Pandas:
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.length = len(frame)
        # Under several levels of headers, a name is a tuple.
        self.names = [" ".join(map(str, n)).strip() if isinstance(n, tuple) else str(n) for n in frame.columns]

    def values(self, column: int) -> Iterable[Any]:
        series = self._frame.iloc[:, column]
        return (None if missing else value for value, missing in zip(series.array, series.isna(), strict=True))

    def extended(self, columns: dict[str, list[Any]]) -> Any:
        pandas, frame = sys.modules["pandas"], self._frame.copy()
        for name, values in columns.items():
            # The nullable types, so that a failed row does not turn whole numbers into floats.
            kinds = frozenset(type(value) for value in values if value is not None)
            dtype = "Int64" if kinds == {int} else "boolean" if kinds == {bool} else None
            # With the frame's own index, nothing is aligned, and so its labels may repeat.
            frame[name] = pandas.Series(values, frame.index, dtype)
        return frame


class _Polars:
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.length = frame.height
        self.names = list(frame.columns)

    def values(self, column: int) -> Iterable[Any]:
        series = self._frame.to_series(column)
        return list(series.to_numpy() if series.dtype == sys.modules["polars"].Float32 else series.to_list())

    def extended(self, columns: dict[str, list[Any]]) -> Any:
        return self._frame.with_columns([self._series(name, values) for name, values in columns.items()])

    def _series(self, name: str, values: list[Any]) -> Any:
        polars = sys.modules["polars"]
        if all(value is None for value in values):
            return polars.Series(name, values, polars.String)
        # A Series would take its type, and a struct its fields, from the first value alone.
        return polars.from_dicts([{name: value} for value in values], infer_schema_length=None).to_series()


def _library(frame: object) -> _Pandas | _Polars:
    adapters: dict[str, Callable[[Any], _Pandas | _Polars]] = {"pandas": _Pandas, "polars": _Polars}
    for name, adapter in adapters.items():
        if (module := sys.modules.get(name)) and isinstance(frame, module.DataFrame):
            return adapter(frame)
    raise InferqError(f"table takes a pandas or Polars DataFrame, not {type(frame).__name__}.", param="frame")


def _schema(given: Schema) -> Path | Json:
    if isinstance(given, str | PathLike):
        return Path(given)
    if isinstance(given, Mapping):
        return _json(dict(given))
    if not (isinstance(given, type) and issubclass(given, BaseModel)):
        raise InferqError("schema takes a pydantic class, a dict or a file's path.", param="schema")
    schema = _json(given.model_json_schema())
    # A class that refers to itself is given as a reference, which has no properties to be columns.
    reference = schema.pop("$ref", None)
    return schema | schema["$defs"][reference.rpartition("/")[2]] if reference else schema


def _choices(given: Iterable[Any]) -> str | list[str]:
    if isinstance(given, str):
        return given
    choices = [as_text(choice.value if isinstance(choice, Enum) else choice) for choice in given]
    # A set's order differs from one process to the next, and the next must ask the same question to resume.
    return sorted(choices) if isinstance(given, set | frozenset) else choices


def _json(value: Json) -> Json:
    """As it will read from the pending file, where a tuple is a list and every key a string."""
    try:
        return dict(json.loads(json.dumps(value)))
    except (TypeError, ValueError) as error:
        raise InferqError(f"The request is not JSON: {error}.", "invalid_json") from None
