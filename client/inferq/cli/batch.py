"""The command's options. It imports what it needs when it runs, so that --help is quick."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from inferq.cli.options import Json, Models, Seed, Url
from inferq_shared.errors import InferqError

_INPUT = (
    "A .csv, .tsv, .xlsx, .jsonl, .parquet or .txt file, a folder of photos or documents, an OpenAI batch file, "
    "or - for standard input."
)
_OUTPUT = "A .csv, .tsv, .xlsx, .jsonl or .parquet file, or - for standard output. For an image model, a folder."
_PROMPT = "What to ask of each row. {column} stands for the row's value."
_FORMAT = "Such as csv or jsonl, for - or in place of the file's suffix."


def batch(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help=_INPUT)],
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT)] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help=_PROMPT)] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A file that holds the prompt.")] = None,
    system: Annotated[str | None, typer.Option(help="Instructions for every row. {column} works here too.")] = None,
    system_file: Annotated[Path | None, typer.Option(help="A file that holds the instructions.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A JSON Schema file. Each property becomes a column.")] = None,
    choices: Annotated[str | None, typer.Option(help="The allowed answers, such as yes,no.")] = None,
    confidence: Annotated[bool, typer.Option("--confidence", help="Add the chosen label's probability.")] = False,
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Correct a leaning towards some labels.")] = False,
    gold: Annotated[str | None, typer.Option(metavar="COLUMN", help="Check the labels against these.")] = None,
    embed: Annotated[bool, typer.Option("--embed", help="Add each prompt's vector, in place of an answer.")] = False,
    model: Models = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Shorten and mark rows that are too long.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.", show_default="1024")] = None,
    keep_cut_off: Annotated[bool, typer.Option("--keep-cut-off", help="Keep and mark cut-off answers.")] = False,
    temperature: Annotated[float | None, typer.Option(help="More gives more variety.", show_default="0")] = None,
    seed: Seed = None,
    size: Annotated[str | None, typer.Option(help="For an image model: WIDTHxHEIGHT.")] = None,
    field: Annotated[list[str] | None, typer.Option("--set", help="Any other request field: top_p=0.9.")] = None,
    image_column: Annotated[str | None, typer.Option(help="The column of each row's picture: a path or URL.")] = None,
    paths_as_text: Annotated[bool, typer.Option("--paths-as-text", help="Send pictures' names as text.")] = False,
    low_detail: Annotated[bool, typer.Option("--low-detail", help="Show each photo small: far quicker.")] = False,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet to read.")] = None,
    encoding: Annotated[str | None, typer.Option(help="For a file that is not Unicode, such as cp1252.")] = None,
    input_format: Annotated[str | None, typer.Option(help=_FORMAT)] = None,
    output_format: Annotated[str | None, typer.Option(help=_FORMAT)] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Print the first prompts, and send nothing.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Answer only this many rows, to try a prompt.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit, and collect the answers later.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run only what failed last time.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the output.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Put a prompt to each row of a table, or each file of a folder. If interrupted, the same command carries on."""
    import json

    from inferq.batch.preview import as_text, previews
    from inferq.batch.run import run
    from inferq.cli.printing import print_json, print_text
    from inferq.connection import connect
    from inferq_shared.tables.options import NO_FILE, BatchOptions, request_fields

    if not preview and not output:
        raise typer.BadParameter("name a file, or - for standard output. Only --preview needs none.", param_hint="-o")
    if as_json and output == NO_FILE and not (preview or detach):
        raise typer.BadParameter("standard output cannot hold both the table and the summary.", param_hint="--json")
    options = BatchOptions(
        source=source,
        # Without an output, only --size shows that the prompts are for an image model.
        output=output or (Path("pictures") if size else NO_FILE),
        prompt=_text("--prompt", prompt, prompt_file),
        system=_text("--system", system, system_file),
        schema=schema,
        choices=choices,
        models=list(dict.fromkeys(model or [])),
        fields=request_fields(field or [], max_tokens=max_tokens, temperature=temperature, seed=seed, size=size),
        low_detail=low_detail,
        sheet=sheet,
        encoding=encoding,
        limit=limit,
        image_column=image_column,
        paths_as_text=paths_as_text,
        keep_cut_off=keep_cut_off,
        truncate=truncate,
        embed=embed,
        confidence=confidence,
        calibrate=calibrate,
        gold=gold,
        input_format=input_format,
        output_format=output_format,
    )
    if preview:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # The locale's encoding may lack the table's characters.
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        if as_json:
            print_json(previews(options))
        else:
            print_text("\n".join(map(as_text, previews(options))))
        return

    def show(summary: object) -> None:
        if as_json:
            print(json.dumps(summary))

    run(connect(url), options, detach=detach, retry=retry_failed, force=force, on_summary=show)


def _text(option: str, given: str | None, path: Path | None) -> str | None:
    from inferq_shared.tables.formats.text import read_text

    if not path:
        return given
    if given is not None:
        raise typer.BadParameter(f"give it or {option}, not both.", param_hint=f"{option}-file")
    if not (text := read_text(path).strip()):
        raise InferqError(f"{path} is empty.")
    return text
