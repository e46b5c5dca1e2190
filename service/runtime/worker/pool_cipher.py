"""Encrypts the traffic between a station and its pool, with keys derived from their shared token.

The token is never sent, and a pool's nodes need no certificates.
"""

import hashlib
import hmac
import secrets
from typing import Literal, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_SALT_BYTES = 16
_NONCE_BYTES = 12
_TAG_BYTES = 16
OVERHEAD_BYTES = _NONCE_BYTES + _TAG_BYTES  # by which encryption lengthens a body

Direction = Literal["request", "response"]


def derive_pool_key(token: str) -> bytes:
    """Uses scrypt, since a user chooses the token, and captured traffic lets one test guesses."""
    return hashlib.scrypt(token.encode(), salt=b"pinpitch pool", n=2**14, r=8, p=1, dklen=32)


class ExchangeCipher:
    """The AES-GCM keys of one request and its response, so that no other response is accepted."""

    def __init__(self, pool_key: bytes, query: str, salt: str | None = None) -> None:
        """`query` has the request's unencrypted parameters. A client leaves `salt` None."""
        self._pool_key = pool_key
        self._query = query
        self._salt = salt or secrets.token_hex(_SALT_BYTES)

    @classmethod
    def from_authorization(cls, pool_key: bytes, query: str, header: str) -> Self | None:
        """Returns None unless `header` is the `authorization` of a client with the same key."""
        cipher = cls(pool_key, query, header.removeprefix("Pool ").partition(".")[0])
        is_valid = hmac.compare_digest(cipher.authorization.encode(), header.encode())
        return cipher if is_valid else None

    @property
    def authorization(self) -> str:
        """The header by which a node rejects a stranger before it reads the body."""
        return f"Pool {self._salt}.{self._derive_key('authorization').hex()}"

    def encrypt_body(self, direction: Direction, plaintext: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + AESGCM(self._derive_key(direction)).encrypt(nonce, plaintext, None)

    def decrypt_body(self, direction: Direction, body: bytes) -> bytes | None:
        """Returns None if `body` was altered, or belongs to another exchange."""
        view = memoryview(body)
        try:
            cipher = AESGCM(self._derive_key(direction))
            return cipher.decrypt(view[:_NONCE_BYTES], view[_NONCE_BYTES:], None)
        except (InvalidTag, ValueError):
            return None

    def _derive_key(self, purpose: str) -> bytes:
        label = repr((purpose, self._salt, self._query)).encode()
        return hmac.digest(self._pool_key, label, "sha256")
