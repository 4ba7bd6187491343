"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path | None, typer.Option(help="The settings file.", show_default="inferq.toml")]
DataDir = Annotated[Path | None, typer.Option(help="Where the SQLite database lives.", show_default="inferq-data")]
Url = Annotated[str | None, typer.Option(help="The gateway.", show_default="INFERQ_URL, or this machine")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", "-m", help="Repeat it to compare models.", show_default="the first that can do the job"),
]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same answer.")]
