"""Chooses a reader or a writer by a file's suffix."""

from collections.abc import Collection
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats import delimited, photos, records, workbook
from inferq_shared.tables.formats.text import open_text
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.table import Added, Table

OUTPUT_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")


def read_table(options: BatchOptions, names: Collection[str]) -> Table:
    """`names` are the columns that the prompt asks for. They show which row is the header."""
    path, suffix = options.source, options.source.suffix.lower()
    if options.sheet and suffix != ".xlsx":
        raise InferqError(f"--sheet is for an .xlsx file, and {path} is not one.")
    if path.is_dir():
        return photos.read(path, options.output)
    match suffix:
        case ".csv" | ".tsv":
            return delimited.read(path, names, options.encoding)
        case ".xlsx":
            return workbook.read(path, names, options.sheet)
        case ".jsonl" | ".ndjson" | ".json":
            return records.read(path, options.encoding)
        case ".txt":
            with open_text(path, options.encoding) as file:
                rows = [[line.removesuffix("\n")] if line.strip() else [] for line in file]
            return Table(["prompt"], rows, has_header=False)
    raise InferqError(f"{path} cannot be read. Give a .csv, .tsv, .xlsx, .jsonl or .txt file, or a folder of photos.")


def require_writable(output: Path, table: Table) -> None:
    if output.suffix.lower() not in OUTPUT_SUFFIXES:
        raise InferqError(f"{output} must end in one of {', '.join(OUTPUT_SUFFIXES)}, or be a folder for images.")
    if output.suffix.lower() == ".xlsx" and len(table.above) + 1 + len(table.rows) > workbook.MAX_ROWS:
        raise InferqError(f"A sheet holds {workbook.MAX_ROWS:,} rows. Name a .csv file as the output.")


def write_table(path: Path, suffix: str, table: Table, added: Added) -> None:
    match suffix.lower():
        case ".xlsx":
            workbook.write(path, table, added)
        case ".jsonl":
            records.write(path, table, added)
        case other:
            delimited.write(path, table, added, other)
