"""Keeps a state for every work entry, and adds calibrations, receipts and each lap's baseline."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_AUDIT = sa.table(
    "audit",
    *map(sa.column, ("line", "id", "time", "action", "detail")),
    sa.column("facts", sa.JSON(none_as_null=True)),
)
_LAPS = sa.table("laps", *map(sa.column, ("line", "time", "baseline_pct")))


def upgrade() -> None:
    op.add_column("tokens", sa.Column("suspended_at", sa.Double))
    op.add_column("laps", sa.Column("baseline_pct", sa.Double))
    op.add_column("laps", sa.Column("baseline_u_pct", sa.Double))
    op.create_table(
        "id_floors",
        sa.Column("table_name", sa.String(40), primary_key=True),
        sa.Column("first_id", sa.Integer, nullable=False),
    )
    op.create_table(
        "prior_states",
        sa.Column("line", sa.String(80), primary_key=True),
        sa.Column("entry", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("kind", sa.String(40), nullable=False),
        sa.Column("repair", sa.JSON),
        sa.Column("checkpoint", sa.LargeBinary, nullable=False),
        sa.Column("alarms", sa.JSON, nullable=False),
    )
    _copy_undo_records(op.get_bind())
    op.drop_table("undo")
    op.create_table(
        "calibrations",
        sa.Column("line", sa.String(80), primary_key=True),
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("entry", sa.Integer),
        sa.Column("time", sa.Double),
        sa.Column("actor", sa.Text),
        sa.Column("calibration", sa.String(16), nullable=False),
        sa.Column("document", sa.Text, nullable=False),
        sa.Column("withdrawn", sa.Boolean, nullable=False),
    )
    op.create_table(
        "receipts",
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("status", sa.Integer, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("receipts_by_sequence", "receipts", ["sequence"])
    _fill_lap_baselines(op.get_bind())
    _link_repair_outcomes(op.get_bind())


def _select_entries(connection: sa.Connection, *actions: str) -> list[sa.RowMapping]:
    query = _AUDIT.select().where(_AUDIT.c.action.in_(actions)).order_by(_AUDIT.c.id)
    return list(connection.execute(query).mappings())


def _copy_undo_records(connection: sa.Connection) -> None:
    connection.exec_driver_sql(
        "INSERT INTO prior_states (line, entry, kind, checkpoint, alarms) "
        "SELECT undo.line, entry, action, checkpoint, alarms "
        "FROM undo JOIN audit ON audit.line = undo.line AND audit.id = entry"
    )
    repair_column = sa.column("repair", sa.JSON)
    states = sa.table("prior_states", sa.column("line"), sa.column("entry"), repair_column)
    for entry in _select_entries(connection, "replaced", "removed"):
        repair = {"kind": entry["action"], **(entry["facts"] or {})}
        statement = states.update().filter_by(line=entry["line"], entry=entry["id"])
        connection.execute(statement.values(repair=repair))


def _fill_lap_baselines(connection: sa.Connection) -> None:
    """Sets the baseline that was subtracted from each lap, which only the audit trail has."""
    connection.execute(_LAPS.update().values(baseline_pct=0.0))
    current_pct = dict[str, float]()  # by line
    previous_pct = dict[tuple[str, int], float]()  # before an entry, by line and entry ID
    for entry in _select_entries(connection, "baseline", "new_chain", "withdrawn"):
        line = entry["line"]
        previous_pct[line, entry["id"]] = baseline_pct = current_pct.get(line, 0.0)
        if entry["action"] == "new_chain":
            baseline_pct = 0.0
        elif entry["action"] == "withdrawn":
            baseline_pct = previous_pct.get((line, entry["facts"]["entry"]), baseline_pct)
        elif match := re.search(r"[-+]\d+\.\d+", entry["detail"]):
            baseline_pct = float(match[0])
        current_pct[line] = baseline_pct
        is_later = (_LAPS.c.line == line) & (_LAPS.c.time >= entry["time"])
        connection.execute(_LAPS.update().where(is_later).values(baseline_pct=baseline_pct))


def _link_repair_outcomes(connection: sa.Connection) -> None:
    """Copies the ID of the checked repair from each outcome's text to its `facts`."""
    for entry in _select_entries(connection, "repair_confirmed", "repair_doubted"):
        if match := re.search(r"entry (\d+)", entry["detail"]):
            is_entry = (_AUDIT.c.line == entry["line"]) & (_AUDIT.c.id == entry["id"])
            facts = {"entry": int(match[1])}
            connection.execute(_AUDIT.update().where(is_entry).values(facts=facts))
