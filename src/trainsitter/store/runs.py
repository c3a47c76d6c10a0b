"""Reads and writes run folders: `runs/ID/run.json`, and `attempt-N/` with that attempt's log, evidence and verdict."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trainsitter.model.errors import Damaged, NewerFormat, NoSuchRun, TrainsitterError
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.run import FORMAT, Run, State, now
from trainsitter.model.verdict import Verdict
from trainsitter.process import table
from trainsitter.store.files import make_private_folder, write_atomically
from trainsitter.store.references import References, RunSummary, SkippedJobs

IF_KILLED = "if-killed.json"
"""This file in a run's folder has the verdict that holds if its supervisor is killed now."""
HEARTBEAT = 30
"""Seconds between a supervisor's touches of its run.json."""
_HEARTBEAT_TIMEOUT = 10 * HEARTBEAT
_CLOCK_TOLERANCE = timedelta(days=1)
_ID_LETTERS = "0123456789abcdefghjkmnpqrstvwxyz"


def new_id() -> str:
    """Return a random run id. The store is not checked, since it may hang and forty bits make a clash unlikely."""
    return "".join(_ID_LETTERS[byte % 32] for byte in os.urandom(8))


def id_for(key: str) -> str:
    """Return the run id that every node derives from the same key."""
    import hashlib

    return "".join(_ID_LETTERS[byte % 32] for byte in hashlib.sha256(key.encode(errors="replace")).digest()[:8])


def to_json(value: object) -> bytes:
    try:
        return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
    except UnicodeEncodeError:  # an argument or a path that is not UTF-8
        import json

        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=2)
        return text.encode(errors="replace") + b"\n"


class _Versioned(msgspec.Struct):
    format: int = FORMAT


def attempt_folder(run_folder: Path, attempt: int) -> Path:
    return run_folder / f"attempt-{attempt}"


def attempt_numbers(folder: Path) -> list[int]:
    """Return the numbers of the run's attempts, in order. After a requeue they do not begin with 1."""
    return sorted(int(path.name[8:]) for path in folder.glob("attempt-*") if path.name[8:].isdecimal())


def attempt_folders(folder: Path) -> list[Path]:
    return [attempt_folder(folder, number) for number in attempt_numbers(folder)]


def node_folders(folder: Path) -> list[Path]:
    """Return the folders that hold each node's own record and logs. For a run on one node, that is its own folder."""
    with suppress(OSError):
        numbers = sorted(int(name) for name in os.listdir(folder / "nodes") if name.isdecimal())
        return [folder / "nodes" / str(number) for number in numbers] or [folder]
    return [folder]


def _state_from_nodes(run: Run, folder: Path) -> Run:
    """Return the state of a run on several nodes. Until it ends, only the nodes' own records change."""
    records = []
    for node in node_folders(folder):
        with suppress(TrainsitterError):
            records.append(read_run(node))
        if records and records[-1].active and (records[-1].step is not None or len(records) >= 8):
            break
    if not records:
        return run
    living = [record for record in records if record.active]
    if not living and any(record.state == "lost" for record in records):
        return replace(run, state="lost")
    with_step = [record for record in living if record.step is not None]
    representative = (with_step or living or records)[0]
    return replace(representative, node=None, host=run.host, created=run.created, started=run.started)


def is_here(run: Run) -> bool:
    """Return whether the run's supervisor is in our PID namespace on this boot of this host."""
    return run.supervisor is not None and run.supervisor.machine == table.machine() and table.is_ours()


def _heartbeat_has_stopped(file: Path) -> bool:
    """Return whether the file is stale, both by our clock and by the file server's, which may be far from ours."""
    written = file.stat().st_mtime
    if time.time() - written < _HEARTBEAT_TIMEOUT:
        return False
    with suppress(OSError):
        (clock := file.parents[1] / ".clock").touch(mode=0o600)
        return clock.stat().st_mtime - written >= _HEARTBEAT_TIMEOUT
    return True


def _is_supervised(run: Run, file: Path) -> bool:
    if run.supervisor is not None and is_here(run):
        return table.is_alive(run.supervisor.pid, run.supervisor.started)
    boot = run.supervisor.machine.partition("/")[0] if run.supervisor else None
    rebooted = run.host == os.uname().nodename and boot != table.machine().partition("/")[0]
    return not rebooted and not _heartbeat_has_stopped(file)


def without_supervisor(run: Run, folder: Path) -> Run:
    """Return the state of an active run whose supervisor has gone.

    It is lost, unless a verdict was left for that case.
    """
    verdict = run.verdict or read_optional(folder / IF_KILLED, Verdict)
    if verdict is None:
        return replace(run, state="lost")
    ended = datetime.fromtimestamp((folder / "run.json").stat().st_mtime, timezone.utc)
    state: State = "failed" if verdict.outcome == "failed" else "stopped"
    return replace(run, state=state, cause=verdict.cause, verdict=verdict, ended=ended)


def _read_record(file: str | Path) -> bytes:
    # Not blocking, since a named pipe in the record's place would hold up every command.
    with open(file, "rb", buffering=0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as opened:
        return opened.read() or b""


def _check_times(*times: datetime | None) -> None:
    """Raise ValueError for a time that cannot be compared with others, or converted to the local zone."""
    for moment in filter(None, times):
        if moment.tzinfo is None:
            raise ValueError(f"the time {moment.isoformat()} has no zone")
        if not 1900 < moment.year < 9999:
            raise ValueError(f"the time {moment.isoformat()} is out of range")


def _decode_run(folder: Path) -> Run:
    data = _read_record(folder / "run.json")
    if msgspec.json.decode(data, type=_Versioned).format > FORMAT:
        raise NewerFormat(f"run {folder.name} was stored by a newer trainsitter; upgrade to read it")
    run = msgspec.json.decode(data, type=Run)
    _check_times(run.created, run.started, run.ended, run.last_progress, *(past.ended for past in run.history))
    return run


def _current_state(folder: Path) -> Run:
    """Return the stored run, corrected by its nodes' records or by the absence of its supervisor.

    A run that seems to have ended is read again, since its supervisor may have finished it in the meantime.
    """
    run = _decode_run(folder)
    if run.state == "running" and run.node is None and (folder / "nodes").is_dir():
        from_nodes = _state_from_nodes(run, folder)
        if from_nodes.active:
            return from_nodes
        run = _decode_run(folder)
        return from_nodes if run.active else run
    if run.active and run.supervisor and not _is_supervised(run, folder / "run.json"):
        run = _decode_run(folder)
        return without_supervisor(run, folder) if run.active else run
    return run


def read_run(folder: Path) -> Run:
    """Return the run in this folder as it is now. Raise TrainsitterError if it cannot be read."""
    try:
        return _current_state(folder)
    except FileNotFoundError:
        raise Damaged(f"run {folder.name} has no record; `trainsitter rm {folder.name}` removes what it left") from None
    except (IsADirectoryError, NotADirectoryError, msgspec.DecodeError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Damaged(
            f"run {folder.name} is unreadable ({reason}); `trainsitter rm {folder.name}` removes it"
        ) from None
    except OSError as error:
        raise TrainsitterError(
            f"run {folder.name} is unreadable ({error.strerror}); check {folder / 'run.json'}"
        ) from None


def _deserves_warning(folder: Path) -> bool:
    """Return whether an unreadable run is worth a warning. It is not if it is being created, or holds no data."""
    if "run.json" in os.listdir(folder):
        return True
    holds_something = any(file.is_file() and file.stat().st_size for file in folder.rglob("[!.]*"))
    return holds_something and time.time() - folder.stat().st_mtime >= 2


_decode_summary = msgspec.json.Decoder(RunSummary).decode
_Remembered = dict[str, tuple[tuple[int, int, int], RunSummary]]
_remembered: dict[Path, _Remembered] = {}


def remember_summaries(home: Path) -> None:
    """From now on, read an ended run's summary again only if its record has changed. It is for a lasting process."""
    _remembered[home] = {}


def _read_summary(file: str) -> RunSummary:
    summary = _decode_summary(_read_record(file))
    _check_times(summary.created, summary.ended)
    return summary


def _recall_summary(file: str, remembered: _Remembered) -> RunSummary:
    status = os.stat(file)
    version = (status.st_ino, status.st_mtime_ns, status.st_size)
    known = remembered.get(file)
    # An active run is always read, since NFS may answer `stat` from its cache.
    if known is None or known[0] != version or known[1].ended is None:
        known = remembered[file] = (version, _read_summary(file))
    return replace(known[1])


class Store:
    """The runs in one home."""

    def __init__(self, home: Path, warn: Callable[[str], object] = lambda reason: None) -> None:
        """`warn` is called once for each record that is skipped."""
        self.home = home
        self._warn = warn
        self._warned: set[str] = set()
        self._runs = home / "runs"

    def folder(self, run_id: str) -> Path:
        return self._runs / run_id

    def ids(self) -> list[str]:
        try:
            return [name for name in os.listdir(self._runs) if not name.startswith(".")]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise TrainsitterError(f"cannot read {self._runs}: {error.strerror}") from None

    def get(self, run_id: str) -> Run:
        run = read_run(self.folder(run_id))
        run.id = run_id  # the folder may be a renamed copy, whose record still has the original's id
        return run

    def check_writable(self) -> None:
        """Raise TrainsitterError if no run could be recorded here."""
        test_file = self._runs / f".writable-{new_id()}"
        try:
            make_private_folder(self._runs)
            write_atomically(test_file, b"\n")
            test_file.unlink()
        except OSError as error:
            remedy = "set TRAINSITTER_HOME to a folder that you can write to"
            raise TrainsitterError(f"cannot record a run in {self.home} ({error.strerror}); {remedy}") from None

    def save(self, run: Run) -> None:
        write_atomically(self.folder(run.id) / "run.json", to_json(run))

    def save_as_found(self, run: Run) -> None:
        """Store the state of a run whose supervisor has gone. The record keeps the time of its last heartbeat."""
        file = self.folder(run.id) / "run.json"
        heartbeat = file.stat().st_mtime_ns
        self.save(run)
        os.utime(file, ns=(heartbeat, heartbeat))

    def report_skipped(self, run_id: str, reason: str) -> None:
        with suppress(OSError):
            if run_id not in self._warned and _deserves_warning(self.folder(run_id)):
                self._warned.add(run_id)
                self._warn(reason)

    def summaries(self) -> list[RunSummary]:
        """Return a summary of every usable run, newest first."""
        summaries = []
        root = str(self._runs)  # joining strings is much faster than joining paths
        latest = now() + _CLOCK_TOLERANCE
        ids = self.ids()
        remembered = _remembered.get(self.home)
        if remembered and len(remembered) > 2 * len(ids):  # most of them have been removed
            remembered.clear()
        for run_id in ids:
            with suppress(OSError, msgspec.DecodeError, ValueError, RecursionError):
                file = f"{root}/{run_id}/run.json"
                summary = _read_summary(file) if remembered is None else _recall_summary(file, remembered)
                if summary.created <= latest:
                    summary.id = run_id
                    summaries.append(summary)
                    continue
            self.get_many([run_id])  # reading it whole reports what is wrong with it
        return sorted(summaries, key=lambda summary: summary.created, reverse=True)

    def usable(self, ids: Iterable[str]) -> Iterator[Run]:
        """Yield runs in the given order. Those that are unreadable or dated in the future are reported and skipped."""
        for run_id in ids:
            try:
                run = self.get(run_id)
            except TrainsitterError as error:
                self.report_skipped(run_id, str(error))
                continue
            latest = max(filter(None, (run.created, run.started, run.ended)))
            if latest > now() + _CLOCK_TOLERANCE:
                remedy = f"check the clocks; `trainsitter show {run_id}` still opens it"
                self.report_skipped(run_id, f"run {run_id} is dated in the future ({latest:%Y-%m-%d}); {remedy}")
            else:
                yield run

    def all(self) -> list[Run]:
        return self.get_many(self.ids())

    def get_many(self, ids: Iterable[str]) -> list[Run]:
        """Return the usable runs among these, newest first."""
        return sorted(self.usable(ids), key=lambda run: run.created, reverse=True)

    def get_named(self, ids: Iterable[str]) -> list[Run]:
        """Return the runs that a user asked for. Unreadable ones are skipped, but it is an error if all are."""
        runs = []
        errors = {}
        for run_id in ids:
            try:
                runs.append(self.get(run_id))
            except TrainsitterError as error:
                errors[run_id] = error
        if errors and not runs:
            raise next(iter(errors.values()))
        for run_id, problem in errors.items():
            self.report_skipped(run_id, str(problem))
        return runs

    def keep_skipped_jobs(self, sweep: str, run_ids: list[str]) -> None:
        make_private_folder(self.home / "sweeps")
        write_atomically(self.home / "sweeps" / f"{sweep}.json", to_json(SkippedJobs(now(), run_ids)))

    def skipped_jobs(self) -> dict[str, SkippedJobs]:
        """Return the jobs that were skipped as duplicates, by their sweep."""
        files = self.home.glob("sweeps/*.json")
        return {file.stem: skipped for file in files if (skipped := read_optional(file, SkippedJobs))}

    def sweep(self, reference: str, *, latest: bool = True) -> list[str]:
        """Return the runs of the sweep that `last` or the start of its id stands for, as `References.sweep` does."""
        if (ids := References(self).sweep(reference, latest=latest)) is None:
            raise NoSuchRun(f"no sweep matches {reference!r}; `trainsitter show RUN` names a run's sweep")
        return ids

    def resolve_many(self, references: Iterable[str], *, latest: bool = False) -> list[str]:
        """Return the run ids that these references stand for. A sweep stands for the runs of `References.sweep`."""
        lookup = References(self)
        found = (lookup.run_or_sweep(reference, latest=latest) for reference in references)
        return list(dict.fromkeys(run_id for ids in found for run_id in ids))

    def resolve(self, reference: str) -> str:
        return References(self).run(reference)

    def find(self, reference: str) -> Run:
        return self.get(self.resolve(reference))

    def last_seen_alive(self, run: Run) -> datetime:
        return run.ended or datetime.fromtimestamp((self.folder(run.id) / "run.json").stat().st_mtime, timezone.utc)

    def remove(self, run_id: str) -> None:
        # It is renamed first, so that nobody sees half a run.
        renamed = self._runs / f".removed-{run_id}"
        try:
            self.folder(run_id).rename(renamed)
        except OSError as error:
            raise TrainsitterError(f"cannot remove run {run_id}: {error.strerror}") from None
        shutil.rmtree(renamed, ignore_errors=True)

    def request(self, run_id: str, what: str) -> None:
        """Leave a request for a run's supervisor, which may be on another host."""
        try:
            for folder in node_folders(self.folder(run_id)):
                (folder / f"{what}.request").touch(mode=0o600)
        except OSError as error:
            raise TrainsitterError(f"cannot reach run {run_id}: {error.strerror}") from None


def take_request(folder: Path, what: str) -> bool:
    """Remove a request that `Store.request` left. Return whether there was one."""
    try:
        (folder / f"{what}.request").unlink()
    except OSError:
        return False
    return True
