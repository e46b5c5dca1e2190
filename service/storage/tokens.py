"""Named access tokens. They are long and random, so an unsalted SHA-256 digest is safe to store."""

import hashlib
import logging
import os
import secrets
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field
from sqlalchemy import Connection, inspect, select

from models.atomic_file import write_atomically
from service.config.changes import SettingChange
from service.config.documents import read_text
from service.errors import ConflictError, SetupError, StoreError
from service.storage.database import Database
from service.storage.preallocated_file import PreallocatedFile
from service.storage.records import AuditEntry, RecordRepository
from service.storage.schema import audit, tokens

Role = Literal["viewer", "operator", "admin"]
_ADMIN_NAME = "admin"  # of the first token, which is not in the database
_RESERVED_NAMES = {_ADMIN_NAME, "pinpitch"}
_MAX_TOKENS = 10_000
_COMMIT_TIMEOUT_S = 5.0
_DIGEST_PREFIX_LENGTH = 16  # hexadecimal digits, so that _MAX_TOKENS fit a PreallocatedFile
_log = logging.getLogger(__name__)


class Principal(BaseModel):
    name: str
    role: Role
    created_at: datetime | None = None
    revoked_at: datetime | None = None
    suspended_at: datetime | None = Field(
        default=None, description="Set by a restore, until an admin confirms the token."
    )

    @property
    def is_active(self) -> bool:
        return not (self.revoked_at or self.suspended_at)


def load_admin_token(data_directory: Path) -> str:
    """Returns PINPITCH_TOKEN, or else the file `admin-token`, which is created if missing."""
    if token := os.environ.get("PINPITCH_TOKEN", "").strip():
        return token
    path = data_directory / "admin-token"
    if not path.exists():
        with write_atomically(path, 0o600) as temporary_path:
            temporary_path.write_text(secrets.token_urlsafe(32) + "\n")
    if not (token := read_text(path).strip()):
        raise SetupError(f"{path} is empty: delete it to have a new token made")
    return token


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class _RevocationList:
    """Revoked digests in a file, so that no database failure or restore reactivates a token."""

    def __init__(self, data_directory: Path) -> None:
        self._file = PreallocatedFile(data_directory / "journal" / "revoked-tokens")
        try:
            content = self._file.read_bytes()
        except ValueError as error:
            _log.error("%s, and is written again from the database", error)
            content = None
        self.is_intact = content is not None
        self._prefixes = set((content or b"").decode().split())

    def __contains__(self, digest: str) -> bool:
        return digest[:_DIGEST_PREFIX_LENGTH] in self._prefixes

    def add_digests(self, digests: Iterable[str]) -> None:
        self._prefixes |= {digest[:_DIGEST_PREFIX_LENGTH] for digest in digests}
        try:
            self._file.write_bytes(" ".join(sorted(self._prefixes)).encode())
        except OSError as error:  # the database stores them too, and the caller waits for that
            _log.error("%s cannot be written: %s", self._file.path, error.strerror)


def read_principals(connection: Connection) -> dict[str, Principal]:
    """Returns the stored tokens by digest, from a database of any schema revision."""
    stored_names = {column["name"] for column in inspect(connection).get_columns(tokens.name)}
    query = select(*(column for column in tokens.c if column.name in stored_names))
    return {row["digest"]: Principal(**row) for row in connection.execute(query).mappings()}


def reconcile_tokens(
    backup: Connection,
    data_directory: Path,
    current: Mapping[str, Principal],
    is_own_backup: bool | None,
) -> list[str]:
    """Revokes the backup's tokens that were revoked since, and suspends those that may have been.

    `current` has the tokens of the database that is replaced. `is_own_backup` tells whether the
    backup was made from `data_directory`, and is None if that is unknown. Returns the names of the
    suspended tokens.
    """
    revocations = _RevocationList(data_directory)
    now = datetime.now(UTC)
    suspended_names = []
    for digest, principal in read_principals(backup).items():
        newer = current.get(digest)
        revoked_at = principal.revoked_at or (newer.revoked_at if newer else None)
        if revoked_at or digest in revocations:
            revoked_at, suspended_at = revoked_at or now, None
        elif newer and is_own_backup is not False:
            suspended_at = newer.suspended_at
        elif is_own_backup and revocations.is_intact:
            suspended_at = principal.suspended_at
        else:
            suspended_at = now
        update = tokens.update().filter_by(digest=digest)
        backup.execute(update.values(revoked_at=revoked_at, suspended_at=suspended_at))
        if suspended_at:
            suspended_names.append(principal.name)
    return sorted(suspended_names)


class TokenStore:
    """Authenticates from memory. A name is never reused, so the audit trail stays unambiguous."""

    def __init__(self, database: Database, data_directory: Path, admin_token: str) -> None:
        self.records = RecordRepository(database, "")  # the service's own audit trail
        self._database = database
        self._lock = threading.Lock()
        self._entry_ids = count(self.records.get_next_id(audit))
        rows = database.read_rows(tokens.select().order_by(tokens.c.created_at))
        # By digest. The dictionary is replaced on each change, so readers need no lock.
        self._principals = {_hash_token(admin_token): Principal(name=_ADMIN_NAME, role="admin")}
        self._principals |= {row["digest"]: Principal(**row) for row in rows}
        self._revocations = _RevocationList(data_directory)
        for digest, principal in self._principals.items():
            is_revocable = not principal.revoked_at and principal.name != _ADMIN_NAME
            if is_revocable and digest in self._revocations:
                self.revoke_token(principal.name, "pinpitch")
        self._revocations.add_digests(row["digest"] for row in rows if row["revoked_at"])
        if names := [
            principal.name for principal in self.list_principals() if principal.suspended_at
        ]:
            _log.warning("restored tokens await an admin's confirmation: %s", ", ".join(names))

    def authenticate_token(self, token: str) -> Principal | None:
        """Returns None if `token` is unknown, revoked or suspended."""
        principal = self._principals.get(_hash_token(token))
        return principal if principal and principal.is_active else None

    def is_suspended(self, token: str) -> bool:
        principal = self._principals.get(_hash_token(token))
        return bool(principal and principal.suspended_at)

    def find_active_principal(self, name: str | None) -> Principal | None:
        active = (principal for principal in self.list_principals() if principal.is_active)
        return next((principal for principal in active if principal.name == name), None)

    def list_principals(self) -> list[Principal]:
        return list(self._principals.values())

    def create_token(self, name: str, role: Role, actor: str) -> str:
        """Returns the new token once it is committed. After a StoreError, `name` is still free."""
        token = secrets.token_urlsafe(32)
        digest = _hash_token(token)
        principal = Principal(name=name, role=role, created_at=datetime.now(UTC))
        with self._lock:
            used_names = {other.name.casefold() for other in self.list_principals()}
            if name.casefold() in used_names | _RESERVED_NAMES:
                raise ConflictError(f"the name {name!r} has been used: choose another")
            if len(self._principals) >= _MAX_TOKENS:
                raise ConflictError(f"there are {_MAX_TOKENS} tokens already")
            if reason := self._database.problem:
                raise StoreError(f"no token was made: {reason}")
            entry, committed = self._save_principal(digest, principal, actor, "token created")
        try:
            committed.result(_COMMIT_TIMEOUT_S)
        except TimeoutError:
            self._revert_creation(digest, entry)
            raise StoreError("no token was made: the database cannot be written") from None
        return token

    def revoke_token(self, name: str, actor: str) -> tuple[Principal, Future[None]] | None:
        """Revokes at once. Returns the principal and the commit's future, or None for no match."""
        if name == _ADMIN_NAME:
            raise ConflictError(
                "to replace the first token, change PINPITCH_TOKEN or delete admin-token, and restart"
            )
        with self._lock:
            for digest, principal in self._principals.items():
                if principal.name == name:
                    revoked_at = principal.revoked_at or datetime.now(UTC)
                    revoked = principal.model_copy(
                        update={"revoked_at": revoked_at, "suspended_at": None}
                    )
                    _, committed = self._save_principal(digest, revoked, actor, "token revoked")
                    self._revocations.add_digests([digest])
                    return revoked, committed
        return None

    def confirm_token(self, name: str, actor: str) -> tuple[Principal, Future[None]] | None:
        """Reactivates a token that a restore has suspended. Returns the same as `revoke_token`."""
        with self._lock:
            for digest, principal in self._principals.items():
                if principal.name == name:
                    if not principal.suspended_at:
                        state = "revoked for good" if principal.revoked_at else "active already"
                        raise ConflictError(f"the token {name!r} is {state}")
                    confirmed = principal.model_copy(update={"suspended_at": None})
                    _, committed = self._save_principal(digest, confirmed, actor, "token confirmed")
                    return confirmed, committed
        return None

    def record_setting_change(self, change: SettingChange) -> None:
        """Audits a change of the plant file, which shares the tokens' audit trail."""
        facts = {"setting": change.setting, "old": change.old, "new": change.new}
        entry = AuditEntry.create_now(
            next(self._entry_ids), "pinpitch", "setting_changed", str(change), facts=facts
        )
        self._database.submit_write(lambda connection: self.records.save_entry(connection, entry))

    def _revert_creation(self, digest: str, entry: AuditEntry) -> None:
        """Queues a compensating write, because the token's own write cannot be cancelled."""

        def delete_rows(connection: Connection) -> None:
            connection.execute(tokens.delete().filter_by(digest=digest))
            connection.execute(audit.delete().filter_by(line="", id=entry.id))

        with self._lock:
            remaining = self._principals.copy()
            del remaining[digest]
            self._principals = remaining
            self._database.submit_write(delete_rows)

    def _save_principal(
        self, digest: str, principal: Principal, actor: str, action: str
    ) -> tuple[AuditEntry, Future[None]]:
        self._principals = self._principals | {digest: principal}
        detail = f"{principal.name} ({principal.role})"
        entry = AuditEntry.create_now(next(self._entry_ids), actor, action, detail)

        def write_rows(connection: Connection) -> None:
            connection.execute(tokens.delete().filter_by(name=principal.name))
            connection.execute(tokens.insert(), {"digest": digest, **principal.model_dump()})
            self.records.save_entry(connection, entry)

        return entry, self._database.submit_write(write_rows)
