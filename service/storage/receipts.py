"""The requests that had an `Idempotency-Key`, so that none is executed twice, even after a restart.

A write that a request causes stores a provisional receipt in its own transaction. The response
replaces that before it is sent.
"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel
from sqlalchemy import Connection

from service.storage.database import Database, has_write_failed
from service.storage.schema import receipts

MAX_RECEIPTS = 5000
_LOST_RESPONSE = json.dumps(
    {"detail": "this request has been executed, but its response is no longer known"}
)


class Receipt(BaseModel, frozen=True):
    """The field names are the table's columns, and keys in the journal."""

    key: str  # a digest of the key, the token, the method and the path
    sequence: int
    fingerprint: str  # a digest of the query and the body
    status: int
    body: str  # JSON, or empty


@dataclass
class KeyedRequest:
    """A request that is being executed."""

    key: str
    sequence: int
    get_fingerprint: Callable[[], str]
    is_response: Callable[[BaseModel], bool]  # whether a result has the type of the response
    is_answered: bool = False  # definitely, so that a provisional receipt is out of date
    has_written: bool = False

    def create_receipt(self, status: int = 409, body: str = _LOST_RESPONSE) -> Receipt:
        fields = {"key": self.key, "sequence": self.sequence, "fingerprint": self.get_fingerprint()}
        return Receipt.model_validate({**fields, "status": status, "body": body})


current_request = ContextVar[KeyedRequest | None]("current_request", default=None)


def create_provisional_receipt(result: BaseModel) -> Receipt | None:
    """Returns the receipt to store with `result`, or None outside a request that has a key."""
    if (request := current_request.get()) is None:
        return None
    request.has_written = True
    if request.is_response(result):
        return request.create_receipt(200, result.model_dump_json())
    return request.create_receipt()


def save_receipt(connection: Connection, receipt: Receipt) -> None:
    is_expired = receipts.c.sequence <= receipt.sequence - MAX_RECEIPTS
    connection.execute(receipts.delete().where((receipts.c.key == receipt.key) | is_expired))
    connection.execute(receipts.insert(), receipt.model_dump())


class ReceiptStore:
    """Thread-safe. It answers from memory, so that keys also work while the database fails."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._receipts = dict[str, Receipt]()
        self._last_sequence = 0
        for row in database.read_rows(receipts.select().order_by(receipts.c.sequence)):
            self.cache_receipt(Receipt(**row))

    def find_receipt(self, key: str) -> Receipt | None:
        return self._receipts.get(key)

    def allocate_sequence(self) -> int:
        with self._lock:
            self._last_sequence += 1
            return self._last_sequence

    def cache_receipt(self, receipt: Receipt) -> None:
        with self._lock:
            self._last_sequence = max(self._last_sequence, receipt.sequence)
            self._receipts[receipt.key] = receipt
            if len(self._receipts) > MAX_RECEIPTS:
                del self._receipts[next(iter(self._receipts))]

    def cache_on_commit(self, receipt: Receipt, committed: Future[None]) -> None:
        """Caches a provisional `receipt` once it is stored, unless its request has been answered."""
        request = current_request.get()

        def cache_if_current(_: Future[None]) -> None:
            if not (has_write_failed(committed) or (request and request.is_answered)):
                self.cache_receipt(receipt)

        committed.add_done_callback(cache_if_current)

    def store_receipt(self, receipt: Receipt) -> Future[None] | None:
        """Returns the future of the commit, or None if the database is failing."""
        if self._database.problem:
            return None
        return self._database.submit_write(partial(save_receipt, receipt=receipt))

    def delete_receipt(self, key: str) -> None:
        with self._lock:
            self._receipts.pop(key, None)
        statement = receipts.delete().filter_by(key=key)
        self._database.submit_write(lambda connection: connection.execute(statement))
