"""Follows the processes of one node while progress is overdue, until they have done no work for a whole window."""

import enum
import time
from collections.abc import Callable

from trainsitter.hardware.gpu_monitor import GpuMonitor
from trainsitter.model.job_snapshot import JobSnapshot
from trainsitter.process.snapshots import SnapshotCollector
from trainsitter.stacks import waits
from trainsitter.supervise.monitors.idle import IdleDetector

CHECKS_PER_WINDOW = 40


class Motion(enum.Enum):
    WORKING = enum.auto()
    SETTLING = enum.auto()
    """No work has been seen, for less than a window."""
    STILL = enum.auto()


def waits_for_a_person(snapshot: JobSnapshot) -> bool:
    return any(waits.for_a_person(process.frames) for process in snapshot.mains)


class StillnessWatch:
    def __init__(
        self,
        collector: SnapshotCollector,
        gpus: GpuMonitor,
        printed: Callable[[], int],
        last_output: Callable[[int], bytes],
    ) -> None:
        """`printed` counts the bytes that the job has printed, and `last_output` returns the last so many."""
        self._collector = collector
        self._gpus = gpus
        self._printed = printed
        self._last_output = last_output
        self._idle: IdleDetector | None = None
        self._window = 0.0
        self._has_counted_collectives = False

    def reset(self) -> None:
        self._idle = None

    @property
    def seconds(self) -> float:
        """For how long no work has been seen, including the time for which the job was kept waiting for a CPU."""
        return time.monotonic() - self._idle.began if self._idle else 0.0

    def look(self, snapshot: JobSnapshot, window: float) -> Motion:
        if self._idle is None:
            self._idle = IdleDetector(snapshot, self._printed(), window, self._collector, self._gpus)
            self._has_counted_collectives = False
        idle, self._window = self._idle, window
        if not snapshot.mains or idle.sees_activity(snapshot, self._printed(), self._last_output):
            self.reset()
            return Motion.WORKING
        if idle.quiet_for >= window / 2 and not self._has_counted_collectives:
            # The counters to compare with later cost the job more than a sample, so they are taken only now.
            self._has_counted_collectives = True
            if any(process.threads and process.rank is not None for process in snapshot.mains):
                idle.collectives_advance(self._take_thorough(snapshot))
        return Motion.SETTLING if idle.quiet_for < window else Motion.STILL

    def confirm(self, sample: JobSnapshot) -> JobSnapshot | None:
        """Return a thorough snapshot of processes that stand still, or None if they work after all."""
        idle = self._idle
        if idle is None or idle.quiet_for < self._window:
            return None
        snapshot = self._take_thorough(sample)
        if idle.collectives_advance(snapshot) or idle.moves_behind_a_silent_probe():
            self.reset()
            return None
        idle.annotate(snapshot)
        if idle.doubt:
            self.reset()  # the next period may leave none
        return snapshot

    def _take_thorough(self, sample: JobSnapshot) -> JobSnapshot:
        """A probe that has just answered is given time to do so again, as the machine may be crowded."""
        return self._collector.take(0.3 if any(each.silent for each in sample.processes) else 3, thorough=True)
