"""Responses, models' other names, and files that expire."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "responses",
        sa.Column("job_id", sa.Text(), primary_key=True),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("input", sa.JSON(), nullable=True),
    )
    op.create_index("responses_by_expiry", "responses", ["expires_at"])
    op.add_column("supervisors", sa.Column("aliases", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("supervisors", sa.Column("hub_id", sa.Text(), nullable=True))
    op.add_column("files", sa.Column("expires_at", sa.Double(), nullable=True))
    op.create_index("files_by_expiry", "files", ["expires_at"])
    op.add_column("batches", sa.Column("output_lifetime_s", sa.Integer(), nullable=True))
