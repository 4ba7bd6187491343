"""`inferq jobs`."""

import json
import time
from typing import Annotated, Any

import typer

from inferq.cli.options import Json, Url
from inferq_shared.errors import InferqError

app = typer.Typer()

# The gateway checks `status` and `kind`, and lists the choices if one is wrong.
_STATUS_HELP = "queued, running, succeeded, failed or cancelled."


@app.callback(invoke_without_command=True)
def list_jobs(
    context: typer.Context,
    status: Annotated[str | None, typer.Option(help=_STATUS_HELP)] = None,
    kind: Annotated[str | None, typer.Option(help="Such as chat or image.")] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Only this model's jobs.")] = None,
    batch: Annotated[str | None, typer.Option(help="Only this batch's lines.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 20,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """List jobs, newest first; or show, cancel or move them."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"url": url, "as_json": as_json}}
        return
    from inferq.cli.printing import print_json, print_table
    from inferq.client import Client

    filters: dict[str, Any] = {"status": status, "kind": kind, "model": model, "batch_id": batch}
    jobs = Client(url).jobs(limit=limit, **filters)
    if as_json:
        print_json([job.to_json() for job in jobs])
    else:
        rows = ((job.id, job.status, job.kind, job.model, _local_time(job.created_at)) for job in jobs)
        print_table(("ID", "STATUS", "KIND", "MODEL", "CREATED"), rows)


@app.command()
def show(job_id: Annotated[str, typer.Argument(metavar="ID")], url: Url = None, as_json: Json = False) -> None:
    """Show a job, with its answer or its error."""
    from inferq.cli.printing import print_json, print_table, print_text
    from inferq.client import Client
    from inferq_shared.protocol.kinds import kind_named

    job = Client(url).get(job_id)
    if as_json:
        print_json(job.to_json())
        return
    facts = {
        "id": job.id,
        "status": job.status,
        "position": job.position,
        "waiting": job.waiting and job.waiting["message"],
        "kind": job.kind,
        "model": job.model,
        "attempts": job.attempts,
        "created": _local_time(job.created_at),
        "started": _local_time(job.started_at),
        "finished": _local_time(job.finished_at),
        "tokens/s": job.tokens_per_second and round(job.tokens_per_second, 1),
        "batch": job.batch_id,
        "metadata": job.metadata and json.dumps(job.metadata, ensure_ascii=False),
        "seeds": ", ".join(str(item["seed"]) for item in (job.result or {}).get("data", ()) if "seed" in item),
        "error": job.error and job.error["message"],
    }
    print_table((), (fact for fact in facts.items() if fact[1]))
    if job.result and (text := kind_named(job.kind).text(job.result)) is not None:
        print_text(f"\n{text}\n")


@app.command()
def move(
    model: Annotated[str, typer.Argument(help="The model that the jobs wait for. It need not exist any more.")],
    to: Annotated[str, typer.Argument(help="The model to run them on.")],
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Move a model's waiting jobs and batch lines to another. An admin key moves every key's."""
    reply = _change_waiting(url, "move", model=model, to=to)
    print(json.dumps(reply) if as_json else f"Moved {reply['moved']:,} jobs.")
    if reply["has_more"]:
        raise InferqError(f"Some jobs still wait for {model}: {to} does not take their kind.")


@app.command()
def cancel(
    job_ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Cancel all that wait for this model.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Cancel jobs. One that has already ended stays as it is."""
    from inferq.cli.printing import print_json, print_table
    from inferq.client import Client

    if bool(job_ids) == bool(model):
        raise typer.BadParameter("Give job ids, or --model.")
    if not job_ids:
        reply = _change_waiting(url, "cancel", model=model)
        print(json.dumps(reply) if as_json else f"Cancelled {reply['cancelled']:,} jobs.")
        return
    jobs = list(map(Client(url).cancel, job_ids))
    if as_json:
        print_json([job.to_json() for job in jobs])
    else:
        print_table((), ((job.id, job.status) for job in jobs))


def _change_waiting(url: str | None, verb: str, **body: str | None) -> Any:
    from inferq.connection import connect

    # A large backlog takes minutes.
    return connect(url).call("POST", f"/v1/jobs/{verb}", json=body, timeout=None)


def _local_time(unix_time: float | None) -> str | None:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time)) if unix_time else None
