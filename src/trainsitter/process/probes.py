"""Reads the events that the probe writes in each of the job's processes, and notices when one dies."""

import os
import resource
import selectors
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trainsitter import probe
from trainsitter.model.attempt_record import DebuggerQuit, ExitCall, Process
from trainsitter.model.collectives import RankRecord
from trainsitter.model.json_decoding import decode_optional, read_optional
from trainsitter.model.provenance import Interpreter
from trainsitter.model.stacks import Raised, Snapshot
from trainsitter.model.verdict import Location
from trainsitter.process import table

BOOT = Path(probe.__file__).with_name("boot")
_FORMAT = 1
_MOST_REMEMBERED = 200
_MOST_RAISED = 8
_MOST_WATCHED = 256
_LONGEST_CRASH = 64_000


class _Event(msgspec.Struct):
    event: str
    time: int
    format: int = _FORMAT
    pid: int = 0
    parent: int = 0
    argv: list[str] = []
    python: Interpreter | None = None
    rank: int | None = None
    world: int | None = None
    joined: bool = False
    actor: str | None = None
    where: str = "main"
    thread: str | None = None
    traceback: str = ""
    code: int | None = None
    status: int | None = None
    frames: list[Location] = []
    on_request: bool = False


@dataclass
class _Followed:
    process: Process | None = None
    inherited_rank: int | None = None
    offset: int = 0
    pidfd: int | None = None


def environment_for(scratch: Path, stdout: int, environment: Mapping[str, str]) -> dict[str, str]:
    status = os.fstat(stdout)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), environment.get("PYTHONPATH")])),
        "TRAINSITTER_PROBE_DIR": str(scratch),
        "TRAINSITTER_PROBE_STDOUT": f"{status.st_dev}:{status.st_ino}",
    }


class Probes:
    def __init__(self, scratch: Path, selector: selectors.BaseSelector) -> None:
        self._scratch = scratch
        self._selector = selector
        self._followed: dict[str, _Followed] = {}
        self._latest: dict[int, Process] = {}
        self._dead: list[Process] = []
        self._unfinished = b""
        self._watched = 0
        self._failure_stacks_requested_at = float("-inf")
        self.new_pids: list[int] = []
        with suppress(FileExistsError):  # the probe that starts an agent makes it
            os.mkfifo(scratch / "bell", 0o600)
        self._wake_up_pipe = os.open(scratch / "bell", os.O_RDWR | os.O_NONBLOCK)
        selector.register(self._wake_up_pipe, selectors.EVENT_READ, self._read_wake_ups)

    def _read_wake_ups(self) -> None:
        with suppress(BlockingIOError):
            *names, self._unfinished = (self._unfinished + os.read(self._wake_up_pipe, 65536)).split(b"\n")
            for name in dict.fromkeys(names):
                if b"/" not in name and b"\0" not in name:
                    self._read(name.decode(errors="replace"))

    def sweep(self) -> None:
        """Catch up without the wake-up pipe, which drops names when it is full, or pidfds, which may be missing."""
        with suppress(OSError):
            for file in os.listdir(self._scratch):
                if file.endswith(".events") and file[:-7] not in self._followed:
                    self._read(file[:-7])
        for name, followed in list(self._followed.items()):
            if followed.pidfd is None and not table.is_alive(int(name.partition("-")[0]), None):
                self._record_death(name)

    def _read(self, name: str) -> None:
        try:
            with open(self._scratch / f"{name}.events", "rb") as file:
                followed = self._followed.get(name) or self._follow(name)
                file.seek(followed.offset)
                data = file.read(8 << 20)
        except (OSError, ValueError):
            return
        complete = data[: data.rfind(b"\n") + 1]
        followed.offset += len(complete)
        for row in complete.splitlines():
            if row.startswith(b'{"event"'):
                if event := decode_optional(row, _Event):
                    self._apply(followed, event)
            elif (process := followed.process) and len(process.crash or "") < _LONGEST_CRASH:
                process.crash = (process.crash or "") + row.decode(errors="replace") + "\n"  # faulthandler's own words
        if followed.process and (snapshot := read_optional(self._scratch / f"{name}.trouble", Snapshot)):
            followed.process.snapshot = snapshot

    def _follow(self, name: str) -> _Followed:
        pid = int(name.partition("-")[0])
        followed = self._followed[name] = _Followed()
        with suppress(OSError, AttributeError):
            if self._watched < min(_MOST_WATCHED, resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**32 // 4):
                followed.pidfd = os.pidfd_open(pid)
                self._watched += 1
                self._selector.register(followed.pidfd, selectors.EVENT_READ, lambda: self._record_death(name))
        return followed

    def _apply(self, followed: _Followed, event: _Event) -> None:
        if event.event == "start" and event.format == _FORMAT:
            self._started(followed, event)
        if (process := followed.process) is None:
            return
        if event.event == "rank":
            process.rank, process.world, process.joined = event.rank, event.world or process.world, event.joined
            process.exit_call = None
        elif event.event == "exception" and event.where in ("main", "thread", "handling"):
            raised = Raised(event.time, event.traceback, event.where, event.thread)  # type: ignore[arg-type]
            process.raised = [*process.raised[-_MOST_RAISED:], raised]
            if event.where != "thread" and process.rank is not None:
                self.request_stacks_after_failure()
        elif event.event == "recovered":
            process.raised = [raised for raised in process.raised if raised.where != "handling"]
        elif event.event in ("leaving", "exit"):
            self._record_exit_call(process, event)
            process.has_exited |= event.event == "exit"
        elif event.event == "reaped" and event.status is not None:
            self.ended(event.pid, event.status)
            if child := self._latest.get(event.pid):  # We may learn of the death only after its parent has exited.
                child.died = min(child.died or event.time, event.time)
        elif event.event in ("worker", "task_failed"):
            self._record_work_for_ray(process, event)
        elif event.event == "debugger_quit":
            process.debugger_quit = DebuggerQuit(event.time, event.on_request)

    @staticmethod
    def _record_work_for_ray(process: Process, event: _Event) -> None:
        process.actor = event.actor or process.actor or ""
        if event.rank is not None and not process.joined:
            process.rank, process.world = event.rank, event.world
        if event.traceback:
            process.failed_tasks = [*process.failed_tasks[-2:], Raised(event.time, event.traceback, "main")]

    def _started(self, followed: _Followed, event: _Event) -> None:
        """Record the start of a process. A sweep finds starts in any order, so only their times say which was first."""
        if (latest := self._latest.get(event.pid)) and latest.started > event.time:
            return  # This is the process before it called exec, and we already follow what it became.
        process = Process(
            pid=event.pid, parent=event.parent, started=event.time, argv=event.argv, rank=event.rank, world=event.world
        )
        process.interpreter = event.python
        for name, other in list(self._followed.items()):
            if other.process is None:
                continue
            if other.process.pid == event.pid:  # it called exec, which is no death
                self._forget(name)
            elif other.process.pid == event.parent and other.inherited_rank == event.rank:
                process.rank, process.world = other.process.rank, other.process.world
            elif other.process.pid == event.parent and not other.process.joined:
                other.process.rank = None  # a launcher: its own RANK or task number counts nodes
        if any(child.inherited_rank != event.rank for child in self._children_of(process)):
            process.rank = None  # a launcher that is found after its ranks
        followed.process, followed.inherited_rank = process, event.rank
        self._latest[event.pid] = process
        self.new_pids.append(event.pid)

    def _children_of(self, parent: Process) -> list[_Followed]:
        return [
            each
            for each in self._followed.values()
            if each.process and each.process.parent == parent.pid and each.process.started > parent.started
        ]

    @staticmethod
    def _record_exit_call(process: Process, event: _Event) -> None:
        """Take the time from the first sign that the process is exiting, and the code and line from an exit call."""
        before = process.exit_call
        recent = before is not None and (event.event == "exit" or event.code is None or before.code is None)
        if before is None or not recent:
            process.exit_call = ExitCall(event.time, event.code, event.frames)
        elif event.code is not None:
            frames = event.frames if event.event == "leaving" else before.frames
            process.exit_call = ExitCall(before.time, event.code, frames)

    def request_stacks_after_failure(self) -> None:
        """Ask all processes for stacks before the launcher ends them. Later answers would only show the clean-up."""
        if time.monotonic() - self._failure_stacks_requested_at > 20:
            self._failure_stacks_requested_at = time.monotonic()
            for name in list(self._followed):
                self._ask(name, b"!")

    def _ask(self, name: str, question: bytes) -> bool:
        try:
            pipe = os.open(self._scratch / f"{name}.ask", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(OSError):  # full: it has not been answering
            os.write(pipe, question)
        os.close(pipe)
        return True

    def request_stacks(self, pids: set[int], *, thorough: bool) -> dict[int, str]:
        """Ask for stacks, and return the names to pass to `take_answer`. Any thread may call this."""
        asked = {}
        for name, followed in list(self._followed.items()):
            if followed.process and followed.process.pid in pids:
                if thorough:
                    self.take_answer(name)  # a late one, to an earlier question
                if self._ask(name, b"+" if thorough else b"?"):
                    asked[followed.process.pid] = name
        return asked

    def request_samples(self, pids: set[int], request: bytes) -> dict[int, str]:
        """Send the request, and return the names to pass to `read_sample`. Any thread may call this."""
        named = {each.process.pid: name for name, each in list(self._followed.items()) if each.process}
        return {pid: named[pid] for pid in pids if pid in named and self._ask(named[pid], request)}

    def read_sample(self, name: str) -> bytes:
        with suppress(OSError), open(f"{self._scratch}/{name}.sample", "rb") as file:
            return file.readline(1 << 20)
        return b""

    def read_recorder(self, ranks: Mapping[int, int], timeout: float) -> list[RankRecord]:
        """Have the processes, whose ranks are given by pid, dump Flight Recorder, and return their records."""
        from trainsitter.process import recorder

        asked_at, deadline = time.time_ns(), time.monotonic() + timeout
        named = [(name, each.process) for name, each in list(self._followed.items()) if each.process]
        waiting = [
            ranks[each.pid] for name, each in named if each.pid in ranks and each.joined and self._ask(name, b"#")
        ]
        asked = set(waiting)
        while waiting and time.monotonic() < deadline:
            time.sleep(0.02)
            waiting = [rank for rank in waiting if not recorder.has_answered(self._scratch, rank, asked_at)]
        return [record for record in recorder.read_records(self._scratch) if record.rank in asked.difference(waiting)]

    def take_answer(self, name: str) -> Snapshot | None:
        with suppress(OSError):
            path = self._scratch / f"{name}.stacks"
            data = path.read_bytes()
            path.unlink()
            return decode_optional(data, Snapshot)
        return None

    def ended(self, pid: int, status: int) -> None:
        if (process := self._latest.get(pid)) and process.status is None:
            process.status = status

    def _forget(self, name: str) -> None:
        followed = self._followed.pop(name)
        if followed.pidfd is not None:
            self._selector.unregister(followed.pidfd)
            os.close(followed.pidfd)
            self._watched -= 1
        for suffix in ("events", "ask", "stacks", "stacks~", "trouble", "trouble~", "sample"):
            with suppress(OSError):
                os.unlink(self._scratch / f"{name}.{suffix}")

    def _record_death(self, name: str) -> None:
        if name not in self._followed:
            return
        moment = time.time_ns()
        self._read(name)
        process = self._followed[name].process
        self._forget(name)
        if process is None:
            return
        process.died = process.died or moment
        if process.joined and (process.crash or process.exit_call is None):
            self.request_stacks_after_failure()
        self._dead.append(process)
        if len(self._dead) > 2 * _MOST_REMEMBERED:
            self._forget_old_processes()

    def _forget_old_processes(self) -> None:
        """Keep only the latest dead processes and the notable ones, since a job may have countless brief children."""
        old, recent = self._dead[: -_MOST_REMEMBERED // 2], self._dead[-_MOST_REMEMBERED // 2 :]
        notable = [process for process in old if process.joined or process.raised or process.crash or process.status]
        self._dead = sorted(notable, key=lambda process: process.joined)[-_MOST_REMEMBERED:] + recent
        self._latest = {process.pid: process for process in self.processes()}

    def living(self) -> list[Process]:
        return [followed.process for followed in list(self._followed.values()) if followed.process]

    def processes(self) -> list[Process]:
        return sorted(self._dead + self.living(), key=lambda process: process.started)

    def close(self) -> list[Process]:
        self.sweep()
        for name in list(self._followed):
            self._read(name)
        self._selector.unregister(self._wake_up_pipe)
        os.close(self._wake_up_pipe)
        for name, followed in list(self._followed.items()):
            if followed.process and not table.is_alive(followed.process.pid, None):
                self._record_death(name)
        processes = self.processes()
        for name in list(self._followed):
            self._forget(name)
        return processes
