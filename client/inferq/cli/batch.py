"""The command's options. It imports what it needs when it runs, so that --help is quick."""

from pathlib import Path
from typing import Annotated

import typer

from inferq.cli.options import Json, Models, Seed, Url

_INPUT = "A .csv, .tsv, .xlsx, .jsonl or .txt file, a folder of photos, or an OpenAI batch file."
_OUTPUT = "A .csv, .tsv, .xlsx or .jsonl file. For an image model, a folder."
_PROMPT = "What to ask of each row. {column} stands for the row's value."


def batch(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help=_INPUT)],
    output: Annotated[Path, typer.Option("--output", "-o", help=_OUTPUT)],
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help=_PROMPT)] = None,
    system: Annotated[str | None, typer.Option(help="Instructions that are the same for every row.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A JSON Schema file. Each property becomes a column.")] = None,
    choices: Annotated[str | None, typer.Option(help="The allowed answers, such as yes,no.")] = None,
    model: Models = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.", show_default="1024")] = None,
    temperature: Annotated[float | None, typer.Option(help="More gives more variety.", show_default="0")] = None,
    seed: Seed = None,
    size: Annotated[str | None, typer.Option(help="For an image model: WIDTHxHEIGHT.")] = None,
    field: Annotated[list[str] | None, typer.Option("--set", help="Any other request field: top_p=0.9.")] = None,
    low_detail: Annotated[bool, typer.Option("--low-detail", help="Show each photo small: far quicker.")] = False,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet to read.")] = None,
    encoding: Annotated[str | None, typer.Option(help="For a file that is not Unicode, such as cp1252.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Answer only this many rows, to try a prompt.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit, and collect the answers later.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run only what failed last time.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the output.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Put a prompt to each row of a spreadsheet, or each photo. If interrupted, the same command carries on."""
    import json

    from inferq.batch.run import run
    from inferq.connection import connect
    from inferq_shared.tables.options import BatchOptions, request_fields

    options = BatchOptions(
        source=source,
        output=output,
        prompt=prompt,
        system=system,
        schema=schema,
        choices=choices,
        models=list(dict.fromkeys(model or [])),
        fields=request_fields(field or [], max_tokens=max_tokens, temperature=temperature, seed=seed, size=size),
        low_detail=low_detail,
        sheet=sheet,
        encoding=encoding,
        limit=limit,
    )

    def show(summary: object) -> None:
        if as_json:
            print(json.dumps(summary))

    run(connect(url), options, detach=detach, retry=retry_failed, force=force, on_summary=show)
