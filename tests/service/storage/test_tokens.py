"""Tokens, with a locked database and after a restore."""

import shutil
from contextlib import contextmanager

import pytest

from service.errors import StoreError
from service.storage.backup import create_backup, restore_backup
from service.storage.records import Window
from service.storage.store import open_store
from service.storage.tokens import TokenStore
from tests.support.kills import lock_database


@contextmanager
def open_tokens(data_directory):
    with open_store(data_directory) as store:
        yield TokenStore(store.database, data_directory, "first")


def test_token_that_cannot_be_stored_is_not_created_and_its_name_stays_free(tmp_path, monkeypatch):
    with open_tokens(tmp_path) as tokens:
        with monkeypatch.context() as patch, lock_database(tmp_path):
            patch.setattr("service.storage.tokens._COMMIT_TIMEOUT_S", 0.1)
            for name in "scada", "historian":
                with pytest.raises(StoreError, match="no token was made"):
                    tokens.create_token(name, "admin", "admin")
        token = tokens.create_token("scada", "viewer", "admin")
    with open_tokens(tmp_path) as tokens:
        assert [principal.name for principal in tokens.list_principals()] == ["admin", "scada"]
        assert tokens.authenticate_token(token).role == "viewer"
        assert [entry.detail for entry in tokens.records.list_audit_entries(Window())] == [
            "scada (viewer)"
        ]


@pytest.mark.parametrize("lost_name", ["journal", "pinpitch.db"])
def test_restore_reactivates_no_revoked_token(tmp_path, lost_name):
    data_directory = tmp_path / "data"
    with open_tokens(data_directory) as tokens:
        revoked, active = (
            tokens.create_token(name, "operator", "admin") for name in ("revoked", "active")
        )
        create_backup(data_directory, tmp_path / "backup.db")
        tokens.revoke_token("revoked", "admin")[1].result(60)
    if lost_name == "journal":  # as in a data directory of release 0.1.0
        shutil.rmtree(data_directory / lost_name)
    else:
        (data_directory / lost_name).write_bytes(b"damaged" * 1000)
    restore_backup(tmp_path / "backup.db", data_directory)
    with open_tokens(data_directory) as tokens:
        assert (tokens.authenticate_token(revoked), tokens.authenticate_token(active).name) == (
            None,
            "active",
        )


def test_revocation_persists_without_a_database_commit(tmp_path):
    with open_store(tmp_path) as store:
        tokens = TokenStore(store.database, tmp_path, "first")
        token = tokens.create_token("revoked", "operator", "admin")
        store.database.close()
        assert not tokens.revoke_token("revoked", "admin")[1].done()
    with open_tokens(tmp_path) as tokens:
        assert tokens.authenticate_token(token) is None
