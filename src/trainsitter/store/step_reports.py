"""Brings the health reports of a Slurm step's tasks to its first task, through a folder in the shared home."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from trainsitter.guard import call_with_timeout
from trainsitter.model.health import NodeHealth
from trainsitter.model.json_decoding import read_optional
from trainsitter.store.files import make_private_folder, write_atomically
from trainsitter.store.runs import id_for

_PAUSE = 0.2
_DISK_TIMEOUT = 3.0


class StepReports:
    """No method waits for much longer than it is told to, even if the home hangs."""

    def __init__(self, home: Path, step_key: str) -> None:
        self._folder = home / "checks" / id_for(step_key)

    def hand_in(self, task: int, health: NodeHealth, seconds: float) -> bool:
        """Leave a report, and return whether the first task has shown it within `seconds`.

        Waiting matters, since srun may end all tasks as soon as one exits.
        """
        name = f"{task}.json"

        def write_and_wait() -> None:
            make_private_folder(self._folder)
            write_atomically(self._folder / name, msgspec.json.encode(health))
            with suppress(FileNotFoundError):
                # NFS looks at a folder afresh when it is opened, but may answer for a single name from its cache.
                while name in os.listdir(self._folder):
                    time.sleep(_PAUSE)

        try:
            call_with_timeout(write_and_wait, seconds)
        except OSError:
            return False
        return True

    def collect(self, count: int, seconds: float) -> list[NodeHealth]:
        """Return the other tasks' reports, once there are `count` of them or `seconds` have passed."""
        found: dict[str, NodeHealth] = {}

        def read() -> None:
            make_private_folder(self._folder)
            while len(found) < count:
                time.sleep(_PAUSE)
                for path in self._folder.glob("*.json"):
                    if path.name not in found and (health := read_optional(path, NodeHealth)):
                        found[path.name] = health

        with suppress(OSError):
            call_with_timeout(read, seconds)
        return list(found.values())

    def remove(self) -> None:
        """Delete the reports, which tells the other tasks that they have been shown."""
        import shutil

        with suppress(OSError):
            call_with_timeout(lambda: shutil.rmtree(self._folder, ignore_errors=True), _DISK_TIMEOUT)
