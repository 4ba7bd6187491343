"""`inferq models` and `inferq status`."""

from typing import TYPE_CHECKING, Any

from inferq.cli.options import Json, Url
from inferq_shared.errors import InferqError

if TYPE_CHECKING:
    from inferq.client import Model
    from inferq.connection import Connection


def models(url: Url = None, as_json: Json = False) -> None:
    """List the models, their states, the kinds of job that they take, and whether those are batched."""
    from inferq.cli.printing import print_json, print_table
    from inferq.client import Client

    found = Client(url).models()
    if as_json:
        print_json(found)
    else:
        print_table(("MODEL", "STATE", "KINDS", "PATH", "ERROR"), map(_model_row, found))


def status(url: Url = None, as_json: Json = False) -> None:
    """Show queues and workers. It fails unless the gateway is ready."""
    from inferq.cli.printing import print_json, print_table, print_text
    from inferq.connection import connect

    # Not a Client, which would wait out the very outage that this is asked about.
    gateway = connect(url)
    found, workers = (gateway.call("GET", path)["data"] for path in ("/v1/models", "/v1/workers"))
    counts = gateway.call("GET", "/v1/summary")["queues"]
    # Jobs can outlive their model.
    states = {model["id"]: model["state"] for model in found}
    states |= {name: "missing" for name in counts if name not in states}
    queues = [
        {"model": name, "state": state} | {n: counts.get(name, {}).get(n, 0) for n in ("queued", "running")}
        for name, state in states.items()
    ]
    waiting = [queue["waiting"] for queue in counts.values() if "waiting" in queue]
    error = _readiness_error(gateway)
    if as_json:
        print_json({"url": gateway.url, "ready": not error, "models": queues, "waiting": waiting, "workers": workers})
    else:
        print(f"{gateway.url} is {'not ready' if error else 'ready'}.\n")
        print_table(("MODEL", "STATE", "QUEUED", "RUNNING"), ([*queue.values()] for queue in queues))
        for reason in waiting:
            print_text(f"\nJobs are waiting. {reason['message']}\n")
        print()
        print_table(("WORKER FOR", "STATE", "HOST", "PID", "DEVICE", "JOBS", "RAM", "VRAM"), map(_worker_row, workers))
    if error:
        raise error


def _readiness_error(gateway: "Connection") -> InferqError | None:
    try:
        gateway.call("GET", "/ready")
    except InferqError as error:
        return error
    return None


def _model_row(model: "Model") -> list[object]:
    error = (model["error"] or {}).get("message")
    return [model["id"], model["state"], ", ".join(model["kinds"]) or None, model.get("path"), error]


def _worker_row(worker: dict[str, Any]) -> list[object]:
    sizes = (worker.get(name) for name in ("memory_bytes", "vram_bytes"))
    facts = (worker.get(name) for name in ("model", "state", "host", "pid", "device", "jobs"))
    return [*facts, *(size and f"{size / 2**20:,.0f} MB" for size in sizes)]
