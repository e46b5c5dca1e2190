"""Wording that the messages of several layers share."""

from collections.abc import Sequence


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Returns "1 link" or "2 links". `plural` defaults to `noun` with an "s"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def join_words(words: Sequence[str]) -> str:
    """Returns "a", "a and b" or "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
