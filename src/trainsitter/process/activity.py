"""Reads the CPU, I/O and memory counters of a process or thread. A counter that the system lacks reads as zero."""

import os
import re
import time
from typing import NamedTuple

from trainsitter.process import table

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


class Activity(NamedTuple):
    cpu: float = 0.0
    """Seconds of CPU time."""
    read: int = 0
    """Bytes read through system calls, from files, pipes and TLS sockets."""
    written: int = 0
    fetched: int = 0
    """Bytes read from or written to a local disk, including mapped files."""
    resident: int = 0
    wakes: int = 0
    """The number of voluntary context switches."""

    def since(self, earlier: "Activity") -> "Activity":
        """Return how much each counter has grown."""
        return Activity(*(max(0, now - then) for now, then in zip(self, earlier, strict=True)))  # type: ignore[arg-type]


def _field(text: bytes, name: bytes) -> int:
    match = re.search(rb"^" + name + rb":\s*(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def _io_counters(pid: int, file: str) -> tuple[int, int, int]:
    """Return the bytes read, the bytes written, and the bytes that went to or from a disk."""
    text = table.read(pid, file)
    return _field(text, b"rchar"), _field(text, b"wchar"), _field(text, b"read_bytes") + _field(text, b"write_bytes")


def cpu_and_memory(pid: int) -> tuple[float, int]:
    """Return the process's CPU time in seconds and its resident memory in bytes."""
    if not table.HAS_PROC:
        import psutil

        try:
            return sum(psutil.Process(pid).cpu_times()[:2]), psutil.Process(pid).memory_info().rss
        except psutil.Error:
            return 0.0, 0
    fields = table.read(pid, "stat").rpartition(b") ")[2].split()
    if len(fields) <= 21:
        return 0.0, 0
    user_ticks, system_ticks, resident_pages = int(fields[11]), int(fields[12]), int(fields[21])
    return (user_ticks + system_ticks) / _TICKS_PER_SECOND, resident_pages * _PAGE_SIZE


def of_process(pid: int) -> Activity:
    cpu, resident = cpu_and_memory(pid)
    return Activity(cpu, *_io_counters(pid, "io"), resident)


def _scheduled(pid: int, thread: int | str) -> tuple[float, float]:
    """Return the seconds that the thread has run, and those that it has waited for a CPU."""
    fields = table.read(pid, f"task/{thread}/schedstat").split()
    return (int(fields[0]) / 1e9, int(fields[1]) / 1e9) if len(fields) > 1 else (0.0, 0.0)


def waited_for_cpu(pid: int) -> float:
    """Return the seconds for which the process's main thread has been ready to run, and had no CPU."""
    return _scheduled(pid, pid)[1]


def of_thread(pid: int, thread: int) -> Activity:
    cpu, _ = _scheduled(pid, thread)
    wakes = _field(table.read(pid, f"task/{thread}/status"), b"voluntary_ctxt_switches")
    return Activity(cpu, *_io_counters(pid, f"task/{thread}/io"), wakes=wakes)


def _is_runnable(pid: int, thread: str) -> bool:
    return table.read(pid, f"task/{thread}/stat").rpartition(b") ")[2].startswith(b"R")


class UnhinderedClock:
    """Counts the time in which a process could have worked, leaving out what it spent waiting for a CPU."""

    def __init__(self, pid: int) -> None:
        self.seconds = 0.0
        self.active_periods = 0
        """In how many of the periods between two calls any of its threads ran."""
        self._pid = pid
        self._read_at = time.monotonic()
        self._threads = self._read_threads()
        self._was_runnable = _is_runnable(pid, str(pid))

    def _read_threads(self) -> dict[str, tuple[float, float]]:
        try:
            return {thread: _scheduled(self._pid, thread) for thread in os.listdir(f"/proc/{self._pid}/task")}
        except OSError:
            return {}

    def advance(self) -> None:
        """Add the time since the last call."""
        main = str(self._pid)
        before, self._threads = self._threads, self._read_threads()
        earlier, self._read_at = self._read_at, time.monotonic()
        was_runnable, self._was_runnable = self._was_runnable, _is_runnable(self._pid, main)
        spent = {
            thread: (ran - before[thread][0], waited - before[thread][1])
            for thread, (ran, waited) in self._threads.items()
            if thread in before and ran
        }
        self.active_periods += any(ran > 0 for ran, _ in spent.values())
        # The kernel counts a wait only once it is over, and may not count one for a cgroup's quota at all.
        if any(ran == 0 and _is_runnable(self._pid, thread) for thread, (ran, _) in spent.items()):
            return  # That thread may hold the GIL, or do the work for which the others wait.
        if was_runnable and self._was_runnable and main in spent:
            self.seconds += spent[main][0]
        else:
            longest_wait = max((waited for _, waited in spent.values()), default=0.0)
            self.seconds += max(0.0, self._read_at - earlier - longest_wait)
