"""Parquet, through the extra [parquet]."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError, describe
from inferq_shared.tables.formats.extras import import_extra
from inferq_shared.tables.formats.typed import Columnar, added_columns, of_one_type
from inferq_shared.tables.table import Added, Table, as_text, new_columns, width

_BUFFER_BYTES = 2**20


@dataclass
class Parquet(Columnar):
    # The output is this with more columns, so every type and the file's metadata stay.
    arrow: Any = field(kw_only=True)


def require_library() -> Any:
    return import_extra("pyarrow.parquet", "parquet")


def read(path: Path, size: int | None) -> Iterator[Table]:
    require_library()
    import pyarrow

    offset = 0
    try:
        for arrow in _pieces(path, size):
            load = partial(_values, arrow)
            yield Parquet(arrow.column_names, [[]] * arrow.num_rows, load=load, arrow=arrow, offset=offset)
            offset += arrow.num_rows
    except (pyarrow.ArrowException, OSError) as error:
        raise InferqError(f"{path} is damaged, or is not Parquet ({describe(error)}).") from None


def _pieces(path: Path, size: int | None) -> Iterator[Any]:
    library = require_library()
    import pyarrow.dataset

    if not size:
        yield library.read_table(path) if path.is_dir() else library.ParquetFile(path).read()
        return
    if path.is_dir():
        dataset = pyarrow.dataset.dataset(path, partitioning="hive")
        batches = (
            batch
            for file in dataset.get_fragments()
            for batch in file.to_batches(dataset.schema, batch_size=size, batch_readahead=0, use_threads=False)
        )
    else:
        batches = library.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False).iter_batches(size)
    yield from (pyarrow.Table.from_batches([batch]) for batch in batches)


def write(path: Path, table: Table, added: Added) -> None:
    library = require_library()
    import pyarrow

    indexes = _written_rows(table, added)
    if isinstance(table, Parquet):
        arrow = table.arrow
    else:
        arrow = pyarrow.table([_array(values) for values in _columns(table, indexes)], _names(table, added))
    for name, values in added_columns(added, indexes).items():
        arrow = arrow.append_column(name, _array(values))
    library.write_table(arrow, path)


def write_parts(
    path: Path, tables: Callable[[], Iterator[Table]], parts: Iterator[tuple[Table, Added]], added_types: list[str]
) -> None:
    """A row group for each part. `tables` reads the parts' tables again, and a type may be "vector"."""
    library = require_library()
    import pyarrow

    new_types = [pyarrow.list_(pyarrow.float32()) if name == "vector" else name for name in added_types]
    with ExitStack() as stack:
        writer, own_types = None, list[Any]()
        for table, added in parts:
            indexes = _written_rows(table, added)
            if isinstance(table, Parquet):
                arrow = table.arrow
            else:
                own_types = own_types or _common_types(tables())
                arrays = map(_array_of_type, _columns(table, indexes), own_types)
                arrow = pyarrow.table(list(arrays), _names(table, added))
            for place, (name, kind) in enumerate(zip(added.columns, new_types, strict=True)):
                values = [added.rows[index][place] if index in added.rows else None for index in indexes]
                arrow = arrow.append_column(name, pyarrow.array(values, kind))
            # A dictionary of a vector's numbers would be larger than they are.
            plain = [field.name for field in arrow.schema if not pyarrow.types.is_nested(field.type)]
            writer = writer or stack.enter_context(library.ParquetWriter(path, arrow.schema, use_dictionary=plain))
            writer.write_table(arrow)


def _written_rows(table: Table, added: Added) -> list[int]:
    return [n for n, row in enumerate(table.rows) if isinstance(table, Parquet) or n in added.rows or width(row)]


def _names(table: Table, added: Added) -> list[str]:
    return new_columns([name or "column" for name in table.columns], added.columns)


def _columns(table: Table, indexes: Iterable[int]) -> Iterator[list[Any]]:
    rows = [table.rows[index] for index in indexes]
    for n in range(len(table.columns)):
        yield of_one_type([_floats(row[n]) if n < len(row) else None for row in rows])


def _common_types(tables: Iterator[Table]) -> list[Any]:
    """For each column, a type that holds its values in every part. Failing any other, that is text."""
    import pyarrow

    common: dict[int, Any] = {}
    for table in tables:
        for n, values in enumerate(_columns(table, range(len(table.rows)))):
            kinds = common.get(n, pyarrow.null()), pyarrow.array(values).type
            try:
                schemas = [pyarrow.schema({"column": kind}) for kind in kinds]
                common[n] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except pyarrow.ArrowException:
                common[n] = pyarrow.string()
    return [pyarrow.string() if pyarrow.types.is_null(kind) else kind for kind in common.values()]


def _array_of_type(values: list[Any], kind: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_string(kind):
        values = [None if value is None else as_text(value) for value in values]
    try:
        return pyarrow.array(values, kind)
    except pyarrow.ArrowInvalid as error:
        raise InferqError(
            f"A column's values do not fit one type: {error}. Name a .jsonl file as the output."
        ) from None


def _values(arrow: Any, place: int) -> list[Any]:
    import pyarrow

    column = arrow.column(place)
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
