"""The schema. A change here needs a migration in migrations/versions."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    true,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

metadata = MetaData()
NullableJson = JSON(none_as_null=True)


class now(FunctionElement[float]):
    """Unix time by the database's clock, the one clock that every machine agrees on."""

    type = Double()
    inherit_cache = True


@compiles(now)
def _standard_now(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch from statement_timestamp()) AS double precision)"


@compiles(now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "round((julianday('now') - 2440587.5) * 86400.0, 3)"


jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("timeout_s", Double),
    Column("idempotency_key", Text),
    Column("fingerprint", Text),
    # Equal for jobs that must have the same result, so that it can be reused.
    Column("answer_key", Text),
    Column("batch_id", Text),
    # A batch line's place when the lines are ordered by prompt.
    Column("rank", Integer),
    # How much of a worker's capacity it takes.
    Column("width", Integer, nullable=False, server_default="1"),
    # If false, the job fails when its model cannot be loaded.
    Column("wait_for_model", Boolean, nullable=False, server_default=true()),
    # The worker that it has been assigned to. Null while it is held back.
    Column("worker_id", Text),
    # The fencing token: it rises with every claim, and every later write of an attempt is conditional on it.
    Column("attempts", Integer, nullable=False, default=0),
    # These five are explained in suspects.py.
    Column("lost_leases", Integer, nullable=False, default=0),
    Column("crashes", Integer, nullable=False, server_default="0"),
    Column("group_limit", Integer),
    Column("suspect_started", Boolean, nullable=False, default=False),
    Column("solo_crashes", Integer, nullable=False, default=0),
    Column("lease_expires_at", Double),
    Column("created_at", Double, nullable=False, default=now()),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("tokens_per_second", Double),
    # JSON, which can hold any string on any database.
    Column("custom_id", NullableJson),
    Column("webhook_url", NullableJson),
    Column("metadata", NullableJson),
    Column("error", NullableJson),
    Column("result", NullableJson),
    Index("jobs_by_idempotency_key", "idempotency_key", "owner", unique=True),
    Index("jobs_by_answer_key", "answer_key"),
    Index("jobs_by_status", "status", "owner", "id"),
    Index("jobs_by_owner", "owner", "id"),
    Index("jobs_by_model", "owner", "model", "id"),
    Index("jobs_by_kind", "owner", "kind", "id"),
    Index("jobs_by_batch", "batch_id", "id"),
    Index("jobs_by_flow", "status", "worker_id", "model", "priority", "owner", "batch_id", "rank", "id"),
)

# Apart from jobs, so that renewing a lease does not rewrite a large request.
requests = Table(
    "requests",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("body", JSON, nullable=False),
)

# What a chat job that came through the Responses API has besides its chat request.
responses = Table(
    "responses",
    metadata,
    Column("job_id", Text, primary_key=True),
    # For a single job that is not to be stored: when to delete it, if the gateway that answered has not.
    Column("expires_at", Double),
    # The request's fields, as the response repeats them.
    Column("options", JSON, nullable=False),
    # The whole conversation's items, so that no response depends on an earlier one. Null if it is not to be stored.
    Column("input", NullableJson),
    Index("responses_by_expiry", "expires_at"),
)

event_logs = Table(
    "event_logs",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("events", JSON, nullable=False),
)

images = Table(
    "images",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("png", LargeBinary, nullable=False),
)

# The tables whose rows are deleted with their job.
OF_A_JOB = (requests, responses, event_logs, images)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("status", Text, nullable=False),
    Column("owner", Text, nullable=False),
    # The start of the SHA-256 of the Idempotency-Key that made it.
    Column("idempotency_digest", Text),
    Column("webhook_url", NullableJson),
    Column("endpoint", Text, nullable=False),
    Column("completion_window", Text, nullable=False),
    Column("input_file_id", Text, nullable=False),
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    # How long those two files last. Null is for ever.
    Column("output_lifetime_s", Integer),
    *(
        Column(name, BigInteger, nullable=False, default=0)
        for name in (
            "total",
            "succeeded",
            "failed",
            "cancelled",
            "input_tokens",
            "cached_tokens",
            "output_tokens",
            "reasoning_tokens",
        )
    ),
    Column("created_at", Double, nullable=False, default=now()),
    # The kinds that each model took when the batch was made.
    Column("models", NullableJson),
    *(
        Column(f"{status}_at", Double)
        for status in ("in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled")
    ),
    Column("metadata", NullableJson),
    Column("errors", NullableJson),
    Index("batches_by_idempotency_digest", "idempotency_digest", "owner", unique=True),
    Index("batches_by_status", "status"),
    Index("batches_by_owner", "owner", "id"),
)

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    # writing, ready or deleted. Users see only ready files.
    Column("state", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("filename", JSON, nullable=False),
    Column("bytes", BigInteger, nullable=False, default=0),
    Column("created_at", Double, nullable=False, default=now()),
    Column("expires_at", Double),
    Index("files_by_state", "state", "owner", "id"),
    Index("files_by_expiry", "expires_at"),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# The latest command to load or unload each model, for the supervisors that host it.
load_commands = Table(
    "load_commands",
    metadata,
    Column("model", Text, primary_key=True),
    Column("load", Boolean, nullable=False),
    Column("issued_at", Double, nullable=False, default=now()),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("state", Text, nullable=False),
    # The total width of the jobs that it should hold: twice its slots.
    Column("capacity", Integer, nullable=False),
    Column("started_at", Double, nullable=False, default=now()),
    Column("expires_at", Double, nullable=False),
    # What /v1/workers shows: host, pid, device, memory, the reason for a failed load.
    Column("details", JSON, nullable=False),
)

# A row for each model of each `inferq up` or `inferq worker`, so that a model is known while no worker runs it.
supervisors = Table(
    "supervisors",
    metadata,
    Column("id", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("resident", Boolean, nullable=False),
    Column("applied_command_at", Double, nullable=False),
    Column("error", NullableJson),
    Column("possible_kinds", JSON, nullable=False),
    Column("aliases", JSON, nullable=False, server_default="[]"),
    Column("hub_id", Text),
    Column("kinds", JSON, nullable=False),
    Column("device", Text),
    Column("memory_bytes", BigInteger),
    Column("vram_bytes", BigInteger),
    Column("expires_at", Double, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    # The owner of the key's jobs, files and batches.
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

webhooks = Table(
    "webhooks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("url", JSON, nullable=False),
    Column("event", Text, nullable=False),
    Column("subject_id", Text, nullable=False),
    Column("tries", Integer, nullable=False, default=0),
    Column("created_at", Double, nullable=False, default=now()),
    Column("due_at", Double, nullable=False, default=now()),
    Index("webhooks_by_due_at", "due_at"),
)

webhook_secrets = Table(
    "webhook_secrets",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("secret", Text, nullable=False),
)

counters = Table(
    "counters",
    metadata,
    Column("model", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("total", Double, nullable=False),
)
