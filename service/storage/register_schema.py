"""The tables of the chain register. Importing this module adds them to `schema.metadata`."""

from sqlalchemy import (
    JSON,
    Column,
    Date,
    Double,
    Index,
    Integer,
    LargeBinary,
    String,
    Table,
    Text,
)

from service.storage.schema import UnixTime
from service.storage.schema import metadata as metadata

chains = Table(
    "chains",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("line", String(80)),  # the store key of the line that watches it
    Column("settings", JSON, nullable=False),  # an `Asset`
)

# The columns are the fields of `readings.Entry`.
chain_entries = Table(
    "chain_entries",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("chain", Integer, nullable=False),
    Column("date", Date, nullable=False),
    Column("kind", String(20), nullable=False),
    Column("elongation_pct", Double),
    Column("u_pct", Double),
    Column("position", Text, nullable=False),
    Column("first", Integer),
    Column("pitches", Integer),
    Column("length_mm", Double),
    Column("comment", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Index("chain_entries_by_chain", "chain"),
)

# A cache: each change of a chain, its entries or its surveys deletes its row.
prognoses = Table(
    "prognoses",
    metadata,
    Column("chain", Integer, primary_key=True, autoincrement=False),
    Column("version", Text, nullable=False),  # of the program that computed it
    Column("document", Text, nullable=False),
)

# An uploaded video is a file in the data directory while its state is `queued`.
surveys = Table(
    "surveys",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("chain", Integer, nullable=False),
    Column("time", UnixTime, nullable=False),
    Column("name", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("digest", String(64), nullable=False),  # of the video
    Column("scale", JSON, nullable=False),  # `ScaleInputs`
    Column("state", String(20), nullable=False),
    Column("problem", Text),
    Column("result", JSON(none_as_null=True)),  # a `SurveySummary`
    Column("links", LargeBinary),  # see `surveys.LINK_DTYPE`
    Column("jpeg", LargeBinary),
    Index("surveys_by_chain", "chain"),
)
