"""The command's options. It imports what it needs when it runs, so that --help is quick."""

from pathlib import Path
from typing import Annotated

import typer

from inferq.options import Url


def batch(
    file: Annotated[Path, typer.Argument(help="An OpenAI batch file: JSON Lines.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the results, in input order.")],
    url: Url = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the output file.")] = False,
) -> None:
    """Run a file of requests. If interrupted, the same command picks the batch up again."""
    from inferq.batch.run import run
    from inferq.connection import connect

    run(connect(url), file, output, force)
