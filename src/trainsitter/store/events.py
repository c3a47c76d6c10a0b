"""Stores a run's events, one file each, and which of them each caller of `wait --for` has been told.

An event's name begins with its kind. Nodes that announce the same event give it the same name, so it counts once.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trainsitter.model.events import EventKind, RunEvent
from trainsitter.model.json_decoding import read_optional
from trainsitter.store.files import make_private_folder
from trainsitter.store.runs import node_folders

DEFAULT_CURSOR = "default"


def event_name(kind: EventKind, attempt: int, number: int = 0) -> str:
    """`number` tells apart the events of one kind in one attempt."""
    return f"{kind}-{attempt}-{number}"


def event_file(name: str) -> str:
    return f"announced/{name}.json"


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


class Cursor:
    """Remembers which events of one run have been reported to one caller.

    It is a set of names rather than a time, since the clocks of nodes differ and their files may appear late.
    """

    def __init__(self, run_folder: Path, name: str) -> None:
        self._run_folder = run_folder
        self._folder = run_folder / "cursors" / name
        self._reported = set(_names_in(self._folder))

    @property
    def exists(self) -> bool:
        return self._folder.is_dir()

    def create(self) -> None:
        if self._run_folder.is_dir():
            make_private_folder(self._folder)

    def has_reported(self, name: str) -> bool:
        return name in self._reported

    def mark_reported(self, name: str) -> None:
        self._reported.add(name)
        self.create()
        (self._folder / name).touch(mode=0o600)

    def unreported(self, kinds: Collection[str]) -> dict[str, RunEvent]:
        """Return the stored events of these kinds that have not been reported, by name."""
        events: dict[str, RunEvent] = {}
        for node in node_folders(self._run_folder):
            for file in _names_in(node / "announced"):
                name = file.removesuffix(".json")
                is_wanted = name.partition("-")[0] in kinds and name not in self._reported and name not in events
                if is_wanted and (event := read_optional(node / event_file(name), RunEvent)):
                    events[name] = event
        return events
