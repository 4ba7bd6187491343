"""Files, kept in the database in chunks, so that gateways share no disk and no write holds the lock for long."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from inferq_shared.errors import InferqError, not_found
from inferq_shared.store.database import Database
from inferq_shared.store.dialects import Lock
from inferq_shared.store.paging import Page, read_page
from inferq_shared.store.schema import batches, file_chunks, files, now

File = Row[*tuple[Any, ...]]
CHUNK_BYTES = 2**20
_MOST_CHUNKS_A_SLICE = 4
_ABANDONED_AFTER_S = 24 * 3600
_VISIBLE = (files.c.state == "ready") & (files.c.expires_at.is_(None) | (files.c.expires_at > now()))


def write(
    database: Database,
    file_id: str,
    owner: str,
    filename: str,
    purpose: str,
    content: Iterable[bytes],
    lifetime_s: int | None = None,
) -> None:
    """Store a file. It stays hidden until its state is set to ready."""
    with discarded_on_error(database, file_id):
        for _ in write_in_steps(database, file_id, owner, filename, purpose, content, lifetime_s):
            pass


def write_in_steps(
    database: Database,
    file_id: str,
    owner: str,
    filename: str,
    purpose: str,
    content: Iterable[bytes],
    lifetime_s: int | None,
) -> Iterator[None]:
    database.require_room()
    new = insert(files).values(id=file_id, state="writing", owner=owner, filename=filename, purpose=purpose)
    new = new.values(expires_at=now() + lifetime_s if lifetime_s else None)
    database.write_under(Lock.INTAKE, lambda connection: connection.execute(new).close())
    chunk, numbers = bytearray(), itertools.count()
    for piece in itertools.chain(content, [None]):
        chunk += piece or b""
        while len(chunk) >= CHUNK_BYTES or (piece is None and chunk):
            database.require_room()
            database.write_under(Lock.INTAKE, _append, file_id, next(numbers), bytes(chunk[:CHUNK_BYTES]))
            del chunk[:CHUNK_BYTES]
        yield


@contextmanager
def discarded_on_error(database: Database, *file_ids: str) -> Iterator[None]:
    """A hidden file would hold its space for a day, which on a full disk is too long."""
    try:
        yield
    except BaseException:
        with suppress(InferqError):
            database.write(abandon, file_ids)
        raise


def read(database: Database, file_id: str) -> Iterator[bytes]:
    remaining = database.read(size, file_id)
    number = 0
    while remaining != 0:
        data = database.read(_chunk, file_id, number)
        yield data
        remaining -= len(data)
        number += 1


def size(connection: Connection, file_id: str) -> int:
    found: int | None = connection.scalar(select(files.c.bytes).where(files.c.id == file_id))
    if found is None:
        raise not_found("file", file_id)
    return found


def get(connection: Connection, file_id: str, owner: str) -> File:
    file = connection.execute(select(files).where(files.c.id == file_id, _VISIBLE)).first()
    if file is None or file.owner != owner:
        raise not_found("file", file_id)
    return file


def page(connection: Connection, page: Page, owner: str, purpose: str | None) -> tuple[list[File], bool]:
    query = select(files).where(_VISIBLE, files.c.owner == owner)
    return read_page(connection, query.where(files.c.purpose == purpose) if purpose else query, page)


def publish(connection: Connection, file_id: str) -> File:
    return connection.execute(update(files).where(files.c.id == file_id).values(state="ready").returning(files)).one()


def set_state(connection: Connection, file_id: str, state: str) -> None:
    connection.execute(update(files).where(files.c.id == file_id).values(state=state))


def abandon(connection: Connection, file_ids: Collection[str]) -> None:
    connection.execute(
        update(files).where(files.c.id.in_(file_ids), files.c.state == "writing").values(state="deleted")
    )


def garbage(connection: Connection) -> list[str]:
    """Deleted, expired and half-written files that no batch still has to read."""
    abandoned = (files.c.state == "writing") & (files.c.created_at < now() - _ABANDONED_AFTER_S)
    # `state || ''` keeps SQLite to the index by expiry.
    expired = (files.c.state + "" == "ready") & (files.c.expires_at <= now())
    needed = select(batches.c.input_file_id).where(batches.c.status == "validating")
    query = select(files.c.id).where((files.c.state == "deleted") | abandoned | expired, files.c.id.not_in(needed))
    return list(connection.scalars(query))


def erase(connection: Connection, _: int, limit: int, file_id: str) -> int:
    """A slice. The file itself goes after its last chunk."""
    chunks = file_chunks.c.file_id == file_id
    some = select(file_chunks.c.number).where(chunks).limit(min(limit, _MOST_CHUNKS_A_SLICE))
    if not (count := connection.execute(delete(file_chunks).where(chunks, file_chunks.c.number.in_(some))).rowcount):
        connection.execute(delete(files).where(files.c.id == file_id))
    return count


def _append(connection: Connection, file_id: str, number: int, data: bytes) -> None:
    connection.execute(insert(file_chunks), {"file_id": file_id, "number": number, "data": data})
    connection.execute(update(files).where(files.c.id == file_id).values(bytes=files.c.bytes + len(data)))


def _chunk(connection: Connection, file_id: str, number: int) -> bytes:
    query = select(file_chunks.c.data).where(file_chunks.c.file_id == file_id, file_chunks.c.number == number)
    data: bytes | None = connection.scalar(query)
    if data is None:
        raise InferqError(f"{file_id} was deleted while it was being read.", "not_found")
    return data
