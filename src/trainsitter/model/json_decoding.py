"""Decodes JSON that another process wrote, and that may be cut short or damaged."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def decode_optional(data: bytes | str, kind: type[T]) -> T | None:
    """Return the JSON decoded as `kind`, or None if it is malformed, is not UTF-8 or is nested too deeply."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def read_optional(path: Path, kind: type[T]) -> T | None:
    """Return the JSON file decoded as `kind`, or None if it is missing or malformed."""
    with suppress(OSError):
        return decode_optional(path.read_bytes(), kind)
    return None
