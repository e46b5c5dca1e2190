"""Authentication and authorization of OPC UA sessions."""

from contextvars import ContextVar
from typing import Any

from asyncua import ua
from asyncua.crypto.permission_rules import SimpleRoleRuleset, User, UserRole

from service.storage.tokens import TokenStore

# The user of the current request: asyncua passes no caller to a method's callback.
_current_username = ContextVar[str | None]("current_username", default=None)


class AccessControl(SimpleRoleRuleset):  # type: ignore[misc]
    """asyncua's user manager and permission ruleset.

    The user name is a token's name and the password is the token. Once the token is revoked, every
    request of its sessions is denied.
    """

    def __init__(self, tokens: TokenStore) -> None:
        super().__init__()
        self._tokens = tokens

    def get_user(
        self, iserver: Any, username: str | None, password: str | None, certificate: bytes | None
    ) -> User | None:
        principal = self._tokens.authenticate_token(password or "")
        return User(UserRole.User, username) if principal and principal.name == username else None

    def check_validity(self, user: User, action_type_id: ua.NodeId, body: Any) -> bool:
        _current_username.set(user.name)
        is_active = self._tokens.find_active_principal(user.name) is not None
        return is_active and super().check_validity(user, action_type_id, body)

    def require_operator(self) -> str:
        """Returns the caller's name, or raises BadUserAccessDenied for a viewer.

        A server without logins denies every caller, because an input can suppress a camera fault.
        """
        username = _current_username.get()
        principal = self._tokens.find_active_principal(username) if username else None
        if principal is None or principal.role == "viewer":
            raise ua.uaerrors.BadUserAccessDenied
        return principal.name
