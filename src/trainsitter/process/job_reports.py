"""Reads what the job reports through `progress` and `phase`, and answers its `should_stop`."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from trainsitter.job_api import SLOT_SIZE
from trainsitter.model.json_decoding import decode_optional
from trainsitter.process import table

_LARGEST_FILE = 1 << 20


class Phase(msgspec.Struct):
    name: str
    timeout: float | None = None
    extends_timeout: bool = msgspec.field(default=True, name="patient")
    """False for a phase that is only a label."""


class Report(msgspec.Struct):
    serial: int
    time: float
    rank: int | None = None
    phase: Phase | None = None
    progress: bool = False
    step: int | None = None
    total: int | None = None
    metrics: dict[str, str] = {}
    checkpoint: str | None = None
    yielded: bool = False
    """The job has cut training short because it was asked to."""
    source: Literal["api", "trainer", "logger"] = "api"
    """The probe copies what the job gives its trainer, or a logger such as TensorBoard."""
    counts_calls: bool = False
    """The step only counts calls in this process, so no checkpoint restores it."""


class JobReports:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.checkpoint: str | None = None
        self.yielded = False
        self._read_up_to: dict[int, int] = {}
        self._copies_read: dict[int, int] = {}
        self._phases: dict[int, Phase | None] = {}

    def _pids(self, suffix: str) -> list[int]:
        with suppress(OSError):
            names = (name.removesuffix(suffix) for name in os.listdir(self._scratch) if name.endswith(suffix))
            return [int(name) for name in names if name.isdecimal()]
        return []

    def take(self) -> list[Report]:
        """Return the reports that have not been read yet, oldest first."""
        reports = sorted(self._new_reports(), key=lambda report: report.time)
        for report in reports:
            self.checkpoint = report.checkpoint or self.checkpoint
            self.yielded |= report.yielded
        return reports

    def _new_reports(self) -> list[Report]:
        reports: list[Report] = []
        for pid in self._pids(".reports"):
            file = self._scratch / f"{pid}.reports"
            alive = table.is_alive(pid, None)
            with suppress(OSError):
                if pid not in self._read_up_to or time.time() - file.stat().st_mtime < 60:
                    reports += self._read(pid, self._ring(file) + self._full_rings(pid))
                if not alive:
                    self._read_up_to.pop(pid, None)
                    self._phases.pop(pid, None)
                    file.unlink()
        for pid in self._pids(".numbers"):
            with suppress(OSError):
                reports += self._read_copies(pid)
        return reports

    def _read_copies(self, pid: int) -> list[Report]:
        """Return the new lines of the probe's file, and remove it when it is large or its process has ended."""
        path = self._scratch / f"{pid}.numbers"
        start = self._copies_read.pop(pid, 0)
        with path.open("rb") as file:
            if is_done := start > _LARGEST_FILE or not table.is_alive(pid, None):
                path.unlink()
            file.seek(start)
            lines, newline, _ = file.read().rpartition(b"\n")
        if not is_done:
            self._copies_read[pid] = start + len(lines + newline)
        reports = []
        for line in lines.splitlines():
            if report := decode_optional(line, Report):
                report.time /= 1e9
                reports.append(report)
        return reports

    @staticmethod
    def _ring(file: Path) -> bytes:
        with suppress(FileNotFoundError):  # it has just been set aside
            return file.read_bytes()
        return b""

    def _full_rings(self, pid: int) -> bytes:
        rings = []
        for file in self._scratch.glob(f"{pid}.*.full"):
            rings.append(file.read_bytes())
            file.unlink()
        return b"".join(rings)

    def _read(self, pid: int, data: bytes) -> list[Report]:
        by_serial = {}
        for start in range(0, len(data), SLOT_SIZE):
            # A slot does not decode if it was never written, or is being written.
            report = decode_optional(data[start : start + SLOT_SIZE].rstrip(), Report)
            if report and report.serial > self._read_up_to.get(pid, 0):
                by_serial[report.serial] = report
        reports = [by_serial[serial] for serial in sorted(by_serial)]
        if latest := max(reports, key=lambda report: report.serial, default=None):
            self._read_up_to[pid] = latest.serial
            self._phases[pid] = latest.phase
        return reports

    def _open_phases(self) -> list[Phase | None]:
        return list(self._phases.values())

    @property
    def phase(self) -> Phase | None:
        """The open phase that allows the longest pause."""
        phases = filter(None, self._open_phases())
        return max(phases, key=lambda phase: (phase.extends_timeout, phase.timeout or float("inf")), default=None)

    def listeners(self) -> list[int]:
        """Return the living processes that have called `should_stop`."""
        return [pid for pid in self._pids(".listens") if table.is_alive(pid, None)]

    def ask_to_stop(self, number: int) -> bool:
        """Make `should_stop` true. Return whether the job heeds that, and is better off without the signal for now."""
        with suppress(OSError):
            (self._scratch / "stop").touch()
            return self.heeds(number)
        return False

    def heeds(self, number: int) -> bool:
        """Return whether `should_stop` can stand in for this signal."""
        with suppress(OSError):
            listeners = self.listeners()
            wants_delay = any((self._scratch / f"{pid}.listens").read_text() for pid in listeners)
            handled = any(table.catches(pid, number) for pid in listeners)
            return bool(listeners) and (not handled or (wants_delay and number == signal.SIGTERM))
        return False
