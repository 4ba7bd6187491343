"""The list of commands, and how a failure is reported."""

import logging
import sys
from collections.abc import Callable

import typer

from inferq.cli import chat, image, jobs, keys, overview, serving
from inferq.cli.batch import batch
from inferq.cli.terminal import RemarkHandler, report
from inferq_shared.errors import InferqError

app = typer.Typer(help="A job queue for AI inference.", no_args_is_help=True, pretty_exceptions_enable=False)

_USING, _SERVING = "Using a gateway", "Serving"
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    _USING: [chat.chat, image.image, batch, overview.models, overview.status],
    _SERVING: [
        serving.up,
        serving.api,
        serving.worker,
        serving.check_workers,
        serving.pull,
        serving.load,
        serving.unload,
    ],
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(jobs.app, name="jobs", rich_help_panel=_USING)
app.add_typer(keys.app, name="keys", rich_help_panel=_SERVING)


def main() -> None:
    for package in ("inferq", "inferq_shared"):
        logging.getLogger(package).handlers = [RemarkHandler()]
    try:
        sys.exit(app(prog_name="inferq", standalone_mode=False))
    except typer.TyperException as error:
        # With no arguments, the help has been printed and there is nothing to add.
        if message := error.format_message():
            report(" ".join(message.split()))
        sys.exit(error.exit_code)
    except (InferqError, OSError) as error:
        wrong_key = isinstance(error, InferqError) and error.code == "invalid_api_key"
        report(f"{error} This command reads it from INFERQ_API_KEY." if wrong_key else str(error))
        sys.exit(1)
