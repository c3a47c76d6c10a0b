"""Writes small files, so that a reader sees all of one or none of it, even after a crash."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

TOUCH_INTERVAL = 3600
"""How often our files in /tmp are touched. Many systems clear it of what has been left alone for ten days."""


def touch(files: Iterable[Path | int]) -> None:
    """Set the times of these paths or descriptors to now, where that is possible."""
    for file in files:
        with suppress(OSError):
            os.utime(file)


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        if folder.parent != folder and not folder.parent.exists():
            make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600, durable: bool = False) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            temporary.unlink()
        raise
