"""Asks Slurm for a requeue, and keeps what one start of a job leaves for the next."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from trainsitter.model.json_decoding import read_optional
from trainsitter.model.verdict import Verdict
from trainsitter.store.files import make_private_folder, write_atomically

if TYPE_CHECKING:
    from trainsitter.platforms.slurm import Slurm

_TIME_TO_REQUEUE = 4.0


class RequeueState(msgspec.Struct):
    requeues: int = 0
    cause: str | None = None
    foreign_checkpoints: list[tuple[int, int, str]] | None = None
    unusable_checkpoints: list[tuple[int, int]] = []
    restarts_in_place: int = 0

    @property
    def retries_used(self) -> int:
        return self.requeues + self.restarts_in_place


class Requeuer:
    def __init__(self, slurm: "Slurm", home: Path) -> None:
        self._slurm = slurm
        job = f"{os.environ.get('SLURM_CLUSTER_NAME', '')}-{slurm.placement.job_id}".replace("/", "_")
        self._file = home / "requeued" / f"{job}.json"
        stored = read_optional(self._file, RequeueState) if slurm.placement.restarts else None
        self.state = stored or RequeueState()
        self.bad_hosts: set[str] = set()
        """The nodes that steps have left out or that were found unfit. A requeue excludes them too."""

    def save_state(self) -> None:
        with suppress(OSError):
            make_private_folder(self._file.parent)
            write_atomically(self._file, msgspec.json.encode(self.state))

    def wait_while_time_is_left(self, is_done: Callable[[], bool]) -> None:
        """Return when `is_done`, or just before Slurm would end the job by itself."""
        ask_at = 0.0
        while not is_done():
            if time.monotonic() >= ask_at:
                left = self._slurm.seconds_left()
                if left is None or left <= _TIME_TO_REQUEUE:
                    return
                ask_at = time.monotonic() + min(left - _TIME_TO_REQUEUE, _TIME_TO_REQUEUE)
            time.sleep(0.2)

    def finish(self, verdict: Verdict) -> None:
        """Keep the cause for a start that Slurm or a person may still make. A success needs none."""
        if verdict.outcome == "succeeded":
            with suppress(OSError):
                self._file.unlink()
        else:
            self.state.cause = verdict.cause
            self.save_state()

    def requeue(self, verdict: Verdict, excluded_host: str | None) -> str:
        """Ask Slurm for a requeue, and return what to tell the user."""
        self.state.requeues += 1
        self.finish(verdict)
        bad_hosts = {*self.bad_hosts, excluded_host}
        return self._slurm.requeue([host for host in self._slurm.placement.hosts if host in bad_hosts])
