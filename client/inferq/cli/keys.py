"""`inferq keys`. These commands go straight to the database, so whoever can open it may manage keys."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inferq.cli.options import Config, DataDir

if TYPE_CHECKING:
    from inferq_shared.store.database import Database

app = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="Who or what the key is for.")]


@app.command()
def create(
    name: Name,
    admin: Annotated[bool, typer.Option("--admin", help="It may also manage models and read metrics.")] = False,
    config: Config = None,
    data_dir: DataDir = None,
) -> None:
    """Print a new key. It is shown only this once. From the first key on, every request needs one."""
    from inferq_shared.store import keys

    print(_database(config, data_dir).write(keys.create, name, admin))


@app.command("list")
def list_keys(config: Config = None, data_dir: DataDir = None) -> None:
    """Show each key's name, role and date."""
    from inferq_shared.store import keys

    for key in _database(config, data_dir).read(keys.every):
        role = "revoked" if key.revoked_at else "admin" if key.admin else "user"
        print(f"{key.name}\t{role}\t{datetime.fromtimestamp(key.created_at):%Y-%m-%d}")


@app.command()
def revoke(name: Name, config: Config = None, data_dir: DataDir = None) -> None:
    """Stop a key from working. Its jobs stay, and a new key of the same name sees them."""
    from inferq_shared.store import keys

    _database(config, data_dir).write(keys.revoke, name)


def _database(config: Path | None, data_dir: Path | None) -> "Database":
    from inferq_shared.settings import load_settings
    from inferq_shared.store.database import open_database

    return open_database(load_settings(config, data_dir=data_dir))
