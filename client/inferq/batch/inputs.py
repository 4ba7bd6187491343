"""Opens the command's input."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.tables.embeddings import Embeddings
from inferq_shared.tables.formats import OUTPUT_SUFFIXES
from inferq_shared.tables.options import NO_FILE, BatchOptions
from inferq_shared.tables.request_file import RequestFile, is_request_file
from inferq_shared.tables.rows import Rows
from inferq_shared.tables.source import BatchSource

_MAGIC = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}


@contextmanager
def opened(options: BatchOptions) -> Iterator[BatchOptions]:
    """The options with an input that can be read again and again, and with a format for each stream."""
    piped = options.source == NO_FILE or options.source.is_fifo()
    if not piped and not options.source.exists():
        raise InferqError(f"There is no file or folder {options.source}.")
    with _spooled(options) if piped else nullcontext(options) as options:
        if options.output == NO_FILE and not options.output_format:
            options = replace(options, output_format=_output_format(options))
        yield options


def source_for(options: BatchOptions) -> BatchSource:
    if is_request_file(options):
        return RequestFile(options)
    return Embeddings(options) if options.embed else Rows(options)


@contextmanager
def _spooled(options: BatchOptions) -> Iterator[BatchOptions]:
    standard = options.source == NO_FILE
    if standard and (not sys.stdin or sys.stdin.isatty()):
        raise InferqError("The input - is standard input. Pipe a table to the command, or name a file.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "standard input")
        with nullcontext(sys.stdin.buffer) if standard else options.source.open("rb") as pipe, path.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        try:
            yield replace(options, source=path, input_format=options.input_suffix or _format_of(path))
        except InferqError as error:
            raise InferqError(error.message.replace(folder + os.sep, ""), error.code, error.param) from None


def _format_of(path: Path) -> str:
    """Lines of text are never assumed: they look like a table of one column."""
    with path.open("rb") as file:
        start = file.read(4096)
    # Without its BOM and zeros, UTF-16 shows the same ASCII.
    line = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \r\n").partition(b"\n")[0]
    return _MAGIC.get(start[:4]) or ("jsonl" if line.startswith(b"{") else "tsv" if b"\t" in line else "csv")


def _output_format(options: BatchOptions) -> str:
    if options.embed:
        return "parquet" if options.input_suffix == ".parquet" else "jsonl"
    if options.input_suffix in (".ndjson", ".json") or is_request_file(options):
        return "jsonl"
    return options.input_suffix if options.input_suffix in OUTPUT_SUFFIXES and not options.reads_folder else "csv"
