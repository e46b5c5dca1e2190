"""The tables. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
)


class UnixTime(TypeDecorator[datetime]):
    """A UTC datetime stored as seconds since 1970, which every database orders the same way."""

    impl = Double
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> float | None:
        return value.timestamp() if value else None

    def process_result_value(self, value: float | None, dialect: Dialect) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(value, UTC)


def _make_line_column() -> Column[str]:
    return Column("line", String(80), primary_key=True)


def _make_key_column(name: str, column_type: type[Integer] = Integer) -> Column[int]:
    return Column(name, column_type, primary_key=True, autoincrement=False)


metadata = MetaData()

# `memory` is the encoded checkpoint.
lines = Table("lines", metadata, _make_line_column(), Column("memory", LargeBinary, nullable=False))

# `serial` is that of the line's last committed record. See `spool`.
spool_positions = Table(
    "spool_positions", metadata, _make_line_column(), Column("serial", BigInteger, nullable=False)
)

alarms = Table(
    "alarms",
    metadata,
    _make_line_column(),
    _make_key_column("id"),
    Column("kind", String(40), nullable=False),
    Column("severity", String(20), nullable=False),
    Column("message", Text, nullable=False),
    Column("value_pct", Double),
    Column("link", Integer),
    Column("link_id", BigInteger),  # each renumbering allocates a new ID for every link
    Column("distance_mm", Double),
    Column("raised_at", UnixTime, nullable=False),
    Column("cleared_at", UnixTime),
    Column("acknowledged_at", UnixTime),
    Column("acknowledged_by", Text),
    Column("shelved_until", UnixTime),
)

evidence = Table(
    "evidence",
    metadata,
    _make_line_column(),
    _make_key_column("alarm"),
    Column("bytes", Integer, nullable=False),
    Column("jpeg", LargeBinary, nullable=False),
)

link_images = Table(
    "link_pictures",
    metadata,
    _make_line_column(),
    _make_key_column("link_id", BigInteger),
    Column("time", UnixTime, nullable=False),
    Column("jpeg", LargeBinary, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("role", String(20), nullable=False),
    Column("digest", String(64), nullable=False),
    Column("created_at", UnixTime, nullable=False),
    Column("revoked_at", UnixTime),
    Column("suspended_at", UnixTime),  # a restored token that awaits an admin's confirmation
)

# A restore sets `alarms`: the alarms raised since the backup have used the IDs below `first_id`.
# Deleting a chain sets `chains`.
id_floors = Table(
    "id_floors",
    metadata,
    Column("table_name", String(40), primary_key=True),
    Column("first_id", Integer, nullable=False),
)

# The requests that had an `Idempotency-Key`, with their responses. See `receipts.Receipt`.
receipts = Table(
    "receipts",
    metadata,
    Column("key", String(64), primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("fingerprint", String(64), nullable=False),
    Column("status", Integer, nullable=False),
    Column("body", Text, nullable=False),
    Index("receipts_by_sequence", "sequence"),
)

outbox = Table(
    "outbox",
    metadata,
    _make_key_column("id"),
    Column("destination", String(20), nullable=False),
    Column("line", String(80), nullable=False),
    Column("message", Text, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    _make_line_column(),
    _make_key_column("id"),
    Column("time", UnixTime, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", String(40), nullable=False),
    Column("alarm", Integer),
    Column("detail", Text, nullable=False),
    Column("comment", Text, nullable=False),
    Column("facts", JSON(none_as_null=True)),
    Index("audit_by_alarm", "line", "alarm"),
    Index("audit_by_action", "line", "action", "id"),
)

# The line's state and active alarms from just before an audit entry, for its withdrawal.
prior_states = Table(
    "prior_states",
    metadata,
    _make_line_column(),
    _make_key_column("entry"),
    Column("kind", String(40), nullable=False),
    Column("repair", JSON(none_as_null=True)),  # with the link numbers of `checkpoint`
    Column("checkpoint", LargeBinary, nullable=False),
    Column("alarms", JSON, nullable=False),
)

# The periods in which a calibration was in use. `document` is the text of its file.
calibrations = Table(
    "calibrations",
    metadata,
    _make_line_column(),
    _make_key_column("id"),
    Column("entry", Integer),  # of its row in `prior_states`, if it has one
    Column("time", UnixTime),
    Column("actor", Text),
    Column("calibration", String(16), nullable=False),
    Column("document", Text, nullable=False),
    Column("withdrawn", Boolean, nullable=False),
)

# `told` maps an alarm's key, or a report's week, to the time of its last notification.
notices = Table(
    "notices",
    metadata,
    _make_line_column(),
    Column("destination", String(20), primary_key=True),
    Column("told", JSON, nullable=False),
)

laps = Table(
    "laps",
    metadata,
    _make_line_column(),
    _make_key_column("id"),
    Column("time", UnixTime, nullable=False),
    Column("chain", Integer, nullable=False),
    Column("elongation_pct", Double, nullable=False),
    Column("u_pct", Double, nullable=False),
    Column("coverage", Double, nullable=False),
    Column("worst_link", Integer),
    Column("worst_section_pct", Double),
    Column("weights", String(16)),
    Column("calibration", String(16)),
    Column("run_h", Double),
    Column("distance_m", Double),
    Column("baseline_pct", Double),  # which has been subtracted from the two elongations
    Column("baseline_u_pct", Double),  # its part of `u_pct`, in quadrature
    Index("laps_by_time", "line", "time"),
)

# A lap's readings in blocks by link ID, so that a link's history reads only one block per lap.
lap_blocks = Table(
    "lap_blocks",
    metadata,
    _make_line_column(),
    _make_key_column("block", BigInteger),
    _make_key_column("lap"),
    Column("data", LargeBinary, nullable=False),
    Index("lap_blocks_by_lap", "line", "lap"),
)
