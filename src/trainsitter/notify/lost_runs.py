"""Notifies the owner of a run whose supervisor vanished.

A supervisor stores its destinations in `running/ID.json`, and removes the file when it reports the run's end. If the
file outlives its supervisor, the first trainsitter process to see it claims it by renaming it, and sends the message.
"""

import fcntl
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from trainsitter import config
from trainsitter.config import Settings
from trainsitter.guard import guard
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.run import Run
from trainsitter.model.verdict import Verdict, make_verdict
from trainsitter.process import table
from trainsitter.process.module_command import module_command
from trainsitter.store.files import make_private_folder, write_atomically
from trainsitter.store.output import OutputReader
from trainsitter.store.references import RunSummary
from trainsitter.store.runs import Store, attempt_folders, is_here, node_folders, without_supervisor

if TYPE_CHECKING:
    from trainsitter.notify.targets import Target

_FORMAT = 1
_DISK_TIMEOUT = 1.0
_NOTIFY_TIMEOUT = 30.0
Say = Callable[[str], None]


class _Destinations(msgspec.Struct):
    format: int = _FORMAT
    targets: list[tuple[str, list[str]]] = []
    notify_on: list[str] = []
    smtp: str | None = None
    """It is stored only if it needs no password. Otherwise the process that sends the mail uses its own settings."""
    endpoint: str | None = None
    mail_from: str | None = None


class _LostRun(NamedTuple):
    run: Run
    destinations: _Destinations


class DestinationsFile:
    """Keeps a supervisor's file of destinations. A thread writes and removes it, because the home may hang."""

    def __init__(self, settings: Settings, run_id: str) -> None:
        self._settings = settings
        self._file = settings.home / "running" / f"{run_id}.json"
        self._is_obsolete = threading.Event()
        self._thread: threading.Thread | None = None

    def write(self, targets: "list[Target]") -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._write_and_keep_locked, args=(targets,), name="destinations file", daemon=True
            )
            self._thread.start()

    def _write_and_keep_locked(self, targets: "list[Target]") -> None:
        settings = self._settings
        smtp = None if re.search(r"://[^/]*@", settings.smtp or "") else settings.smtp
        endpoint = None if settings.smtp else settings.endpoint
        listed = [(str(target.kind), target.to) for target in targets]
        destinations = _Destinations(_FORMAT, listed, settings.notify_on, smtp, endpoint, settings.mail_from)
        draft = self._file.with_suffix(f".{os.getpid()}.draft")
        with guard("storing the run's destinations"), suppress(OSError):
            make_private_folder(self._file.parent)
            write_atomically(draft, msgspec.json.encode(destinations))
            with open(draft, "r+b") as file:
                with suppress(OSError):  # a file system without locks
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.replace(self._file)
                self._is_obsolete.wait()
                self._file.unlink()

    def remove(self) -> None:
        self._is_obsolete.set()

    def close(self) -> None:
        if self._thread is not None and self._is_obsolete.is_set():
            self._thread.join(_DISK_TIMEOUT)


def _died_in_another_container(run: Run, file: Path) -> bool:
    """Return whether a supervisor in another container on this kernel has released its file's lock.

    Its pid cannot be checked from here, and the lock spares the wait for a missed heartbeat.
    """
    if run.supervisor is None or run.nodes or run.supervisor.machine == table.machine():
        return False
    if run.supervisor.machine.partition("/")[0] != table.machine().partition("/")[0]:
        return False
    with suppress(OSError), open(file, "r+b") as opened:
        fcntl.lockf(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _claim(store: Store, file: Path) -> _LostRun | None:
    """Return the run if it is lost and no other process has claimed it. Raises OSError and TrainsitterError."""
    folder = store.folder(file.stem)
    if not folder.exists():
        return None
    run = store.get(file.stem)
    if run.active and not _died_in_another_container(run, file):
        return None
    recorded = read_optional(folder / "run.json", RunSummary)
    if recorded is None or recorded.state not in ("waiting", "running", "lost"):
        file.unlink()  # another node has reported its end
        return None
    claimed = file.with_suffix(f".{os.urandom(4).hex()}.claimed")
    if (destinations := read_optional(file, _Destinations)) is None or destinations.format > _FORMAT:
        return None
    file.rename(claimed)
    claimed.unlink()
    # Other hosts and containers cannot tell that it is gone, and would wait for a missed heartbeat.
    if run.active or (is_here(run) and not run.nodes):
        run = without_supervisor(run, folder) if run.active else run
        store.save_as_found(run)
    return _LostRun(run, destinations)


def _claim_all(home: Path, own_run: str | None) -> list[_LostRun]:
    store = Store(home)
    found = []
    for file in (home / "running").glob("*.json"):
        with suppress(OSError, TrainsitterError):
            if file.stem != own_run and (lost := _claim(store, file)):
                found.append(lost)
    return found


def _last_output(folder: Path) -> bytes:
    for attempt in attempt_folders(node_folders(folder)[0])[-1:]:
        reader = OutputReader(attempt)
        is_cut = reader.skip_to_last(256 << 10)
        data = b"".join(piece for piece, _ in reader.read())
        return data.partition(b"\n")[2] if is_cut else data
    return b""


def _verdict_for_lost(run: Run) -> Verdict:
    job = next((place.job_id for place in run.platforms if place.platform == "slurm"), None)
    advice = f"`trainsitter diagnose --slurm {job}` asks Slurm why." if job else f"Look at `dmesg -T` on {run.host}."
    summary = "the run is lost: its supervisor was killed, or its host went down"
    return make_verdict("unknown", summary, advice=[advice])


def _notify_owner(lost: _LostRun, settings: Settings, say: Say) -> None:
    from trainsitter.notify.compose import Notification
    from trainsitter.notify.notifier import ENDINGS, Notifier
    from trainsitter.notify.targets import Target

    run, destinations = lost
    verdict = run.verdict or _verdict_for_lost(run)
    folder = Store(settings.home).folder(run.id)
    say(f"run {run.id} ended without a notification: {verdict.summary}")
    if not destinations.targets:
        return
    settings = replace(settings, heartbeat=None, attach=[], notify_on=destinations.notify_on)
    if destinations.smtp or destinations.endpoint:
        settings = replace(settings, smtp=destinations.smtp, endpoint=destinations.endpoint)
    settings.mail_from = destinations.mail_from or settings.mail_from
    notifier = Notifier(settings, msgspec.convert(destinations.targets, list[Target]), say)
    notifier.post(Notification(ENDINGS[verdict.outcome], run, verdict, folder=folder, output=_last_output(folder)))
    notifier.close(healthy=False)


class LostRunWatch:
    """Looks for lost runs from a thread: at once, then every `every` seconds, and when it is closed."""

    def __init__(self, settings: Settings, say: Say, every: float, own_run: str | None = None) -> None:
        self._settings = settings
        self._say = say
        self._every = every
        self._own_run = own_run
        self._closing = threading.Event()
        self._has_looked = threading.Event()
        self._is_notifying = False
        self._thread = threading.Thread(target=self._look_until_closed, name="lost runs", daemon=True)
        self._thread.start()

    def _look(self) -> None:
        found = []
        with guard("looking for lost runs"), suppress(OSError):
            found = _claim_all(self._settings.home, self._own_run)
        self._is_notifying = bool(found)
        self._has_looked.set()
        for lost in found:
            with guard("reporting a lost run"):
                _notify_owner(lost, self._settings, self._say)
        self._is_notifying = False

    def _look_until_closed(self) -> None:
        self._look()
        while not self._closing.wait(self._every):
            self._look()
        self._look()

    def wait_for_first_look(self) -> None:
        self._has_looked.wait(_DISK_TIMEOUT)

    def close(self) -> None:
        """Look once more, and finish what is being sent."""
        self._closing.set()
        self._thread.join(_DISK_TIMEOUT)
        if self._is_notifying:
            self._thread.join(_NOTIFY_TIMEOUT)


@contextmanager
def watching(say: Say) -> Iterator[None]:
    """Look for lost runs while the block runs."""
    try:
        watch = LostRunWatch(config.load(), say, every=2)
    except TrainsitterError:  # the command itself reports a bad setting
        yield
        return
    watch.wait_for_first_look()
    try:
        yield
    finally:
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
        watch.close()


def notify_owners(home: Path) -> None:
    """Claim every lost run in the home, and send its notifications."""
    settings = Settings()
    with suppress(TrainsitterError):
        settings = config.load()
    for lost in _claim_all(home, None):
        _notify_owner(lost, replace(settings, home=home), lambda message: None)


def command(home: Path) -> list[str]:
    """Return a command that calls `notify_owners` in a new process."""
    return module_command(__name__, str(home))


def main() -> None:
    notify_owners(Path(sys.argv[1]))
