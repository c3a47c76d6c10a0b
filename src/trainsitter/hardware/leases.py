"""Keeps leases on GPUs and CPU slots as locked files, which hold across users and end when their holder does."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec

from trainsitter.model.errors import TrainsitterError
from trainsitter.model.json_decoding import decode_optional


class Holder(msgspec.Struct):
    user: str = "?"
    run: str = "?"
    memory: int | None = None
    """The bytes reserved, or None for the whole card."""
    found_used: int = 0
    """The bytes that others were using when the lease began."""


def _open(path: Path, *, create: bool = True) -> int:
    """Open a file that all users share.

    Creating it is tried second: Linux refuses O_CREAT on another's file in /tmp.
    """
    try:
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        if not create:
            raise
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return _open(path, create=False)
    os.fchmod(descriptor, 0o666)
    return descriptor


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def take_slot(folder: Path, slots: int) -> int | None:
    """Lock a free CPU slot and return its descriptor, or None if all are taken."""
    for number in range(slots):
        if _try_lock(descriptor := _open(folder / f"slot-{number}")):
            return descriptor
        os.close(descriptor)
    return None


class Leases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                folder.chmod(0o1777)
            os.close(_open(folder / "turn"))
        except OSError as error:
            raise TrainsitterError(
                f"cannot keep GPU leases in {folder} ({error.strerror}); see TRAINSITTER_LEASES"
            ) from None

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Keep others from taking leases during the block. Yield False if the lock was not free within a second."""
        descriptor = _open(self._folder / "turn")
        deadline = time.monotonic() + 1
        try:
            while not (acquired := _try_lock(descriptor)) and time.monotonic() < deadline:
                time.sleep(0.002)
            yield acquired
        finally:
            os.close(descriptor)

    def holders(self) -> dict[str, list[Holder]]:
        """Return the current holders of each card, by its UUID."""
        found: dict[str, list[Holder]] = {}
        for path in self._folder.glob("*.lease"):
            with suppress(OSError), open(_open(path, create=False), "rb") as file:
                if not _try_lock(file.fileno()):
                    holder = Holder()
                    with suppress(OSError):
                        holder = decode_optional(file.read(4096), Holder) or holder
                    uuid = path.name.partition(".")[0]
                    found.setdefault(uuid, []).append(holder)
        return found

    def take(self, uuid: str, holder: Holder) -> int:
        """Take a lease on a card. Return the descriptor, which holds the lease until it is closed."""
        for number in count():
            if _try_lock(descriptor := _open(self._folder / f"{uuid}.{number}.lease")):
                break
            os.close(descriptor)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, msgspec.json.encode(holder))
        return descriptor

    def set_aside(self, uuid: str, reason: str) -> None:
        """Keep jobs off a card. An empty reason undoes that, since one user cannot delete another's file."""
        with open(_open(self._folder / f"{uuid}.aside"), "wb") as file:
            file.truncate(0)
            file.write(reason.encode(errors="replace")[:300])

    def reason_set_aside(self, uuid: str) -> str:
        with suppress(OSError), open(_open(self._folder / f"{uuid}.aside", create=False), "rb") as file:
            return file.read(300).decode(errors="replace")
        return ""
