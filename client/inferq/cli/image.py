"""`inferq image`."""

import os
import re
import time
from pathlib import Path
from typing import Annotated

import typer

from inferq.cli.options import Json, Models, Seed, Url
from inferq_shared.errors import InferqError

_OUTPUT_HELP = "A .png file or a folder. With several models or images, each name gains the model or a number."


def image(
    prompt: Annotated[str, typer.Argument(help="What to draw.")],
    models: Models = None,
    output: Annotated[Path, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = Path(),
    count: Annotated[int, typer.Option("--count", "-n", min=1, max=10, help="Images from each model.")] = 1,
    size: Annotated[str | None, typer.Option(help="Such as 512x512.")] = None,
    steps: Annotated[int | None, typer.Option(help="More are slower and finer.")] = None,
    guidance: Annotated[float | None, typer.Option(help="How closely to follow the prompt.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(help="What to leave out.")] = None,
    seed: Seed = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing files.")] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Draw PNG files, and print their names. Ctrl-C cancels it."""
    from inferq.cli.comparison import print_jobs, require_success, side_by_side, submitted
    from inferq.cli.printing import print_text
    from inferq.client import Client

    names: list[str | None] = [*dict.fromkeys(models)] if models else [None]
    paths = _paths(output, names, count)
    for path in (path for own in paths for path in own):
        _require_writable(path, force)
    client = Client(url)
    fields = {"size": size, "steps": steps, "guidance": guidance, "negative_prompt": negative_prompt, "seed": seed}
    with submitted(client, dict.fromkeys(names, prompt), kind="image", n=count, **fields) as jobs:
        ended = side_by_side(client, jobs, transient=True)
    shown = []
    for job, own in zip(ended, paths, strict=True):
        if job.result:
            for path, png, entry in zip(own, job.pngs, job.result["data"], strict=True):
                with path.open("wb" if force else "xb") as file:
                    file.write(png)
                del entry["b64_json"]
                entry["file"] = str(path)
                if not as_json:
                    print_text(f"{path}\n")
        shown.append(job.to_json())
    if as_json:
        print_jobs(shown)
    require_success(ended)


def _paths(output: Path, models: list[str | None], count: int) -> list[list[Path]]:
    """The files of each model."""
    if output.is_dir():
        output /= time.strftime("image-%Y%m%d-%H%M%S.png")
    if output.suffix.lower() != ".png":
        raise InferqError(f"{output} is neither a .png file nor an existing folder.")
    labels = ["-" + re.sub(r"[^\w.-]", "_", str(model)) for model in models] if len(models) > 1 else [""]
    numbers = [f"-{n + 1}" for n in range(count)] if count > 1 else [""]
    return [[output.with_stem(f"{output.stem}{label}{number}") for number in numbers] for label in labels]


def _require_writable(path: Path, force: bool) -> None:
    """Before the work is done, not after."""
    if path.exists() and not force:
        raise InferqError(f"{path} exists. Add --force to overwrite it.")
    if not os.access(path.parent, os.W_OK):
        raise InferqError(f"Cannot write in the folder {path.parent}.")
