"""`inferq chat`: its options, and where its prompt comes from."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from inferq.cli.options import Json, Models, Seed, Url
from inferq_shared.errors import InferqError

_PROMPT_HELP = "Without it, the prompt is standard input, or on a terminal a conversation begins."


def chat(
    prompt: Annotated[str | None, typer.Argument(help=_PROMPT_HELP)] = None,
    models: Models = None,
    images: Annotated[
        list[Path] | None, typer.Option("--image", exists=True, dir_okay=False, help="An image file. Repeatable.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    seed: Seed = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Ask a model, and stream its answer. Ctrl-C cancels it."""
    from inferq.cli.conversation import Conversation
    from inferq.client import Client

    options = {"system": system, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    conversation = Conversation(Client(url), models or [None], images or [], options, as_json)
    if prompt is None and sys.stdin.isatty():
        conversation.hold()
        return
    text = _standard_input() if prompt is None else prompt
    if not text.strip() and not images:
        raise InferqError("The prompt is empty. Give it as an argument or on standard input.")
    conversation.ask(text)


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise InferqError("Standard input is not UTF-8 text. An image goes in --image.") from None
