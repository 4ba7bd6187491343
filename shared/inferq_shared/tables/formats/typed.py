"""Tables whose columns have types: Parquet files and data frames."""

import base64
import datetime
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from inferq_shared.tables.table import Added, Table, as_text

# Objects with more keys than this between them are maps, which make no useful struct.
_MAX_FIELDS = 100


@dataclass
class Columnar(Table):
    """Its `rows` are empty, and a column becomes Python values only when it is read: most never are."""

    load: Callable[[int], Iterable[Any]] = field(kw_only=True)
    has_header: bool = False
    _loaded: dict[int, list[Any]] = field(default_factory=dict, init=False)

    def value(self, index: int, column: int) -> Any:
        if column not in self._loaded:
            self._loaded[column] = list(map(_plain, self.load(column)))
        return self._loaded[column][index]

    def by_rows(self) -> Table:
        columns = range(len(self.columns))
        return Table(self.columns, [[self.value(index, n) for n in columns] for index in range(len(self.rows))])


def added_columns(added: Added, indexes: Iterable[int]) -> dict[str, list[Any]]:
    """The values of each new column in these rows, each of one type."""
    blank = [None] * len(added.columns)
    rows = [added.rows.get(index, blank) for index in indexes]
    return {name: of_one_type([row[n] for row in rows]) for n, name in enumerate(added.columns)}


def of_one_type(values: list[Any]) -> list[Any]:
    """The values if a typed column can hold them all unchanged, and otherwise their text."""
    return values if _fit_one_type(values) else [None if value is None else as_text(value) for value in values]


def _fit_one_type(values: list[Any]) -> bool:
    present = [value for value in values if value is not None]
    types = set(map(type, present))
    if types <= {int, float}:
        exact = 2**53 if float in types else 2**63
        return all(abs(value) < exact for value in present if type(value) is int)
    if types == {list}:
        return _fit_one_type([item for value in present for item in value])
    if types == {dict}:
        keys = {key for value in present for key in value}
        return 0 < len(keys) <= _MAX_FIELDS and all(_fit_one_type([v.get(key) for v in present]) for key in keys)
    return len(types) == 1


def _plain(value: Any, nested: bool = False) -> Any:
    """A value that a prompt and every output can hold. NaN is empty."""
    match value:
        case None | str() | bool() | int():
            return value
        case float() | np.floating():
            # By its text, so that a float32 of 0.1 does not gain digits.
            return None if math.isnan(value) else float(str(value))
        case np.integer() | np.bool_():
            return value.item()
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
        case Mapping():
            return {str(key): _plain(item, True) for key, item in value.items()}
        case list() | tuple() | np.ndarray():
            return [_plain(item, True) for item in value]
        case Decimal():
            return value
        # A workbook has no time zones, and JSON no dates.
        case datetime.date() | datetime.time() if not nested and not getattr(value, "tzinfo", None):
            return value
    return as_text(value)
