"""`inferq chat`: its options, and where its prompt comes from."""

import json
import logging
import os
import select
import stat
import sys
from pathlib import Path
from typing import Annotated

import typer

from inferq.cli.options import Json, Models, Seed, Url
from inferq_shared.errors import InferqError

log = logging.getLogger(__name__)

_PROMPT_HELP = "Standard input is added after it. With neither, on a terminal, a conversation begins."
# A script may leave standard input open and never write to it.
_STDIN_WAIT_S = 3
_STDIN_HELP = f"Wait for standard input however long it takes, or leave it unread. With a prompt, {_STDIN_WAIT_S} s."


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
    stdin: Annotated[bool | None, typer.Option("--stdin/--no-stdin", help=_STDIN_HELP)] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Ask a model, and stream its answer. Ctrl-C cancels it."""
    from inferq.cli.conversation import Conversation
    from inferq.client import Client

    options = {"system": system, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    conversation = Conversation(Client(url), models or [None], images or [], options, as_json)
    if prompt is None and sys.stdin and sys.stdin.isatty():
        conversation.hold()
        return
    piped = "" if stdin is False else _standard_input(wanted=bool(stdin) or prompt is None)
    text = "\n\n".join(filter(None, [prompt, piped]))
    if not text.strip() and not images:
        raise InferqError("The prompt is empty. Give it as an argument or on standard input.")
    conversation.ask(text)
    if piped is None:
        log.warning(
            f"Standard input was silent for {_STDIN_WAIT_S} s, so only the argument was asked. "
            "--stdin waits for it, and --no-stdin does not wait at all."
        )


def _standard_input(wanted: bool) -> str | None:
    """Unless it is `wanted`, it may only have been inherited. None if it then stayed open and silent."""
    if not sys.stdin or sys.stdin.isatty():
        return ""
    try:
        if not wanted:
            descriptor = sys.stdin.fileno()
            # A file that is partly read belongs to the caller, as in `while read line; do …; done < file`.
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and os.lseek(descriptor, 0, os.SEEK_CUR):
                return ""
            if not select.select([descriptor], [], [], _STDIN_WAIT_S)[0]:
                return None
        data = sys.stdin.buffer.read()
    except OSError:
        # nohup, for one, leaves it unreadable.
        if wanted:
            raise
        return ""
    try:
        return data.decode(json.detect_encoding(data)).rstrip("\r\n")
    except UnicodeDecodeError:
        raise InferqError("Standard input is not UTF-8 text. An image goes in --image.") from None
