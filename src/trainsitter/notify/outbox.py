"""Keeps messages on disk until they are accepted. Each is sent under a lock that ends when its holder dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from trainsitter.model.json_decoding import read_optional
from trainsitter.notify.message import FORMAT, Message
from trainsitter.store.files import make_private_folder, write_atomically

_LEASE_SECONDS = 300  # a lease takes the place of a lock on file systems that have none
_KEEP_REFUSED = 30 * 86400


class Tries(msgspec.Struct):
    """Records the failed tries to send one message."""

    count: int = 0
    not_before: float = 0
    """The server asked us not to try again before this Unix time."""
    reason: str | None = None
    remaining: list[str] | None = None


class Unreadable(Exception):
    """A stored message is damaged, or has a newer format."""


class _Versioned(msgspec.Struct):
    format: int = FORMAT


def server_key_of(name: str) -> str:
    """Return the `Message.server_key` of the message that is stored under this name."""
    return name.split("-")[1]


def _take_lease(lease: Path) -> bool:
    try:
        if lease.exists() and time.time() - lease.stat().st_mtime > _LEASE_SECONDS:
            lease.rmdir()
        lease.mkdir()
    except OSError:
        return False
    return True


@contextmanager
def _locked(descriptor: int, path: Path) -> Iterator[bool]:
    """Try to lock the file, and yield whether that worked."""
    lease = None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = True
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            is_ours = False
        else:
            lease = path.with_suffix(".lease")
            is_ours = _take_lease(lease)
    try:
        yield is_ours
    finally:
        with suppress(OSError):
            if lease and is_ours:
                lease.rmdir()
            else:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked child may share the lock


class Outbox:
    def __init__(self, home: Path) -> None:
        self.folder = home / "outbox"

    def put(self, message: Message) -> str:
        """Store a message and return its name, which sorts by age and holds its server key. Raises OSError."""
        name = f"{int(message.created.timestamp() * 1e6):017d}-{message.server_key}-{message.id}"
        make_private_folder(self.folder)
        write_atomically(self.folder / f"{name}.json", msgspec.json.encode(message), durable=True)
        with suppress(OSError):  # the rename must outlive a power cut too
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return name

    def names(self, suffix: str = ".json") -> list[str]:
        with suppress(OSError):
            files = (name for name in os.listdir(self.folder) if name.endswith(suffix) and name.count("-") >= 2)
            return sorted(name.removesuffix(suffix) for name in files if name[0] != ".")
        return []

    @contextmanager
    def claim(self, name: str) -> Iterator[Message | None]:
        """Lock a message and yield it, or yield None if another process has sent it or is sending it."""
        path = self.folder / f"{name}.json"
        try:
            file = open(path, "r+b")  # noqa: SIM115 - NFS locks only files that are open for writing
        except FileNotFoundError:
            yield None
            return
        with file, _locked(file.fileno(), path) as is_ours:
            if not is_ours or not path.exists():
                yield None
                return
            try:
                data = file.read()
                if msgspec.json.decode(data, type=_Versioned).format > FORMAT:
                    raise Unreadable(f"{path} was stored by a newer trainsitter; upgrade to send it")
                message = msgspec.json.decode(data, type=Message)
            except msgspec.DecodeError:
                self.refuse(name)
                raise Unreadable(f"{path} was damaged, and has been set aside") from None
            yield message

    def tries(self, name: str) -> Tries:
        return read_optional(self.folder / f"{name}.tries", Tries) or Tries()

    def record_tries(self, name: str, tries: Tries) -> None:
        with suppress(OSError):
            write_atomically(self.folder / f"{name}.tries", msgspec.json.encode(tries))

    def remove(self, name: str, suffix: str = ".json") -> None:
        for ending in (suffix, ".tries"):
            (self.folder / f"{name}{ending}").unlink(missing_ok=True)

    def refuse(self, name: str) -> None:
        """Set a message aside for a month, in case a wrong password caused the refusal."""
        (self.folder / f"{name}.json").rename(self.folder / f"{name}.refused")
        for old in self.names(".refused"):
            with suppress(OSError):
                if old != name and time.time() - (self.folder / f"{old}.refused").stat().st_mtime > _KEEP_REFUSED:
                    self.remove(old, ".refused")

    def restore_refused(self) -> None:
        for name in self.names(".refused"):
            with suppress(OSError):
                (self.folder / f"{name}.refused").rename(self.folder / f"{name}.json")
