"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "alarms",
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.String(length=40), nullable=False),
        sa.Column("severity", sa.String(length=20), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("value_pct", sa.Double(), nullable=True),
        sa.Column("link", sa.Integer(), nullable=True),
        sa.Column("link_id", sa.BigInteger(), nullable=True),
        sa.Column("distance_mm", sa.Double(), nullable=True),
        sa.Column("raised_at", sa.Double(), nullable=False),
        sa.Column("cleared_at", sa.Double(), nullable=True),
        sa.Column("acknowledged_at", sa.Double(), nullable=True),
        sa.Column("acknowledged_by", sa.Text(), nullable=True),
        sa.Column("shelved_until", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("line", "id"),
    )
    op.create_table(
        "audit",
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("action", sa.String(length=40), nullable=False),
        sa.Column("alarm", sa.Integer(), nullable=True),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("comment", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("line", "id"),
    )
    op.create_table(
        "evidence",
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("alarm", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("bytes", sa.Integer(), nullable=False),
        sa.Column("jpeg", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("line", "alarm"),
    )
    op.create_table(
        "lap_blocks",
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("block", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("lap", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("line", "block", "lap"),
    )
    op.create_index("lap_blocks_by_lap", "lap_blocks", ["line", "lap"], unique=False)
    op.create_table(
        "laps",
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("chain", sa.Integer(), nullable=False),
        sa.Column("elongation_pct", sa.Double(), nullable=False),
        sa.Column("u_pct", sa.Double(), nullable=False),
        sa.Column("coverage", sa.Double(), nullable=False),
        sa.Column("worst_link", sa.Integer(), nullable=True),
        sa.Column("worst_section_pct", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("line", "id"),
    )
    op.create_index("laps_by_time", "laps", ["line", "time"], unique=False)
    op.create_table(
        "lines",
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("memory", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("line"),
    )
    op.create_table(
        "link_pictures",
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("link_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("jpeg", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("line", "link_id"),
    )
    op.create_table(
        "outbox",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("destination", sa.String(length=20), nullable=False),
        sa.Column("line", sa.String(length=80), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.String(length=64), nullable=False),
        sa.Column("role", sa.String(length=20), nullable=False),
        sa.Column("digest", sa.String(length=64), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("name"),
    )
