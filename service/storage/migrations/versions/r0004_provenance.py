"""Adds the weights and calibration IDs to laps, and `facts` to audit entries."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("laps", sa.Column("weights", sa.String(16)))
    op.add_column("laps", sa.Column("calibration", sa.String(16)))
    op.add_column("audit", sa.Column("facts", sa.JSON(none_as_null=True)))
