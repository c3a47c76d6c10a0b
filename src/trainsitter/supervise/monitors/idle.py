"""Finds out whether a job that makes no progress is doing any other work. Busy CPUs alone prove nothing."""

import re
import time
from collections import Counter
from collections.abc import Callable

from trainsitter.hardware.gpu_monitor import GpuMonitor
from trainsitter.logs.frames import innermost_of_user, is_users
from trainsitter.model.job_snapshot import JobSnapshot, ProcessSnapshot
from trainsitter.model.stacks import Thread
from trainsitter.model.verdict import Location
from trainsitter.process import activity
from trainsitter.process.activity import Activity, UnhinderedClock
from trainsitter.process.snapshots import SnapshotCollector, threads_from_outside
from trainsitter.stacks import waits
from trainsitter.supervise.monitors.iterations import IterationWatcher, Sign

_COMPILER = re.compile(
    r"cc1(?:plus)?|(?:[\w-]+-)?(?:g?cc|[gc]\+\+|clang(?:\+\+)?|ld|as)(?:-[\d.]+)?|nvcc|cicc|ptxas|cudafe\+\+|nvlink"
    r"|fatbinary|hipcc|lto1|collect2|rustc|llc|ccec|neuronx?-cc|x86_64-\w+-.*|aarch64-\w+-.*"
)
# Code that was compiled long ago runs in the compiler's files too, so only the names of the functions tell.
_COMPILES = re.compile(r"(?:^|_)(?:(?:pre|re)?compile(?!_wrapper)|autotune|codegen)(?:_|$)")
_WORKS_ELSEWHERE = re.compile(r"srun|ssh|pdsh|docker|podman|kubectl|mpirun|mpiexec.*|orterun|prterun|jsrun|blaunch")
_WAITING = re.compile(rb"(?i)wait|retr|still|alive|heartbeat|poll|monitor|sleep|idle|stuck|tick|elapsed|util")
_BACKGROUND_IO = 32 << 10  # bytes a second: more than a logger writes
_AWAITED_IO = 1 << 10
_GROWTH = 256 << 10
_TURNS = 3  # wake-ups: one call that blocks makes fewer
_BUSY = 0.05  # of a core
_CPU_PER_WAKE_UP = 0.0004  # seconds: a loop that only polls needs less
_OUTSIDE_SAMPLES = 20
_OUTSIDE_SAMPLING_TIME = 3  # seconds, for all processes together


def _lines(frames: list[Location]) -> tuple[object, ...]:
    return tuple((frame.file, frame.line) for frame in frames)


def _is_building(frames: list[Location]) -> bool:
    """Return whether the stack is importing or compiling, which can stay in one native call for long."""
    own = innermost_of_user(frames)
    below = frames[frames.index(own) + 1 :] if own else frames
    return any("importlib" in f.file for f in below[-8:]) or any(_COMPILES.search(f.function or "") for f in below)


def _are_spread(stacks: list[list[Location]]) -> bool:
    """Return whether these are the stacks of code that gets on. One line that polls a library passes through a few."""
    users = {_lines([frame for frame in stack if is_users(frame)]) for stack in stacks}
    calls = {tuple(frame.function for frame in stack) for stack in stacks}
    return len(users) > 1 or len(calls) > 3 or len(stacks) > 5


def _is_compiler(process: ProcessSnapshot) -> bool:
    return process.role != "launcher" and process.state not in "Tt" and bool(_COMPILER.fullmatch(process.name))


def _counts_items(output: bytes) -> bool:
    """Return whether the output counts items, rather than saying that it waits."""
    lines = [line for line in re.split(rb"[\r\n]", output) if not _WAITING.search(line)]
    return len({re.sub(rb"\d\d:\d\d[\d:.,]*|\d{9,}\S*|\D", b"", line) for line in lines} - {b""}) >= 3


class IdleDetector:
    """Compares snapshots over one period in which the job has shown no activity."""

    def __init__(
        self,
        snapshot: JobSnapshot,
        output: int,
        window: float,
        collector: SnapshotCollector | None = None,
        gpus: GpuMonitor | None = None,
    ) -> None:
        """A job that we did not start has no `collector` of its probes' answers, and no monitor of its `gpus`."""
        self.quiet_for = 0.0
        """The period's length so far, without the time for which the job was kept waiting for a CPU."""
        self.doubt: str | None = None
        """What was seen that may be work, and may be a wait that never ends."""
        self.began = time.monotonic()
        self._collector = collector
        self._gpus = gpus
        self._window = window
        self._output = output
        self._pids = {process.pid for process in snapshot.processes}
        self._first: dict[tuple[int, int | None], Activity] = {}
        self._stacks: dict[tuple[int, str], Counter[tuple[Location, ...]]] = {}
        self._written = (0, 0)
        self._states: dict[int, Counter[str]] = {}
        self._silences: Counter[int] = Counter()
        self._clocks: dict[int, UnhinderedClock] = {}
        self._iterations: dict[tuple[int, int | None], IterationWatcher] = {}
        self._collectives: dict[int, dict[str, int]] = {}

    def _spent(self, pid: int, thread: int | None = None) -> Activity:
        now = activity.of_process(pid) if thread is None else activity.of_thread(pid, thread)
        return now.since(self._first.setdefault((pid, thread), now))

    def _probe_thread(self, pid: int) -> int | None:
        return self._collector.probe_threads.get(pid) if self._collector else None

    def _spent_by_the_job(self, pid: int) -> Activity:
        """Leave out the probe's thread, whose work in answering us grows with the number of threads."""
        whole = self._spent(pid)
        probe = self._probe_thread(pid)
        return whole if probe is None else whole.since(self._spent(pid, probe))

    def _gpu_has_worked(self) -> bool:
        return self._gpus is not None and self._gpus.worked_at > self.began

    def _rate(self, amount: float) -> float:
        return amount / max(self._window, self.quiet_for)

    def _advance_clocks(self, watched: list[ProcessSnapshot]) -> None:
        for process in watched:
            if process.pid in self._clocks:
                self._clocks[process.pid].advance()
            else:
                self._clocks[process.pid] = UnhinderedClock(process.pid)
        self.quiet_for = min(self._clocks[process.pid].seconds for process in watched)

    def collectives_advance(self, snapshot: JobSnapshot) -> bool:
        """Return whether a process has entered a collective since the first thorough snapshot that was passed."""
        counting = [process for process in snapshot.processes if process.collectives and process.role == "main"]
        return any(self._collectives.setdefault(each.pid, each.collectives) != each.collectives for each in counting)

    def moves_behind_a_silent_probe(self) -> bool:
        """Return whether py-spy sees movement in a busy process whose probe has missed most samples.

        A loop that drops the GIL for an instant every few milliseconds keeps it from the probe as surely as a stuck
        native call does.
        """
        silent = [pid for pid, count in self._silences.items() if count > self._states[pid].total() / 2]
        seen: dict[int, set[tuple[Location, ...]]] = {pid: set() for pid in silent if self._is_busy(pid)}
        deadline = time.monotonic() + _OUTSIDE_SAMPLING_TIME
        for pid in list(seen) * _OUTSIDE_SAMPLES:
            if time.monotonic() > deadline:
                break
            seen[pid].update(tuple(thread.frames) for thread in threads_from_outside(pid) if thread.main)
            if _are_spread([list(stack) for stack in seen[pid]]):
                return True
        return False

    def _is_busy(self, pid: int) -> bool:
        return self._rate(self._spent_by_the_job(pid).cpu) > _BUSY

    def annotate(self, snapshot: JobSnapshot) -> None:
        """Add what a single snapshot cannot show: which processes are busy, and which stay in disk sleep."""
        for process in snapshot.processes:
            process.busy = self._is_busy(process.pid)
            states = self._states.get(process.pid, Counter())
            if process.state == "D" and states["D"] < 0.8 * states.total():
                process.state = "S"
            if process.role == "main" and process.busy and _is_building(process.frames):
                self.doubt = "it is compiling or importing"  # in a call that keeps the GIL, so only py-spy saw it
            if self._has_unseen_helpers(process) and not snapshot.children(process):
                self.doubt = "a thread that we cannot follow keeps waking"
        if self._gpus and self._gpus.shared_worked_at > self.began:
            self.doubt = "a GPU that it shares is computing"
        snapshot.doubt = self.doubt

    def _has_unseen_helpers(self, process: ProcessSnapshot) -> bool:
        """Return whether threads keep running in a process without the probe, whose main thread may wait for them."""
        clock = self._clocks.get(process.pid)
        if clock is None or process.silent or self._probe_thread(process.pid) is not None:
            return False
        return clock.active_periods >= _TURNS and (not process.threads or waits.for_threads_to_end(process.frames))

    def sees_activity(self, snapshot: JobSnapshot, output: int, last_output: Callable[[int], bytes]) -> bool:
        """Return whether the job has done any work since the period began.

        `output` counts the bytes that the job has printed, and `last_output` returns the last so many.
        """
        if self._gpu_has_worked() or any(map(_is_compiler, snapshot.processes)):
            return True
        awaited = waits.with_awaited(snapshot, snapshot.mains)
        self._advance_clocks(awaited)
        watched = {process.pid for process in awaited}
        # These are the previous check's figures, since what is written takes a moment to reach us.
        by_watched, by_others = self._written
        printed = output - self._output
        if by_watched > max(0, printed - by_others) or self._rate(by_others - printed) > _BACKGROUND_IO:
            return True
        if by_watched and _counts_items(last_output(printed)):
            return True
        by_watched = by_others = 0
        for process in snapshot.processes:
            self._states.setdefault(process.pid, Counter())[process.state] += 1
            if process.role == "launcher":
                continue
            whole = self._spent_by_the_job(process.pid)
            if self._rate(whole.fetched) > _BACKGROUND_IO:
                return True
            counted = 0
            if process.pid in watched:
                self._silences[process.pid] += process.silent
                own = self._own_share(process, whole)
                if process.pid not in self._pids or self._is_working(snapshot, process, whole, own):
                    return True
                counted = own.written
            by_watched += counted
            by_others += max(0, whole.written - counted)
        self._written = by_watched, by_others
        return False

    def _own_share(self, process: ProcessSnapshot, whole: Activity) -> Activity:
        """Return the main thread's activity, or the whole process's if it waits for its threads to end."""
        main = self._spent(process.pid, process.pid)
        if not process.threads and not process.silent:
            return whole
        if waits.for_threads_to_end(process.frames) and self._rate(whole.read + whole.written) > _AWAITED_IO:
            return whole
        return main

    def _is_working(self, snapshot: JobSnapshot, process: ProcessSnapshot, whole: Activity, own: Activity) -> bool:
        if self._rate(own.read + own.fetched) > _AWAITED_IO or self._rate(whole.resident) > _GROWTH:
            return True
        busy = self._rate(whole.cpu) > _BUSY
        if not process.threads:  # with no stack to judge by, any sign of life counts
            if (
                not process.silent
                and self._spent(process.pid, process.pid).wakes >= _TURNS
                and not snapshot.children(process)
            ):
                self.doubt = "a process whose stack we cannot see keeps waking"
            return not process.silent and (busy or bool(_WORKS_ELSEWHERE.fullmatch(process.name)))
        if busy and _is_building(process.frames):
            return True
        has_lost_a_thread = any(raised.where == "thread" for raised in process.raised)
        helpers_count = waits.for_threads(process.frames) and not has_lost_a_thread
        return any(self._is_moving(process, thread) for thread in process.threads if thread.main or helpers_count)

    def _iterates(self, process: ProcessSnapshot, thread: Thread, spent: Activity) -> bool:
        owner = None if thread.main else thread.id or 0
        sampled = self._collector.variables.get(process.pid, []) if self._collector else []
        variables = [frame for frame in sampled if frame.thread == owner]
        watcher = self._iterations.setdefault((process.pid, owner), IterationWatcher())
        sign = watcher.sign(thread.frames, variables, wakes=spent.wakes >= _TURNS, busy=self._rate(spent.cpu) > _BUSY)
        if sign is Sign.UNCLEAR:
            self.doubt = "a loop keeps turning, and may end by itself"
        return sign is Sign.WORK

    def _is_moving(self, process: ProcessSnapshot, thread: Thread) -> bool:
        seen = self._stacks.setdefault((process.pid, f"{thread.name} {thread.id}"), Counter())
        seen[tuple(thread.frames)] += 1
        spent = self._spent(process.pid, process.pid if thread.main else thread.id or process.pid)
        awaited = thread.main or waits.for_threads_to_end(process.frames)
        if awaited and waits.for_network(thread.frames) and spent.wakes >= 2:
            return True  # a blocked read wakes only for data
        if awaited and self._iterates(process, thread, spent):
            return True
        if not thread.main:  # a logger is seldom caught away from its sleep
            return seen.total() - max(seen.values()) >= max(4, seen.total() // 4)
        # Brief work between long sleeps is seldom caught in the act.
        if "sleep(" in waits.code(thread.frames) and spent.wakes >= 8 and spent.cpu > spent.wakes * _CPU_PER_WAKE_UP:
            return True
        return _are_spread([list(stack) for stack in seen])
