"""Copies a run to a bucket and back. Its log is copied as masked segments, which are only ever added."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from trainsitter import redact
from trainsitter.logs.secret_marks import PADDING
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.performance import RANK_SHARES, TIME_SPANS
from trainsitter.model.ranks import RANKS
from trainsitter.store.buckets import Bucket, open_bucket
from trainsitter.store.files import make_private_folder, write_atomically
from trainsitter.store.output import OutputReader
from trainsitter.store.runs import attempt_folders

_SEGMENT_SIZE = 4 << 20
_RECORDS = ("run.json", "provenance.json", "curves.json")
_REWRITTEN = (RANKS, RANK_SHARES, TIME_SPANS)
"""These change while a run lasts, and only its report needs them."""
_SEGMENT_NAME = re.compile(r"(.*)/output\.\d{8}\.log")


class Position(msgspec.Struct):
    """Says how far a log has been copied: up to this offset in this file, as this many segments."""

    file: int = 0
    offset: int = 0
    segments: int = 0


def _maskable_length(data: bytes) -> int:
    """Return how many bytes can be masked without seeing what follows: whole lines, and no part of a private key."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    key = data.rfind(b"-----BEGIN", max(0, end - 16_000), end)
    if key >= 0 and b"-----END" not in data[key:end]:
        return key
    return end


def masked_log(folder: Path, position: Position, *, final: bool) -> Iterator[bytes]:
    """Yield what an attempt's log has gained, masked. `position` moves past a segment when the next is asked for."""
    reader = OutputReader(folder, position.file, position.offset)
    pieces = reader.read()
    data = b""
    while True:
        piece = next(pieces, None)
        if piece is None:
            end = len(data) if final else _maskable_length(data)
        else:
            data += piece[0]
            if len(data) < _SEGMENT_SIZE:
                continue
            end = _maskable_length(data) or len(data)  # a line that fills a whole segment is cut
        file, offset = reader.position
        held_back = len(data) - end
        if end and held_back <= offset:  # what is held back must lie in the file that we stop in
            yield redact.mask_bytes(data[:end].replace(PADDING, b""))
            position.file = file
            position.offset = offset - held_back
            position.segments += 1
            data = data[end:]
        if piece is None:
            return


class MirrorState(msgspec.Struct):
    """Records what has been copied. It stays in the home until the copy is whole, so that a later run can finish it."""

    url: str
    kms_key: str | None
    folder: str
    key: str
    positions: dict[str, Position] = {}


class Mirror:
    """Copies one run's folder to a bucket."""

    def __init__(self, bucket: Bucket, state: MirrorState, home: Path) -> None:
        self._bucket = bucket
        self._state = state
        self._file = home / "mirroring" / f"{state.key.replace('/', '_')}.json"
        self._sent: dict[str, bytes] = {}

    def _save_state(self) -> None:
        with suppress(OSError):
            make_private_folder(self._file.parent)
            write_atomically(self._file, msgspec.json.encode(self._state))

    def copy(self, run: bytes | None, *, final: bool) -> None:
        """Copy what has changed. It may be called again after an OSError.

        `run` is the content of run.json, for when that file could not be written.
        """
        folder = Path(self._state.folder)
        key = self._state.key
        self._save_state()
        attempts = attempt_folders(folder)
        for attempt in attempts:
            position = self._state.positions.setdefault(attempt.name, Position())
            try:
                for data in masked_log(attempt, position, final=final or attempt != attempts[-1]):
                    self._bucket.put(f"{key}/{attempt.name}/output.{position.segments:08d}.log", data)
            finally:
                self._save_state()
        patterns = ("attempt-*/*.json", "[cps]*.json", RANK_SHARES, TIME_SPANS)
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            name = str(path.relative_to(folder))
            data = path.read_bytes()
            if self._sent.get(name) != data:
                self._bucket.put(f"{key}/{name}", data)
                self._sent[name] = data
        run = run or (folder / "run.json").read_bytes()
        if verdict := msgspec.json.decode(run).get("verdict"):
            self._bucket.put(f"{key}/verdict.json", msgspec.json.format(msgspec.json.encode(verdict)))
        self._bucket.put(f"{key}/run.json", run)
        if final:
            self._file.unlink(missing_ok=True)


def unfinished(home: Path, url: str) -> Iterator[MirrorState]:
    """Yield the state of each unfinished copy to `url`, and forget those whose run has been removed."""
    for file in (home / "mirroring").glob("*.json"):
        if (state := read_optional(file, MirrorState)) is None:
            continue
        if not os.path.isdir(state.folder):
            with suppress(OSError):
                file.unlink()
        elif state.url == url:
            yield state


class Replica:
    """Downloads the run or the file that a URL names into a folder that is laid out like a home."""

    def __init__(self, url: str, home: Path) -> None:
        self._url = url.rstrip("/")
        self._bucket = open_bucket(self._url)
        self._prefix = ""
        self._fetched: set[str] = set()
        names = self._list()
        runs = {
            name.partition("/")[0]: modified
            for name, modified in names.items()
            if re.fullmatch(r"[^/]+/run\.json", name)
        }
        if "run.json" not in names and runs:
            self._prefix = max(runs, key=runs.__getitem__)  # a mirror's root stands for its newest run
        self.is_run = "run.json" in names or bool(runs)
        self.folder = home / "runs" / (self._prefix or self._url.rpartition("/")[2])

    def _list(self) -> dict[str, float]:
        try:
            return self._bucket.list(self._prefix)
        except OSError as error:
            raise TrainsitterError(f"cannot read {self._url}: {error.strerror}") from None

    def fetch(self, *, logs: bool) -> Path:
        """Download the run's records, and with `logs` also its new logs and evidence. Return the local path."""
        try:
            names = {name: modified for name, modified in self._list().items() if ".." not in name.split("/")}
            if not names:
                return self._fetch_single_file()
            # The records come first, so that a run which they show as ended has all its segments.
            for name in sorted(names, key=lambda name: (not name.endswith("run.json"), name)):
                is_new = name not in self._fetched or name.endswith(_REWRITTEN)
                if name.endswith(_RECORDS) or (logs and is_new and not name.startswith("team/")):
                    self._fetch(name, names[name])
        except OSError as error:
            raise TrainsitterError(f"cannot read {self._url}: {error.strerror}") from None
        return self.folder

    def _fetch(self, name: str, modified: float) -> None:
        segment = _SEGMENT_NAME.fullmatch(name)
        path = self.folder / (f"{segment[1]}/output.log" if segment else name)
        make_private_folder(path.parent)
        with open(path, "ab" if segment else "wb") as file:
            file.write(self._bucket.get(f"{self._prefix}/{name}".lstrip("/")) or b"")
        os.utime(path, (modified, modified))
        self._fetched.add(name)

    def _fetch_single_file(self) -> Path:
        parent, _, name = self._url.rpartition("/")
        if parent.endswith("/") or (data := open_bucket(parent).get(name)) is None:
            raise TrainsitterError(f"there is nothing at {self._url}")
        make_private_folder(self.folder.parent)
        self.folder.write_bytes(data)
        return self.folder
