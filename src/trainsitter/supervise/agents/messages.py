"""What a supervisor and its agents tell each other, through one file each in a shared folder.

A file is overwritten in place and opened anew for each read. NFS shows such a change at once, whereas it may go on
showing a file that was replaced by a rename. The checksum of the compression tells a half-written file.
"""

import os
import zlib
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from trainsitter.model.attempt_record import GpuEvent, OomKill, Process
from trainsitter.model.collectives import RankRecord
from trainsitter.model.job_snapshot import JobSnapshot
from trainsitter.model.json_decoding import decode_optional
from trainsitter.model.samples import Window
from trainsitter.process.job_reports import Phase, Report

T = TypeVar("T")
REQUESTS = "requests"
STATE_SUFFIX = ".node"
WRITE_INTERVAL = 1.0
Topic = Literal["stacks", "records", "stall", "last stacks"]


class Question(msgspec.Struct):
    serial: int
    topic: Topic


class Watch(msgspec.Struct):
    """Progress is overdue, so agents look for other signs of work."""

    serial: int
    window: float


class Requests(msgspec.Struct, kw_only=True):
    time: int = 0
    watch: Watch | None = None
    question: Question | None = None
    is_hung: bool = False
    has_failed: bool = False
    """A rank has failed on some node."""
    should_stop: bool = False


class Stillness(msgspec.Struct):
    """An agent's finding under one `Watch`."""

    serial: int
    movements: int = 0
    """How often it has seen work."""
    is_still: bool = False
    waits_for_a_person: bool = False


class Answer(msgspec.Struct):
    serial: int
    snapshot: JobSnapshot | None
    """None if the node was asked for its stall, and works after all."""


class NodeState(msgspec.Struct, kw_only=True):
    """All that an agent knows. Times are by its own clock."""

    host: str
    machine: str
    """The scope in which its pids are valid."""
    time: int
    least_offset: int | None = None
    """The supervisor's clock is ahead of the agent's by at least this many nanoseconds."""
    step_nodes: str = ""
    """Slurm's list of the nodes of this step."""
    has_ended: bool = False
    processes: list[Process] = []
    oom_kills: list[OomKill] = []
    gpu_events: list[GpuEvent] = []
    records: list[RankRecord] = []
    warnings: list[tuple[str, str | None]] = []
    """Each with the cause that it may lead to."""
    resources: dict[str, float] = {}
    reports: list[tuple[int, Report]] = []
    """The latest, numbered, so that a reader which misses one state loses none."""
    windows: list[tuple[int, Window]] = []
    paused_seconds: float = 0.0
    phase: Phase | None = None
    has_listeners: bool = False
    catches_sigterm: bool = False
    heeded_signals: list[int] = []
    """Those for which `should_stop` can stand in."""
    stillness: Stillness | None = None
    answer: Answer | None = None


def host_of(file_name: str) -> str:
    """An agent's file is named HOST-RANDOM.node."""
    return file_name.rpartition("-")[0]


def write_message(path: Path, message: msgspec.Struct) -> None:
    data = zlib.compress(msgspec.json.encode(message), 1)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
        file.truncate()


def read_message(path: Path, kind: type[T]) -> T | None:
    """Return None if the file is missing or is being written."""
    try:
        return decode_optional(zlib.decompress(path.read_bytes()), kind)
    except (OSError, zlib.error):
        return None
