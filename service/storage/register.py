"""The register's chains and their entries in the database."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from sqlalchemy import Connection, Table, func, select

from service.config.asset import Asset, RegisteredChain
from service.errors import StoreError
from service.maintenance.readings import Entry
from service.storage.database import Database, Write
from service.storage.prognoses import delete_prognoses
from service.storage.register_schema import chain_entries, chains, prognoses, surveys
from service.storage.schema import id_floors

_COMMIT_TIMEOUT_S = 60.0  # an import of ten years of a large plant is one transaction
_SIMULATED_SUFFIX = "/simulated"  # see `LineConfig.store_key`


def commit_write(database: Database, write: Write) -> None:
    """Returns once `write` is committed. Raises `StoreError` if it is not."""
    if problem := database.problem:
        raise StoreError(f"nothing was changed: {problem}")
    future = database.submit_write(write)
    try:
        future.result(_COMMIT_TIMEOUT_S)
    except TimeoutError:
        outcome = "nothing was changed" if database.cancel_write(future) else "it may be stored yet"
        raise StoreError(f"the database cannot be written: {outcome}") from None


def get_next_id(database: Database, table: Table) -> int:
    return int(database.read_rows(select(func.max(table.c.id).label("id")))[0]["id"] or 0) + 1


class RegisterRepository:
    """A method that takes a `connection` is for `commit_write`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def list_chains(self) -> list[RegisteredChain]:
        return [
            RegisteredChain.model_construct(
                id=row["id"],
                line=row["line"] and row["line"].removesuffix(_SIMULATED_SUFFIX),
                simulated=(row["line"] or "").endswith(_SIMULATED_SUFFIX),
                **row["settings"],
            )
            for row in self._database.read_rows(select(chains).order_by(chains.c.id))
        ]

    def list_entries(self, chain_ids: Collection[int]) -> defaultdict[int, list[Entry]]:
        """Returns the entries by chain ID, in the order in which they were stored."""
        columns = [chain_entries.c[name] for name in Entry._fields]
        query = select(*columns, chain_entries.c.chain).order_by(chain_entries.c.id)
        entries = defaultdict[int, list[Entry]](list)
        for row in self._database.read_rows(query.where(chain_entries.c.chain.in_(chain_ids))):
            chain_id = row.pop("chain")
            entries[chain_id].append(Entry(**row))
        return entries

    def save_chains(self, connection: Connection, items: Collection[RegisteredChain]) -> None:
        delete_prognoses(connection, [chain.id for chain in items])
        for chain in items:
            connection.execute(chains.delete().filter_by(id=chain.id))
        rows = [
            {
                "id": chain.id,
                "line": chain.line and chain.line + _SIMULATED_SUFFIX * chain.simulated,
                "settings": chain.model_dump(include=set(Asset.model_fields)),
            }
            for chain in items
        ]
        if rows:
            connection.execute(chains.insert(), rows)

    def get_next_chain_id(self) -> int:
        """A deleted chain's ID is never used again, since its printed label may still be on site."""
        floors = self._database.read_rows(select(id_floors).filter_by(table_name=chains.name))
        return max([get_next_id(self._database, chains), *(row["first_id"] for row in floors)])

    def delete_chain(self, connection: Connection, chain_id: int, next_id: int) -> None:
        connection.execute(id_floors.delete().filter_by(table_name=chains.name))
        connection.execute(id_floors.insert(), {"table_name": chains.name, "first_id": next_id})
        connection.execute(chains.delete().filter_by(id=chain_id))
        for table in chain_entries, surveys, prognoses:
            connection.execute(table.delete().filter_by(chain=chain_id))

    def insert_entries(self, connection: Connection, items: Iterable[tuple[int, Entry]]) -> None:
        """`items` are chain IDs with their entries."""
        if rows := [entry._asdict() | {"chain": chain_id} for chain_id, entry in items]:
            connection.execute(chain_entries.insert(), rows)
            delete_prognoses(connection, {row["chain"] for row in rows})

    def delete_entry(self, connection: Connection, chain_id: int, entry_id: int) -> None:
        connection.execute(chain_entries.delete().filter_by(chain=chain_id, id=entry_id))
        delete_prognoses(connection, [chain_id])
