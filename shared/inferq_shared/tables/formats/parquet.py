"""Parquet, through the extra [parquet]."""

from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError, describe
from inferq_shared.tables.formats.extras import import_extra
from inferq_shared.tables.formats.typed import Columnar, added_columns, of_one_type
from inferq_shared.tables.table import Added, Table, new_columns, width


@dataclass
class Parquet(Columnar):
    # The output is this with more columns, so every type and the file's metadata stay.
    arrow: Any = field(kw_only=True)


def require_library() -> Any:
    return import_extra("pyarrow.parquet", "parquet")


def read(path: Path) -> Parquet:
    library = require_library()
    import pyarrow

    try:
        arrow = library.read_table(path) if path.is_dir() else library.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InferqError(f"{path} is damaged, or is not Parquet ({describe(error)}).") from None
    return Parquet(arrow.column_names, [[]] * arrow.num_rows, load=lambda n: _values(arrow.column(n)), arrow=arrow)


def write(path: Path, table: Table, added: Added) -> None:
    library = require_library()
    import pyarrow

    if isinstance(table, Parquet):
        arrow, indexes = table.arrow, list(range(len(table.rows)))
    else:
        indexes = [index for index, row in enumerate(table.rows) if index in added.rows or width(row)]
        names = new_columns([name or "column" for name in table.columns], added.columns)
        rows = [table.rows[index] for index in indexes]
        columns = ([_floats(row[n]) if n < len(row) else None for row in rows] for n in range(len(names)))
        arrow = pyarrow.table([_array(of_one_type(values)) for values in columns], names)
    for name, values in added_columns(added, indexes).items():
        arrow = arrow.append_column(name, _array(values))
    library.write_table(arrow, path)


def _values(column: Any) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):
        return list(column.to_numpy())
    # Python's times stop at microseconds.
    if getattr(column.type, "unit", None) == "ns":
        if pyarrow.types.is_timestamp(column.type):
            column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
        else:
            make = pyarrow.duration if pyarrow.types.is_duration(column.type) else pyarrow.time64
            column = column.cast(make("us"), safe=False)
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        raise InferqError(f"A column of the type {column.type} cannot be read: {error}") from None


def _array(values: list[Any]) -> Any:
    import pyarrow

    array = pyarrow.array(values)
    # So that `error` has the same type whether or not a row failed.
    return array.cast(pyarrow.string()) if pyarrow.types.is_null(array.type) else array


def _floats(value: Any) -> Any:
    """The reader of JSON Lines keeps a number's spelling, as a Decimal."""
    if isinstance(value, list):
        return list(map(_floats, value))
    if isinstance(value, dict):
        return {key: _floats(item) for key, item in value.items()}
    return float(value) if isinstance(value, Decimal) else value
