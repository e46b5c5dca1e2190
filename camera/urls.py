"""Finds the login in a URL as users type it, with a password that is not percent-encoded."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

_HOST = r"(?P<host>\[[\w:.%]+\]|[\w.~%-]*)(?::\d{0,5})?"
_STANDARD_AUTHORITY = re.compile(rf"(?:[^/?#]*@)?{_HOST}(?=[/?]|$)")
_HOST_AND_PORT = re.compile(rf"{_HOST}(?=[/?#]|$)")
_AT_SIGN_IN_PARAMETER = re.compile(r"[/?&;]\w+=[^&;]*@[^@]*$")


class UrlParts(NamedTuple):
    prefix: str  # the scheme and `://`
    login: str  # `user:password`, or empty
    location: str  # from the host on

    def encode_login(self, is_literal: bool = False) -> str:
        """Returns the URL with a percent-encoded login.

        Percent escapes in `login` are kept, unless `is_literal` makes each `%` a plain character.
        """
        if not self.login:
            return self.prefix + self.location
        encoded_parts = (
            quote(part if is_literal else unquote_to_bytes(part), safe="")
            for part in self.login.split(":", 1)
        )
        return f"{self.prefix}{':'.join(encoded_parts)}@{self.location}"


def split_url(url: str, allows_at_sign: bool = False) -> UrlParts:
    """Splits `url` around its login, whose password may contain any of `#/?@:`.

    An `@` after the first `/` or `?` is ambiguous. It ends the login, unless the URL evidently has
    its host before it. With `allows_at_sign` such an `@` is expected, so a URL that is valid by
    RFC 3986 is split accordingly.
    """
    scheme, separator, rest = url.partition("://")
    login_ends = [match.start() for match in re.finditer("@", rest)]
    standard = _STANDARD_AUTHORITY.match(rest)
    if standard and (allows_at_sign or _has_evident_host(standard)):
        login_ends = [end for end in login_ends if end < standard.end()]
    elif allows_at_sign:
        login_ends = [end for end in login_ends if _HOST_AND_PORT.match(rest, end + 1)][:1]
    if not login_ends:
        return UrlParts(scheme + separator, "", rest)
    return UrlParts(scheme + separator, rest[: login_ends[-1]], rest[login_ends[-1] + 1 :])


def redact_url(url: str) -> str:
    """Returns only the scheme, host and port: the login, path and query can each be a secret.

    The host is omitted if it could be part of a password. Text that is no URL is returned as is.
    """
    if "://" not in url:
        return url
    prefix, login, location = split_url(url)
    if not (match := _HOST_AND_PORT.match(location)):
        return f"{prefix}…"
    is_ambiguous = "@" in location and ":" in login + match[0]
    return f"{prefix}…" if is_ambiguous and not _is_ip_address(match["host"]) else prefix + match[0]


def _has_evident_host(authority: re.Match[str]) -> bool:
    host = authority["host"]
    return (
        ":" not in authority[0]  # so there is no password
        or "." in host
        or host == "localhost"
        or _is_ip_address(host)
        or bool(_AT_SIGN_IN_PARAMETER.search(authority.string, authority.end()))
    )


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True
