"""Starts one command, and manages its output streams, its signals and its end."""

import errno
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainsitter import redact
from trainsitter.guard import guard
from trainsitter.process import children, guardian, srun, streams, table, tree
from trainsitter.process.signals import BroadcastDetector, SignalQueue
from trainsitter.process.table import ProcessInfo

_BROADCAST_TIMEOUT = 0.1  # a broadcast reaches its processes one after another
_BLOCKED_OUTPUT_TIMEOUT = 0.5
_UNKILLABLE_AFTER = 10  # a process stuck in a GPU driver or on a dead mount outlives SIGKILL


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def inherited_environment() -> dict[str, str]:
    """Return our caller's environment, without the LC_CTYPE that Python adds for itself in the C locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") == "C.UTF-8" and (original := table.read(os.getpid(), "environ")):
        del environment["LC_CTYPE"]
        for pair in original.split(b"\0"):
            if pair.startswith(b"LC_CTYPE="):
                environment["LC_CTYPE"] = os.fsdecode(pair.partition(b"=")[2])
    return environment


def describe(process: ProcessInfo) -> str:
    """Return the process's masked and shortened command line, with its pid."""
    program, *arguments = redact.mask_command(table.command_line(process))
    words = " ".join(" ".join([os.path.basename(program), *arguments]).split())
    return f"{words if len(words) <= 60 else words[:59] + '…'} (pid {process.pid})"


def _ends_by_itself(pid: int) -> bool:
    """Return whether the process is exiting, or is multiprocessing's helper, which exits after its last user."""
    command = table.read(pid, "cmdline")
    return b"multiprocessing.resource_tracker import" in command or (table.HAS_PROC and not command)


class Job:
    """A command and all the processes that descend from it."""

    def __init__(self, signal_queue: SignalQueue, grace: float, warn: streams.Warn) -> None:
        self._signal_queue = signal_queue
        self._grace = grace
        self._warn = warn
        # In our process group the terminal treats the job exactly as it would without us: input, Ctrl-C, Ctrl-Z.
        # Under nohup it stays out, since a hang-up sent to the group would reach torchrun's own handler.
        self.on_terminal = has_terminal() and signal.SIGHUP not in signal_queue.ignored
        self.channels = streams.open_channels()
        self.tree = tree.Tree()
        self.pid = 0
        self.status: int | None = None
        self.ended: dict[int, str] = {}
        """A description of each leftover process that we had to stop, by pid."""
        self._told_to_stop: set[int] = set()
        self._kill_at: float | None = None
        self._guardian: guardian.Guardian | None = None
        self._leases: Sequence[int] = ()

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        run_id: str,
        scratch: Path | None,
        listener: streams.Listener,
        leases: Sequence[int] = (),
        if_killed: Sequence[str] = (),
    ) -> None:
        """Start the command. Raise OSError if it cannot be run.

        The job and its guardian share the locked descriptors in `leases`, so that these last as long as either does.
        The guardian runs the command `if_killed` if we are killed.
        """
        children.adopt_orphans()
        try:
            outputs = [channel.read_end for channel in self.channels]
            self._guardian = guardian.Guardian(run_id, scratch, outputs, self._grace, leases, if_killed)
        except OSError as error:
            self._warn(f"if trainsitter is killed, the job will run on: /bin/sh: {error.strerror}")
        self.broadcast_detector = BroadcastDetector(in_our_group=self.on_terminal)
        self._leases = leases
        self.pid = self._spawn(command, {**environment, guardian.RUN_MARKER_VARIABLE: run_id})
        streams.start_channels(self.channels, listener, self._warn)
        self.processes()

    def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        def prepare() -> None:
            if not self.on_terminal:
                os.setpgid(0, 0)
            for descriptor in self._leases:
                os.set_inheritable(descriptor, True)
            self._signal_queue.restore_mask()

        try:
            return children.start(
                command,
                helper=False,
                env=environment,
                stdout=self.channels[0].write_end,
                stderr=self.channels[-1].write_end,
                close_fds=False,  # MPI launchers and <(…) hand the job descriptors through us
                preexec_fn=prepare,
            ).pid
        except OSError as error:
            script = shutil.which(command[0]) if error.errno == errno.ENOEXEC else None
            if script is None or not _is_text(script):
                raise
            return self._spawn(["/bin/sh", script, *command[1:]], environment)  # no #! line: as execvp does

    def processes(self, *, thorough: bool = False) -> dict[int, ProcessInfo]:
        """Read the process table, and return the job's living processes."""
        with guard("following the job's processes") as refresh:
            self.tree.refresh(thorough=thorough)
        if refresh.failed:  # signals must still reach the command itself
            self._warn(f"following the job's processes failed ({refresh.error!r}); the job runs on")
            self.tree.members = {}
        self._update_guardian()
        return self.tree.members

    def _update_guardian(self) -> None:
        if self._guardian is not None:
            self._guardian.record_members(self.tree.members.values(), self._told_to_stop)

    def reap(self) -> dict[int, int]:
        statuses = children.reap()
        if self.status is None:
            self.status = statuses.get(self.pid)
        return statuses

    def was_broadcast(self, number: int) -> bool:
        """Return whether a signal that we have just received went to the job as well."""
        return self.broadcast_detector.fatal_signal(_BROADCAST_TIMEOUT) == number

    def deliver(self, number: int, *, broadcast: bool, stopping: bool) -> None:
        """Make sure that the job gets this signal exactly once. A `broadcast` one has already reached it."""
        members = self.processes()
        if broadcast:
            groups = {os.getpgrp()} if self.on_terminal else {process.group for process in members.values()}
            reached = [pid for pid, process in members.items() if process.group in groups]
        elif self.status is None:
            reached = self.tree.recipients(self.pid, number)
        else:
            reached = list(members)
        if stopping:
            self._told_to_stop |= {pid for pid in reached if not table.ignores(pid, number)}
            self._update_guardian()
        if not broadcast and stopping:
            srun.ask_to_stop(reached, members, number)
        elif not broadcast:
            tree.send(reached, number)
        if stopping:
            self._resume_suspended()

    def _resume_suspended(self) -> None:
        tree.send([pid for pid, process in self.tree.members.items() if process.state == "T"], signal.SIGCONT)

    def resize(self) -> None:
        """Copy the terminal's size to the job's pseudo-terminals."""
        changed = [channel.copy_window_size() for channel in self.channels]
        if any(changed):  # the job may have read its size before we copied it, so it is signalled again
            group = os.getpgrp() if self.on_terminal else self.pid
            tree.send([pid for pid, process in self.processes().items() if process.group == group], signal.SIGWINCH)

    def kill_after(self, seconds: float) -> None:
        """Set the deadline after which every remaining process gets SIGKILL. It can only move earlier."""
        deadline = time.monotonic() + seconds
        self._kill_at = deadline if self._kill_at is None else min(self._kill_at, deadline)

    def enforce_deadline(self) -> bool:
        """Kill the job if its deadline has passed. Return False once it has outlived SIGKILL for too long."""
        if self._kill_at is None or (overdue := time.monotonic() - self._kill_at) < 0:
            return True
        members = self.processes(thorough=True)
        srun.kill(members, overdue)
        if self.status is None and self.pid not in members:
            tree.send([self.pid], signal.SIGKILL)
        return overdue < _UNKILLABLE_AFTER

    def leftovers(self) -> dict[int, ProcessInfo]:
        """Return the processes that are still alive."""
        # The table is read twice, since a process can fork and exit while we read it.
        return self.processes(thorough=True) or self.processes(thorough=True)

    def stop_leftovers(self) -> None:
        """Send SIGTERM to the remaining processes that have not been asked to stop yet."""
        members = self.tree.members
        unnamed = (members[pid] for pid in members.keys() - self.ended.keys())
        self.ended |= {each.pid: describe(each) for each in unnamed if not _ends_by_itself(each.pid)}
        not_yet_asked = tree.not_yet_told(members, self._told_to_stop)
        self._told_to_stop.update(not_yet_asked)
        self._update_guardian()
        srun.ask_to_stop(not_yet_asked, members, signal.SIGTERM)
        self._resume_suspended()

    def read_ahead(self) -> None:
        """Store the job's latest output even though whoever reads our own output has stopped reading."""
        for channel in self.channels:
            blocked_since = channel.blocked_since
            if blocked_since is not None and time.monotonic() - blocked_since > _BLOCKED_OUTPUT_TIMEOUT:
                channel.read_ahead()

    def finish_output(self, timeout: float) -> bool:
        """Forward the remaining output of every stream. Return whether that was done in time."""
        finished = [channel.finish(timeout) for channel in self.channels]
        return all(finished)

    def close(self) -> None:
        self.broadcast_detector.close()
        if self._guardian is not None and self._leases and self.processes(thorough=True):
            self._guardian.keep_leases()
        elif self._guardian is not None:
            self._guardian.close()
        for channel in self.channels:
            if channel.finish(0):
                if channel.still_held:
                    _discard_from_now_on(channel.read_end)
                channel.close()


def _is_text(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return b"\0" not in file.read(256)
    return False


def _discard_from_now_on(descriptor: int) -> None:
    """Start a reader for the pipe, so that processes which outlive us do not die of SIGPIPE."""
    os.set_blocking(descriptor, True)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with suppress(OSError):
        children.start(["cat"], helper=True, stdin=descriptor, start_new_session=True, cwd="/", **quiet)
