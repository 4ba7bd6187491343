"""Every job is assigned to one worker, and suspects of a crash run in shrinking groups."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.drop_index("jobs_by_queue", "jobs")
    op.drop_index("jobs_by_rank", "jobs")
    op.alter_column("jobs", "queue", new_column_name="worker_id")
    op.execute("UPDATE jobs SET worker_id = NULL WHERE status IN ('queued', 'running') AND worker_id IS NOT NULL")
    op.alter_column("jobs", "crashes", new_column_name="solo_crashes")
    op.alter_column("jobs", "running_alone", new_column_name="suspect_started")
    op.add_column("jobs", sa.Column("crashes", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("group_limit", sa.Integer(), nullable=True))
    op.add_column("jobs", sa.Column("width", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("jobs", sa.Column("wait_for_model", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.create_index(
        "jobs_by_flow", "jobs", ["status", "worker_id", "model", "priority", "owner", "batch_id", "rank", "id"]
    )
    op.drop_column("batches", "fed_at")
    op.add_column("batches", sa.Column("models", sa.JSON(), nullable=True))
