"""Answers, tables and JSON on standard output."""

import json
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

from inferq.cli.terminal import for_terminal


def console(*, stderr: bool = False) -> Console:
    """One that takes strings as they are."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_text(text: str) -> None:
    """A file or a pipe gets the text exactly."""
    print(for_terminal(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A line for each row, however narrow the terminal, so that ids can be copied and lines searched."""
    table = Table(*map(Column, headings), box=None, pad_edge=False, show_header=bool(headings))
    for row in rows:
        table.add_row(*("-" if cell is None else " ".join(for_terminal(str(cell)).split()) for cell in row))
    wide = console()
    wide.width = sys.maxsize
    for line in wide.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
