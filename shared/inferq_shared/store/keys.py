"""API keys. Only their hashes are stored."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, insert, select, update

from inferq_shared.errors import InferqError, not_found
from inferq_shared.ids import new_id
from inferq_shared.store.schema import api_keys, now


def digest(key: bytes) -> str:
    """A key is 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(key).hexdigest()


def create(connection: Connection, name: str, admin: bool) -> str:
    """Returns the key. A name whose key was revoked gets a new one, and keeps its jobs."""
    key = f"iq-{secrets.token_urlsafe(32)}"
    values = {"digest": digest(key.encode()), "admin": admin, "created_at": now(), "revoked_at": None}
    earlier = connection.execute(select(api_keys).where(api_keys.c.name == name)).first()
    if earlier is None:
        connection.execute(insert(api_keys).values(id=new_id("key_"), name=name, **values))
    elif earlier.revoked_at is None:
        raise InferqError(f"There is already a key named {name!r}. Revoke it to replace it.", "conflict")
    else:
        connection.execute(update(api_keys).where(api_keys.c.name == name).values(values))
    return key


def revoke(connection: Connection, name: str) -> None:
    if not connection.execute(update(api_keys).where(api_keys.c.name == name).values(revoked_at=now())).rowcount:
        raise not_found("key", name)


def every(connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
    """Revoked keys too: revoking the last key must not open the gateway to everyone."""
    return connection.execute(select(api_keys).order_by(api_keys.c.name)).all()
