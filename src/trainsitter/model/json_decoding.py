"""Decodes JSON that another process wrote, and that may be cut short or damaged."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


def decode_optional(data: bytes | str, kind: type[T]) -> T | None:
    """Return the JSON decoded as `kind`, or None if it is malformed, is not UTF-8 or is nested too deeply."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
