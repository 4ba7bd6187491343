"""Chooses a reader or a writer by a file's suffix."""

from collections.abc import Collection, Iterator
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats import delimited, folder, lines, parquet, records, workbook
from inferq_shared.tables.formats.typed import Columnar
from inferq_shared.tables.options import NO_FILE, BatchOptions
from inferq_shared.tables.table import Added, Table, width

OUTPUT_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")


def read_table(options: BatchOptions, names: Collection[str]) -> Table:
    """`names` are the columns that the prompt asks for. They show which row is the header."""
    (table,) = read_parts(options, names, None)
    if not (table.rows if isinstance(table, Columnar) else any(map(width, table.rows))):
        raise InferqError(f"{options.source} has no rows to answer.")
    return table


def require_writable(options: BatchOptions, table: Table) -> None:
    if (suffix := options.output_suffix) not in OUTPUT_SUFFIXES:
        known = ", ".join(OUTPUT_SUFFIXES)
        if options.output_format:
            raise InferqError(f"--output-format must be one of {known.replace('.', '')}.")
        if options.output != NO_FILE:
            raise InferqError(f"{options.output} must end in one of {known}, or be a folder for images.")
    if suffix == ".xlsx" and len(table.above) + 1 + len(table.rows) > workbook.MAX_ROWS:
        raise InferqError(f"A sheet holds {workbook.MAX_ROWS:,} rows. Name a .csv file as the output.")
    if suffix == ".parquet":
        parquet.require_library()


def write_table(path: Path, suffix: str, table: Table, added: Added, piped: bool = False) -> None:
    if suffix == ".parquet":
        parquet.write(path, table, added)
        return
    table = table.by_rows() if isinstance(table, Columnar) else table
    match suffix:
        case ".xlsx":
            workbook.write(path, table, added)
        case ".jsonl":
            records.write(path, table, added)
        case _:
            delimited.write(path, table, added, suffix, piped)


def read_parts(options: BatchOptions, names: Collection[str], size: int | None) -> Iterator[Table]:
    """The table in parts of `size` rows, each with all the columns. A workbook or a folder is one part."""
    path, suffix = options.source, options.input_suffix
    if options.sheet and suffix != ".xlsx":
        raise InferqError(f"--sheet is for an .xlsx file, and {path} is not one.")
    if options.reads_folder:
        return iter([folder.read(options, names)])
    match suffix:
        case ".txt" if options.resumes_version_1 or not lines.has_header(path, names, options.encoding):
            return lines.read(path, options.encoding, size)
        case ".csv" | ".tsv" | ".txt":
            return delimited.read(path, suffix, names, options.encoding, size)
        case ".xlsx":
            return iter([workbook.read(path, names, options.sheet)])
        case ".jsonl" | ".ndjson" | ".json":
            return records.read(path, options.encoding, size)
        case ".parquet":
            return parquet.read(path, size)
    raise InferqError(
        f"{path} cannot be read. Give a folder, or a csv, tsv, xlsx, jsonl, parquet or txt file. "
        "If its suffix does not say which, add --input-format."
    )
