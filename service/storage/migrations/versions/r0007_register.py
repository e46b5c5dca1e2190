"""Adds the chain register: chains, their entries and their surveys."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "chains",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("line", sa.String(80)),
        sa.Column("settings", sa.JSON, nullable=False),
    )
    op.create_table(
        "chain_entries",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("chain", sa.Integer, nullable=False),
        sa.Column("date", sa.Date, nullable=False),
        sa.Column("kind", sa.String(20), nullable=False),
        sa.Column("elongation_pct", sa.Double),
        sa.Column("u_pct", sa.Double),
        sa.Column("position", sa.Text, nullable=False),
        sa.Column("first", sa.Integer),
        sa.Column("pitches", sa.Integer),
        sa.Column("length_mm", sa.Double),
        sa.Column("comment", sa.Text, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
    )
    op.create_index("chain_entries_by_chain", "chain_entries", ["chain"])
    op.create_table(
        "surveys",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("chain", sa.Integer, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("scale", sa.JSON, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("problem", sa.Text),
        sa.Column("result", sa.JSON),
        sa.Column("links", sa.LargeBinary),
        sa.Column("jpeg", sa.LargeBinary),
    )
    op.create_index("surveys_by_chain", "surveys", ["chain"])
