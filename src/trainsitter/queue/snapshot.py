"""Copies the code at submission. The job still runs in its own folder, where its data is and its results go."""

import filecmp
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from trainsitter.model.errors import Damaged, TrainsitterError
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.provenance import Change
from trainsitter.model.run import Run
from trainsitter.model.units import format_size
from trainsitter.process import children
from trainsitter.provenance.commands import SCRIPT
from trainsitter.queue.database import ACTIVE, Queue
from trainsitter.queue.file_history import CODE
from trainsitter.store.files import make_private_folder, write_atomically
from trainsitter.store.runs import Store

_MAX_FILE_BYTES = 4 << 20
_MAX_SNAPSHOT_BYTES = 500 << 20
_MAX_FILES = 20_000
_MANIFEST = ".trainsitter-copied.json"
_SUBMITTING = ".trainsitter-submitting"
"""Marks a snapshot whose runs are not all stored yet."""
_SUBMISSION_TIMEOUT = 3600
_OUTPUT_FLAG = re.compile(r"(?i)-o|.*(?:out|save|log|result|report|dest|metrics).*")


def named_files(command: Sequence[str], exists: Callable[[str], bool] = os.path.isfile) -> list[str]:
    """Return the scripts and configuration files that the command names, but not what the job writes."""
    names = [command[0]] if "/" in command[0] and not os.path.isabs(command[0]) else []
    for before, argument in pairwise(command):
        flag, equals, value = argument.rpartition("=")
        option = before if before.startswith("-") else ""
        if before == "-m":
            names += [argument.replace(".", "/") + ending for ending in (".py", "/__main__.py")]
        elif before == "-c" and " " in argument:
            names += [word for word in re.split(r"""[\s;&|'"()]+""", argument) if word.endswith((".py", ".sh"))]
        elif CODE.fullmatch(value) and (
            value.endswith(".py") or not _OUTPUT_FLAG.fullmatch(flag if equals else option)
        ):
            names.append(value)
    return [name for name in names if exists(name)]


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, int(status.st_mtime)]


def _remove_copies(folder: Path) -> bool:
    """Remove the unchanged copies, and return whether nothing else was there.

    A script that saves beside itself leaves its results in the snapshot.
    """
    for name, stamp in json.loads((folder / _MANIFEST).read_bytes()).items():
        with suppress(OSError):
            if _stamp(folder / name) == stamp:
                (folder / name).unlink()
    (folder / _SUBMITTING).unlink(missing_ok=True)
    (folder / _MANIFEST).unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            if os.path.basename(parent) == "__pycache__":
                shutil.rmtree(parent)
            else:
                os.rmdir(parent)
    return not folder.exists()


def _is_being_submitted(folder: Path) -> bool:
    try:
        return time.time() - (folder / _SUBMITTING).stat().st_mtime < _SUBMISSION_TIMEOUT
    except FileNotFoundError:
        return False


def _is_queued(home: Path, run_id: str) -> bool:
    for file in home.glob("queue/*/queue.db"):
        with Queue(home, file.parent.name).transaction(writing=False) as db:
            if db.execute(f"SELECT 1 FROM jobs WHERE id = ? AND state IN {ACTIVE}", [run_id]).fetchone():
                return True
    return False


def _names_in_use(store: Store) -> set[str]:
    """Return the snapshots that runs use. Raise TrainsitterError if a run that may still need one cannot be read."""
    names = set()
    for run_id in store.ids():
        try:
            names.add(os.path.basename(store.get(run_id).snapshot or ""))
        except Damaged:
            if _is_queued(store.home, run_id):
                raise
    return names


def remove_unused(store: Store) -> list[Path]:
    """Remove the snapshots that no run uses. Return those that were kept because jobs wrote files there."""
    try:
        # They are listed before the runs are read, so that a submission cannot finish unseen in between.
        folders = [folder for folder in store.home.glob("snapshots/*") if not _is_being_submitted(folder)]
        used = _names_in_use(store) if folders else set()
    except (TrainsitterError, OSError):
        return []
    kept = []
    for folder in [folder for folder in folders if folder.name not in used]:
        with suppress(OSError, ValueError):
            if (folder / _MANIFEST).exists():
                if not _remove_copies(folder):
                    kept.append(folder)
            elif (folder / _SUBMITTING).exists():  # its submitter was killed while copying
                shutil.rmtree(folder)
    return kept


def _top_of_repository(folder: str) -> str:
    return children.output_of(["git", "-C", folder, "rev-parse", "--show-toplevel"], timeout=30).strip()


def _files_in_git(root: str) -> list[str]:
    command = ["git", "-C", root, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    return children.output_of(command, timeout=60).split("\0")


def _code_outside_git(root: Path, home: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(root):
        below = [Path(parent, name) for name in folders if name[0] != "." and name != "site-packages"]
        folders[:] = [folder.name for folder in below if folder != home and not (folder / "pyvenv.cfg").exists()]
        yield from (os.path.relpath(os.path.join(parent, name), root) for name in names if CODE.fullmatch(name))


class Snapshot:
    """A copy of the files that git does not ignore or, outside a repository, of the code in the working folder."""

    def __init__(self, folder: Path, root: Path) -> None:
        """`folder` holds the copy of `root`."""
        self.folder = folder
        self._root = root

    @classmethod
    def of(cls, run: Run, home: Path) -> "Snapshot | None":
        """Return the run's snapshot, if it has one that is still there."""
        if run.snapshot is None:
            return None
        folder = home / "snapshots" / os.path.basename(run.snapshot)
        root = _top_of_repository(run.cwd) if run.git else ""
        return cls(folder, Path(root or run.cwd)) if (folder / _MANIFEST).exists() else None

    @classmethod
    def take(cls, home: Path, name: str, commands: Sequence[Sequence[str]]) -> "Snapshot":
        top = _top_of_repository(".")
        snapshot = cls(home / "snapshots" / name, Path(top or os.getcwd()))
        snapshot._fill(home, top, commands)
        return snapshot

    def _fill(self, home: Path, top: str, commands: Sequence[Sequence[str]]) -> None:
        names = _files_in_git(top) if top else _code_outside_git(self._root, home)
        named = {os.path.relpath(os.path.realpath(file), self._root) for each in commands for file in named_files(each)}
        files = [self._root / name for name in {*names, *named} if not name.startswith("..")]
        sizes = {path: path.stat().st_size for path in files if path.is_file() and home not in path.parents}
        sizes = {path: size for path, size in sizes.items() if size <= _MAX_FILE_BYTES or CODE.fullmatch(path.name)}
        if len(sizes) > _MAX_FILES or sum(sizes.values()) > _MAX_SNAPSHOT_BYTES:
            size = format_size(sum(sizes.values()))
            raise TrainsitterError(f"--snapshot would copy {len(sizes):,} files ({size}); have git ignore the data")
        try:
            self._copy([path.relative_to(self._root) for path in sizes])
        except OSError as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise TrainsitterError(f"--snapshot cannot be made ({error}); mend that, or leave it out") from None

    def _copy(self, names: list[Path]) -> None:
        make_private_folder(self.folder)
        (self.folder / _SUBMITTING).touch()
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self._root / name, self.folder / name)
        stamps = {str(name): _stamp(self.folder / name) for name in names}
        write_atomically(self.folder / _MANIFEST, json.dumps(stamps).encode())

    def finish_submission(self, *, is_used: bool) -> None:
        if is_used:
            (self.folder / _SUBMITTING).unlink(missing_ok=True)
        else:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _copied_code(self) -> dict[str, list[int]]:
        """Return the stamps of the code and configuration that were copied. Jobs may rewrite the other files."""
        stamps = read_optional(self.folder / _MANIFEST, dict[str, list[int]]) or {}
        return {name: stamp for name, stamp in stamps.items() if CODE.fullmatch(os.path.basename(name))}

    def is_whole(self) -> bool:
        """Return whether all the code is still there, and its scripts are as they were copied."""
        try:
            stamps = self._copied_code().items()
            return all(_stamp(self.folder / name) == stamp or not SCRIPT.fullmatch(name) for name, stamp in stamps)
        except OSError:
            return False

    def changes(self, cwd: str) -> list[Change]:
        """Return the code that differs today from its copy, with paths that are relative to `cwd`."""
        _, edited, gone = filecmp.cmpfiles(self.folder, self._root, list(self._copied_code()))
        names = sorted(os.path.relpath(self._root / name, cwd) for name in [*edited, *gone])
        return [Change("file", name, "snapshot", "today") for name in names]

    def original(self, path: str) -> str:
        """Return the path of what this is the copy of, or the path itself if it is no copy."""
        return str(self._root / Path(path).relative_to(self.folder)) if Path(path).is_relative_to(self.folder) else path

    def _in_snapshot(self, path: str) -> str:
        """Return the path of the copy, or the path itself if it was not copied."""
        relative = os.path.relpath(os.path.realpath(path), self._root)
        copy = self.folder / relative
        return str(copy) if not relative.startswith("..") and copy.exists() else path

    def redirect(self, command: Sequence[str]) -> list[str]:
        """Return the command with its scripts and configuration files replaced by their copies."""
        files = set(named_files(command, lambda name: os.path.isfile(self._in_snapshot(name))))
        parts = (argument.rpartition("=") for argument in command)
        return [
            flag + equals + (self._in_snapshot(value) if value in files else value) for flag, equals, value in parts
        ]

    def variables(self, command: Sequence[str], search_path: str) -> dict[str, str]:
        """Return the variables that make Python import from the snapshot. `search_path` is the job's PYTHONPATH."""
        entries = [self._in_snapshot(entry) for entry in search_path.split(os.pathsep) if entry]
        variables = {"TRAINSITTER_SNAPSHOT": self._in_snapshot(".")}
        if "-m" in command and not any(argument.endswith(".py") for argument in command):
            entries.insert(0, self._in_snapshot("."))
            variables["PYTHONSAFEPATH"] = "1"  # or `python -m` would search the working folder first
        if entries:
            variables["PYTHONPATH"] = os.pathsep.join(entries)
        return variables
