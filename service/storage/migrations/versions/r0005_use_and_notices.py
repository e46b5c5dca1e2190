"""Adds run hours and distance to laps, two audit indexes, and the undo and notices tables."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("laps", sa.Column("run_h", sa.Double))
    op.add_column("laps", sa.Column("distance_m", sa.Double))
    op.create_index("audit_by_alarm", "audit", ["line", "alarm"])
    op.create_index("audit_by_action", "audit", ["line", "action", "id"])
    op.create_table(
        "undo",
        sa.Column("line", sa.String(80), primary_key=True),
        sa.Column("entry", sa.Integer, nullable=False),
        sa.Column("checkpoint", sa.LargeBinary, nullable=False),
        sa.Column("alarms", sa.JSON, nullable=False),
    )
    op.create_table(
        "notices",
        sa.Column("line", sa.String(80), primary_key=True),
        sa.Column("destination", sa.String(20), primary_key=True),
        sa.Column("told", sa.JSON, nullable=False),
    )
