"""Pending webhooks. One is added in the transaction that ends its job or batch, and removed once delivered."""

import base64
import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from inferq_shared.ids import new_id
from inferq_shared.protocol.jobs import Json, Status
from inferq_shared.protocol.responses.ids import response_id_of
from inferq_shared.protocol.responses.response import response_status
from inferq_shared.store import responses
from inferq_shared.store.schema import now, webhook_secrets, webhooks

Webhook = Row[*tuple[Any, ...]]


def enqueue(connection: Connection, url: str | None, owner: str, event: str, subject_id: str) -> None:
    if url:
        values = {"id": new_id("evt_"), "url": url, "owner": owner, "event": event, "subject_id": subject_id}
        connection.execute(insert(webhooks), values)


def enqueue_for_job(
    connection: Connection, url: str | None, owner: str, job_id: str, status: Status, result: Json | None = None
) -> None:
    """A job that is a response is announced as one."""
    if url and responses.exists(connection, job_id):
        enqueue(connection, url, owner, f"response.{response_status(status, result)}", response_id_of(job_id))
    else:
        enqueue(connection, url, owner, f"job.{status}", job_id)


def any_due(connection: Connection) -> bool:
    return connection.execute(select(1).where(webhooks.c.due_at <= now()).limit(1)).first() is not None


def take_due(connection: Connection, limit: int, lease_s: float) -> Sequence[Webhook]:
    """They come due again after `lease_s`, in case this gateway dies."""
    due = select(webhooks.c.id).where(webhooks.c.due_at <= now()).order_by(webhooks.c.due_at).limit(limit)
    taking = update(webhooks).where(webhooks.c.id.in_(due)).values(due_at=now() + lease_s, tries=webhooks.c.tries + 1)
    return connection.execute(taking.returning(webhooks)).all()


def settle(connection: Connection, webhook_id: str, retry_in_s: float | None) -> None:
    if retry_in_s is None:
        connection.execute(delete(webhooks).where(webhooks.c.id == webhook_id))
    else:
        connection.execute(update(webhooks).where(webhooks.c.id == webhook_id).values(due_at=now() + retry_in_s))


def secret(connection: Connection, owner: str) -> str:
    """Each key's owner has a signing secret, made when first needed."""
    stored: str | None = connection.scalar(select(webhook_secrets.c.secret).where(webhook_secrets.c.owner == owner))
    if stored is None:
        stored = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        connection.execute(insert(webhook_secrets), {"owner": owner, "secret": stored})
    return stored
