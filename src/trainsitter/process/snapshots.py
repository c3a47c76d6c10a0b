"""Takes a snapshot of a job: the role, rank and stacks of each process. Only the probe's own thread is ever woken."""

import os
import resource
import signal
import stat
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace

from trainsitter.logs.frames import innermost_of_user, parse_frame
from trainsitter.model.attempt_record import Process
from trainsitter.model.job_snapshot import EndedRank, JobSnapshot, ProcessSnapshot
from trainsitter.model.stacks import FrameVariables, Raised, Snapshot, Thread
from trainsitter.model.verdict import Location
from trainsitter.process import py_spy, table, tree
from trainsitter.process.launchers import LAUNCHER
from trainsitter.process.probes import BOOT, Probes
from trainsitter.process.table import ProcessInfo

_MOST_PY_SPY_CALLS = 8
_RECORDER_TIMEOUT = 10  # seconds


@lru_cache(maxsize=512)
def source_line(file: str, line: int) -> str | None:
    try:
        status = os.stat(file)
        if not stat.S_ISREG(status.st_mode) or status.st_size > 4 << 20:
            return None
        with open(file, errors="replace") as source:
            return next((text.strip()[:300] for number, text in enumerate(source, 1) if number == line), None)
    except (OSError, ValueError):
        return None


def tidy(thread: Thread, read_line: Callable[[str, int], str | None] = source_line) -> Thread:
    """Drop the frames that a forked child inherited, and add the source lines that matter."""
    frames = [frame for frame in thread.frames if not frame.file.startswith(str(BOOT.parent))]
    starts = [index for index, frame in enumerate(frames) if frame.function in ("_bootstrap", "_wrap")]
    frames = frames[starts[-1] + 1 :] if starts and "multiprocessing" in frames[starts[-1]].file else frames
    wanted = (innermost_of_user(frames), *frames[-1:])
    coded = [replace(f, code=read_line(f.file, f.line)) if f.line and f in wanted else f for f in frames]
    return replace(thread, frames=coded)


def _ancestors(entry: ProcessInfo, members: Mapping[int, ProcessInfo]) -> list[int]:
    found: list[int] = []
    while entry.parent in members and entry.parent not in found:
        found.append(entry.parent)
        entry = members[entry.parent]
    return found


def _mains(members: Mapping[int, ProcessInfo], pythons: Mapping[int, Process]) -> set[int]:
    """Return the members that do the training."""
    above = {pid: _ancestors(entry, members) for pid, entry in members.items()}
    pythons = {pid: process for pid, process in pythons.items() if pid in members}
    inherited = {pid: next((pythons[up] for up in above[pid] if up in pythons), None) for pid in pythons}
    ranks = {
        pid
        for pid, process in pythons.items()
        if process.rank is not None and (process.joined or (up := inherited[pid]) is None or up.rank != process.rank)
    }
    ranks -= _launchers_of(ranks, above, pythons)
    outermost = {pid for pid in pythons if inherited[pid] is None}
    if workers := {pid for pid, process in pythons.items() if process.actor is not None}:
        return ranks | workers | outermost  # under Ray, any of them may be the one at work
    return ranks or outermost or _outermost_programs(members, above)


def _launchers_of(ranks: set[int], above: Mapping[int, list[int]], pythons: Mapping[int, Process]) -> set[int]:
    """Return the processes that only start these. Under srun, torchrun has the rank of its task, but is no rank."""
    return {up for pid in ranks for up in above[pid] if up in pythons and not pythons[up].joined}


def _outermost_programs(members: Mapping[int, ProcessInfo], above: Mapping[int, list[int]]) -> set[int]:
    shells = {pid for pid, entry in members.items() if tree.is_shell(entry)}
    return {pid for pid in members.keys() - shells if shells.issuperset(above[pid])} or set(members)


def _assign_roles(
    members: Mapping[int, ProcessInfo], pythons: Mapping[int, Process], started: Mapping[int, int], host: str
) -> list[ProcessSnapshot]:
    """Return each process with its role and rank.

    `started` holds the ranks of `--nproc`. Each has a main process of its own, whether or not it loads the probe.
    """
    above = {pid: _ancestors(entry, members) for pid, entry in members.items()}
    ranks: dict[int, int | None] = {}
    for root in started.keys() & members.keys():
        family = {pid: entry for pid, entry in members.items() if pid == root or root in above[pid]}
        ranks |= dict.fromkeys(_mains(family, pythons), started[root])
    ranks = ranks or dict.fromkeys(_mains(members, pythons))
    ranks |= {pid: process.rank for pid, process in pythons.items() if pid in ranks and process.rank is not None}
    launchers = {up for pid in ranks for up in above[pid]}
    processes = []
    for pid, entry in members.items():
        processes.append(
            ProcessSnapshot(
                pid=pid,
                parent=entry.parent,
                host=host,
                name=entry.name,
                role="main" if pid in ranks else "launcher" if pid in launchers else "child",
                rank=next((ranks[each] for each in (pid, *above[pid]) if each in ranks), None),
                actor=pythons[pid].actor if pid in pythons else None,
                state=entry.state,
            )
        )
    return processes


def threads_from_outside(pid: int) -> list[Thread]:
    """Return the stacks that py-spy reads, which takes no help from the process."""
    return list(map(tidy, py_spy.python_threads(pid)))


def add_py_spy_stacks(processes: list[ProcessSnapshot]) -> None:
    """Fill in the stacks of Python processes whose probe is missing or did not answer."""
    stackless = [s for s in processes if s.role != "launcher" and not s.threads and (s.silent or "python" in s.name)]
    for entry in sorted(stackless, key=lambda each: each.role != "main")[:_MOST_PY_SPY_CALLS]:
        entry.threads = threads_from_outside(entry.pid)


def _with_the_task_as_main(threads: list[Thread]) -> list[Thread]:
    """Ray Train, and an actor with concurrency, run the user's code in a thread while the main one idles."""
    at_work = sorted((each for each in threads if innermost_of_user(each.frames)), key=lambda each: not each.main)
    return [replace(each, main=each is at_work[0]) for each in threads] if at_work else threads


def ended_ranks(known: list[Process], living: list[Process], host: str) -> list[EndedRank]:
    """Return the ranks that have ended while the `living` ones ran."""
    gone = {
        p.rank: p
        for p in known
        if p.joined and p.died and living and all(p.rank != r.rank and p.died > r.started for r in living)
    }
    ended = []
    for rank, process in gone.items():
        clean = process.exit_call is not None and not process.exit_call.code and not process.raised
        frames = tidy(Thread("", True, process.exit_call.frames)).frames if process.exit_call else []
        ended.append(EndedRank(rank or 0, process.host or host, process.pid, clean, frames))
    return ended


def beside_agents(snapshot: JobSnapshot) -> JobSnapshot:
    """Return the snapshot of a job whose launcher runs it elsewhere. Here, only ranks and other Pythons can train."""
    parents = {each.pid: each.parent for each in snapshot.processes}
    launchers: set[int] = set()
    for each in snapshot.processes:
        pid = each.pid
        while LAUNCHER.fullmatch(each.name) and pid in parents and pid not in launchers:
            launchers.add(pid)
            pid = parents[pid]

    def placed(process: ProcessSnapshot) -> ProcessSnapshot:
        if process.pid in launchers:
            return replace(process, role="launcher")
        is_bystander = process.role == "main" and process.rank is None and not (process.threads or process.silent)
        return replace(process, role="child") if is_bystander else process

    return replace(snapshot, processes=list(map(placed, snapshot.processes)))


class SnapshotCollector:
    def __init__(
        self,
        members: Callable[[], Collection[int]],
        probes: Probes | None,
        host: str,
        started_ranks: Callable[[], dict[int, int]],
    ) -> None:
        """`started_ranks` returns the rank of each process that `--nproc` has started, by pid."""
        self._members = members
        self._probes = probes
        self._host = host
        self._started_ranks = started_ranks
        self._lock = threading.Lock()
        self.taken_at = float("-inf")
        """When the latest snapshot was begun, by the monotonic clock."""
        self.probe_threads: dict[int, int] = {}
        self.variables: dict[int, list[FrameVariables]] = {}
        """Those of the latest sample, by pid. They mean nothing later, so no snapshot stores them."""

    def _living(self) -> dict[int, ProcessInfo]:
        return {pid: now for pid in self._members() if (now := table.entry(pid)) and now.state != "Z"}

    def _answers(self, pids: set[int], timeout: float, thorough: bool) -> dict[int, Snapshot | None]:
        if self._probes is None:
            return {}
        waiting = self._probes.request_stacks(pids, thorough=thorough)
        answers: dict[int, Snapshot | None] = dict.fromkeys(waiting)
        deadline = time.monotonic() + timeout
        while waiting and time.monotonic() < deadline:
            time.sleep(0.005)
            for pid, name in list(waiting.items()):
                if answer := self._probes.take_answer(name):
                    answers[pid] = answer
                    del waiting[pid]
        return answers

    def mains(self) -> list[ProcessSnapshot]:
        """Return the processes that do the training and have the probe, without asking them anything."""
        pythons = {process.pid: process for process in self._probes.living()} if self._probes else {}
        processes = _assign_roles(self._living(), pythons, self._started_ranks(), self._host)
        return [each for each in processes if each.role == "main" and each.pid in pythons]

    def take(self, timeout: float, *, thorough: bool = False) -> JobSnapshot:
        """Return a snapshot. `thorough` adds collective counters, and py-spy's stacks of processes that are silent."""
        self.taken_at = time.monotonic()
        members = self._living()
        known = self._probes.processes() if self._probes else []
        pythons = {process.pid: process for process in known if process.pid in members and process.died is None}
        processes = _assign_roles(members, pythons, self._started_ranks(), self._host)
        asked = {each.pid for each in processes if each.role != "launcher" and each.state not in "Tt"}
        with self._lock:  # or one caller would take the other's answers
            answers = self._answers(asked, timeout, thorough)
        self.probe_threads = {pid: thread for pid, thread in self.probe_threads.items() if pid in members}
        self.variables = {}
        for entry in processes:
            if process := pythons.get(entry.pid):
                entry.raised = list(process.raised)
                self._fill(entry, answers.get(entry.pid))
                entry.silent &= entry.pid in answers or entry.state in "Tt"
        if thorough:
            add_py_spy_stacks(processes)
        snapshot = JobSnapshot(time=time.time_ns(), processes=processes)
        ranks = [pythons[each.pid] for each in snapshot.mains if each.rank is not None and each.pid in pythons]
        snapshot.world = max((process.world or 0 for process in ranks), default=0) or None
        snapshot.ended_ranks = ended_ranks(known, ranks, self._host)
        return snapshot

    def add_records(self, snapshot: JobSnapshot) -> None:
        """Add what Flight Recorder holds. This is only for a job that stands still, or has failed on another node."""
        ranks = {each.pid: each.rank for each in snapshot.mains if each.rank is not None and not each.silent}
        if self._probes is not None and ranks:
            snapshot.records = self._probes.read_recorder(ranks, _RECORDER_TIMEOUT)

    def _fill(self, entry: ProcessSnapshot, answer: Snapshot | None) -> None:
        entry.silent = answer is None
        if answer is not None:
            entry.threads, entry.collectives = list(map(tidy, answer.threads)), answer.collectives
            if entry.actor is not None:
                entry.threads = _with_the_task_as_main(entry.threads)
            self.variables[entry.pid] = answer.variables
            self.probe_threads |= {entry.pid: answer.probe} if answer.probe else {}
            if answer.handling and any(f.function == "destroy_process_group" for f in entry.frames):
                entry.raised.append(Raised(answer.time, answer.handling, "handling"))

    def add_last_stacks(self, snapshot: JobSnapshot) -> None:
        """Add the stacks that cannot be had without harm. This is only for a job that is being stopped."""
        snapshot = replace(
            snapshot,
            processes=[each for each in snapshot.processes if each.host == self._host and each.pid in self._members()],
        )
        if spinning := next((each for each in snapshot.mains if each.silent and each.busy), None):
            spinning.native = py_spy.native_frames(spinning.pid)
        self._force_stacks(snapshot)

    def _force_stacks(self, snapshot: JobSnapshot) -> None:
        """Abort the processes that gave no stacks, to get them."""
        stackless = {s.pid: s for s in snapshot.processes if s.silent and not s.threads and s.state != "D"}
        processes = [p for p in self._probes.living() if p.pid in stackless] if self._probes else []
        for process in processes:
            with suppress(OSError, AttributeError):
                resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
            tree.send_to_main_thread(process.pid, signal.SIGABRT)  # faulthandler answers it
            tree.send([process.pid], signal.SIGCONT)
        deadline = time.monotonic() + 2
        while any(process.died is None for process in processes) and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in processes:
            in_python = (process.crash or "").partition("C stack trace")[0]
            last = in_python.rpartition("(most recent call first):")[2]  # the main thread's
            frames: list[Location] = list(filter(None, map(parse_frame, last.splitlines())))
            stackless[process.pid].threads = [tidy(Thread("MainThread", True, frames[::-1]))] if frames else []
