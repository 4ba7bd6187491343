"""The commands that run inferq and its models."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from inferq.cli.options import Config, DataDir, Url
from inferq_shared.errors import InferqError

if TYPE_CHECKING:
    from inferq_shared.settings import Settings

Host = Annotated[str | None, typer.Option(help="Any but loopback needs an API key.", show_default="127.0.0.1")]
Port = Annotated[int | None, typer.Option(show_default="8000")]
_MODEL_HELP = "A hub id, a path, or a name from the settings file."
Models = Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=_MODEL_HELP)]
ServedModel = Annotated[str, typer.Argument(help="A name from /v1/models.")]


def up(
    models: Models = None,
    config: Config = None,
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
) -> None:
    """Run Redis, the gateway and a worker for each model."""
    from inferq_shared.settings import STARTER_MODEL, load_settings
    from inferq_supervisor.up import run

    settings = load_settings(config, host=host, port=port, data_dir=data_dir)
    run(settings.serving(models or list(settings.models) or [STARTER_MODEL]))


def api(config: Config = None, host: Host = None, port: Port = None, data_dir: DataDir = None) -> None:
    """Run only the gateway."""
    from inferq_shared.settings import load_settings

    _exec_module(load_settings(config, host=host, port=port, data_dir=data_dir), "inferq_api")


def worker(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    config: Config = None,
    data_dir: DataDir = None,
    device: Annotated[list[str] | None, typer.Option(help="cpu or cuda:N. Repeat it for more replicas.")] = None,
    cpus: Annotated[list[str] | None, typer.Option(help="Cores, such as 0-3,8. Repeat it for more replicas.")] = None,
) -> None:
    """Run only one model's workers."""
    from inferq_shared.settings import load_settings
    from inferq_supervisor.up import run_worker

    settings = load_settings(config, data_dir=data_dir).serving([model])
    settings.models[model] = settings.models[model].placed(device=device, cpus=cpus)
    run_worker(settings)


def check_workers(config: Config = None, data_dir: DataDir = None) -> None:
    """Succeed if a worker on this host is ready. It is meant for a container's health check."""
    import socket

    from inferq_shared.settings import load_settings
    from inferq_shared.store import workers
    from inferq_shared.store.database import open_database

    known = open_database(load_settings(config, data_dir=data_dir)).read(workers.known)
    if not any(w.alive and w.state == "ready" and w.details.get("host") == socket.gethostname() for w in known):
        raise InferqError("No worker on this host is ready.")


def pull(models: Models = None, config: Config = None) -> None:
    """Download models without loading them. By default, those that `inferq up` would serve."""
    from inferq_shared.settings import STARTER_MODEL, load_settings

    settings = load_settings(config)
    _exec_module(settings.serving(models or list(settings.models) or [STARTER_MODEL]), "inferq_worker.pull")


def load(model: ServedModel, url: Url = None) -> None:
    """Load a model, or try a failed one again, and wait until it is ready."""
    from inferq.cli import loading
    from inferq.connection import connect

    loading.load(connect(url), model)


def unload(model: ServedModel, url: Url = None) -> None:
    """Unload a model once its jobs have ended, and wait for that. Its next job loads it again."""
    from inferq.cli import loading
    from inferq.connection import connect

    loading.unload(connect(url), model)


def _exec_module(settings: "Settings", module: str) -> NoReturn:
    os.execve(sys.executable, [sys.executable, "-P", "-m", module], settings.as_environment())
