"""The register's stored prognoses: a cache that spares a restart the time to compute them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.metadata import version
from itertools import batched

from pydantic import TypeAdapter
from sqlalchemy import Connection, select

from service.maintenance.prognosis import Prognosis
from service.storage.database import Database
from service.storage.register_schema import prognoses

_DELETE_BATCH_SIZE = 500


def delete_prognoses(connection: Connection, chain_ids: Collection[int]) -> None:
    """Belongs in the transaction of each change that a prognosis depends on."""
    for batch in batched(chain_ids, _DELETE_BATCH_SIZE):
        connection.execute(prognoses.delete().where(prognoses.c.chain.in_(batch)))


class PrognosisRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._adapter = TypeAdapter(Prognosis)
        self._version = version("pinpitch")

    def load_prognoses(self) -> dict[int, Prognosis]:
        """Returns those that this release has computed, by chain ID."""
        loaded = {}
        for row in self._database.read_rows(select(prognoses).filter_by(version=self._version)):
            with suppress(ValueError):  # it is computed again
                loaded[row["chain"]] = self._adapter.validate_json(row["document"])
        return loaded

    def submit_prognoses(self, by_chain_id: Mapping[int, Prognosis]) -> None:
        """Queues their write, unless the database is failing."""
        rows = [
            {
                "chain": chain_id,
                "version": self._version,
                "document": self._adapter.dump_json(prognosis).decode(),
            }
            for chain_id, prognosis in by_chain_id.items()
        ]

        def write_rows(connection: Connection) -> None:
            delete_prognoses(connection, by_chain_id)
            connection.execute(prognoses.insert(), rows)

        if rows and not self._database.problem:
            self._database.submit_write(write_rows)
