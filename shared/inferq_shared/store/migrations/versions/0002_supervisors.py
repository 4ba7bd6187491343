"""A table for supervisors, a column for a batch's idempotency key, and plainer names."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _move_supervisors()
    op.add_column("batches", sa.Column("idempotency_digest", sa.Text(), nullable=True))
    # The last 16 characters of an id were the key's digest. Without a key they were random, and match none.
    op.execute("UPDATE batches SET idempotency_digest = substr(id, length(id) - 15)")
    op.create_index("batches_by_idempotency_digest", "batches", ["idempotency_digest", "owner"], unique=True)
    op.alter_column("jobs", "on_trial", new_column_name="running_alone")
    op.rename_table("model_orders", "load_commands")
    op.alter_column("load_commands", "ordered_at", new_column_name="issued_at")


def _move_supervisors() -> None:
    supervisors = op.create_table(
        "supervisors",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("resident", sa.Boolean(), nullable=False),
        sa.Column("applied_command_at", sa.Double(), nullable=False),
        sa.Column("error", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("possible_kinds", sa.JSON(), nullable=False),
        sa.Column("kinds", sa.JSON(), nullable=False),
        sa.Column("device", sa.Text(), nullable=True),
        sa.Column("memory_bytes", sa.BigInteger(), nullable=True),
        sa.Column("vram_bytes", sa.BigInteger(), nullable=True),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    workers = sa.table(
        "workers", *map(sa.column, ("id", "model", "state", "expires_at")), sa.column("details", sa.JSON)
    )
    is_supervisor = workers.c.id.startswith("supervisor_", autoescape=True)
    rows = [
        {
            **{name: row._mapping[name] for name in ("id", "model", "state", "expires_at")},
            **{name: row.details.get(name) for name in ("resident", "error", "device", "memory_bytes", "vram_bytes")},
            "applied_command_at": row.details["ordered_at"],
            "possible_kinds": ["chat", "completion", "vision", "image"],
            "kinds": row.details.get("kinds", []),
        }
        for row in op.get_bind().execute(sa.select(workers).where(is_supervisor))
    ]
    op.bulk_insert(supervisors, rows)
    op.execute(workers.delete().where(is_supervisor))
