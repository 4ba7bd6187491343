"""`inferq load` and `inferq unload`."""

import time
from typing import Any

from inferq.connection import Connection, model_path
from inferq_shared.errors import InferqError

_POLL_S = 0.2


def load(gateway: Connection, name: str) -> None:
    model = _command(gateway, name, "load")
    if model["error"]:
        raise InferqError.from_json(model["error"])
    print(f"{model['id']} is {model['state']}.")


def unload(gateway: Connection, name: str) -> None:
    model = _command(gateway, name, "unload")
    print(f"{model['id']} is {model['state']}{'' if model['state'] == 'unloaded' else ' again'}.")


def _command(gateway: Connection, name: str, verb: str) -> Any:
    """Returns the model once it is no longer loading, or unloading."""
    path = model_path(name)
    model = gateway.call("POST", f"{path}/{verb}")
    while model["state"] == f"{verb}ing":
        time.sleep(_POLL_S)
        model = gateway.call("GET", path)
    if model["state"] == "away":
        raise InferqError(f"The machine that served {name} went away.", "unavailable")
    return model
