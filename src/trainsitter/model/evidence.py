"""The events that sources of evidence report. An event states what was seen, and blames nobody.

Nodes send these to each other, so fields and tags are only ever added.
"""

from enum import IntEnum

import msgspec

from trainsitter.model.causes import STOPS, Retry
from trainsitter.model.collectives import RankRecord
from trainsitter.model.verdict import Citation, ExceptionInfo, Location, Phase

# These stand in for a package's name, for the standard library and for the code that comes with a model.
PYTHON, HUB_CODE = "python", "transformers_modules"


class Role(IntEnum):
    """How much a failure explains. A node's report stores the number as its `weight`."""

    HINT = 0
    """A warning proves no failure, but may explain one."""
    WRAPPER = 1
    """Something failed, and this says no more than that."""
    ECHO = 2
    """A process reacted to the loss of another."""
    SILENT = 3
    """A process ended badly without saying why."""
    SYMPTOM = 4
    """This is a real failure, which often has a more exact cause elsewhere."""
    CAUSE = 5


class Who(msgspec.Struct, frozen=True, omit_defaults=True):
    """The process that an event is about, as far as it is known."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    task: int | None = None
    local: int | None = None
    rank_is_guessed: bool = False
    actor: str | None = None
    """The class of a Ray actor. It is empty for a worker that runs plain tasks."""


class When(msgspec.Struct, frozen=True, omit_defaults=True):
    source: int = 0
    """The index of the log that holds the event."""
    line: int = 0
    advances: int = 0
    """How often training had advanced in that log by then."""
    unbuffered_advances: int = 0
    """How many of those came from a bar or a logger. Unlike `print`, these are written as they happen."""
    clock: float | None = None
    """The timestamp of the line, in seconds."""
    observed: int | None = None
    """When the probe or the supervisor saw the event, in nanoseconds since the epoch."""

    def precedes(self, other: "When") -> bool | None:
        """Return whether this came first, or None if nothing orders the two."""
        if self.observed and other.observed:
            return self.observed < other.observed
        if self.source == other.source:
            return self.line < other.line
        if self.clock and other.clock and abs(self.clock - other.clock) >= 1:
            return self.clock < other.clock
        return None

    def seconds_before(self, other: "When") -> float:
        """Return how much earlier this was by a clock, or 0 if the two share none."""
        if self.observed and other.observed:
            return (other.observed - self.observed) / 1e9
        return other.clock - self.clock if self.clock and other.clock else 0


class Wording(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the words of a failure mean, according to the rule that knows them or to its source."""

    rule: str | None = None
    priority: int = 0
    summary: str | None = None
    advice: str | None = None
    retry: Retry | None = None
    accused_rank: int | None = None
    lost_host: str | None = None
    needs_no_peer: bool = False
    """The writer can fail so by itself, although the cause is otherwise about other ranks."""


class Frame(msgspec.Struct, frozen=True, array_like=True):
    package: str | None
    """This is None for the user's own code."""
    function: str
    passes_on: bool = False
    """It only passes a call or a look-up on, so an error in it is that of its caller."""


class _Event(msgspec.Struct, frozen=True, kw_only=True, eq=False, omit_defaults=True, tag=True):
    who: Who = Who()
    when: When = When()
    citations: tuple[Citation, ...] = ()


class Failure(_Event, frozen=True, kw_only=True):
    """An exception, a line that a rule knows, the bad end of a process, or a request to stop."""

    role: Role
    cause: str
    wording: Wording = Wording()
    exception: ExceptionInfo | None = None
    location: Location | None = None
    status: int | None = None
    """For the end of a process, its exit code or minus its signal."""
    fatal: bool = False
    """It ended its process."""
    script: str | None = None
    """For an exception that nothing caught, the file of its outermost frame."""
    in_collective: bool = False
    """It was raised at a line that waits for other ranks."""
    in_background: bool = False
    """It happened in a helper thread or process, which a job can outlive."""
    thread: str | None = None
    handled: bool = False
    """Words near it say that the job went on."""
    ended_first: bool = False
    """The launcher says that this process was the first to end."""
    quoted: bool = False
    """A launcher or a parent process repeats it."""
    copies: int = 1
    """How many processes printed it, where their lines cannot be told apart."""
    from_kernel: bool = False
    stop_request: bool = False
    """The supervisor stopped the job, or was told to."""
    doubtful: bool = False
    frames: tuple[Frame, ...] = ()
    """The outermost comes first."""
    mismatched: tuple[str, ...] = ()
    """A package that asked for a name or an argument, and then the one that did not have it, if that is known."""

    @property
    def kind(self) -> tuple[object, ...]:
        """A value that is equal for the same failure on different ranks."""
        exception_name = self.exception.type.rpartition(".")[2] if self.exception else None
        return self.cause, exception_name, self.status

    @property
    def is_unrecognised(self) -> bool:
        """Whether it is an exception that no rule knows."""
        return self.wording.rule is None and self.exception is not None

    @property
    def ended_its_process(self) -> bool:
        return self.fatal and not self.in_background

    @property
    def is_stop(self) -> bool:
        """Whether it ended the job from outside."""
        is_over_a_lost_node = self.stop_request and self.cause == "node_failure"
        return is_over_a_lost_node or (self.cause in STOPS and self.role >= Role.SILENT)

    @property
    def is_complaint(self) -> bool:
        """Whether it is about another process: a time-out, a mismatch or a lost peer."""
        return self.cause in ("hang", "desync") or (self.role == Role.ECHO and self.status is None)


class Exit(_Event, frozen=True, kw_only=True):
    """A rank ended while others may still have needed it."""

    clean: bool = True
    location: Location | None = None


class PeerLoss(_Event, frozen=True):
    """Another process saw this one disappear."""


class CollectiveCount(_Event, frozen=True, kw_only=True):
    """How many collectives a rank had started in one process group, and how many had finished if that is known."""

    group: str
    enqueued: int
    completed: int | None = None
    description: str = ""


class Recorded(_Event, frozen=True, kw_only=True):
    """Flight Recorder's record of one rank."""

    record: RankRecord


class CollectiveCall(_Event, frozen=True, kw_only=True):
    """The collective that a rank was in when the job failed."""

    sequence: int | None
    call: str


class StackDetails(msgspec.Struct, frozen=True, kw_only=True):
    """Describes the process at the end of a rank's wait: the rank itself, or a child that it waits for."""

    subject: str
    """The process in words, such as "rank 2" or "a DataLoader worker (pid 7) of rank 2"."""
    activity: str
    """What it does in words, such as "stuck in load, data.py:8"."""
    pid: int
    state: str
    """The kernel's letter for its state."""
    busy: bool = False
    notes: tuple[str, ...] = ()
    pending: Failure | None = None
    """An exception that it is still cleaning up after, or that ended a thread which it waits for."""


class Position(_Event, frozen=True, kw_only=True):
    """Where a process's main thread was."""

    location: Location | None
    waits_for_peers: bool
    """The line needs other ranks. With NCCL, any line that needs a result from the GPU does."""
    in_collective: bool
    """The innermost frame is that of a collective."""
    stack: StackDetails | None = None
    """This is set if the stack was taken because the job stood still."""
    frames: tuple[Frame, ...] = ()
    """These are kept only for a process that does not wait for its peers."""


class Stall(_Event, frozen=True):
    """The job stood still, and every process's stack was taken."""


class Finish(_Event, frozen=True):
    """The log shows that training reached its end."""


class LastLine(_Event, frozen=True):
    """The last line of a log."""


class BadLoss(_Event, frozen=True, kw_only=True):
    """The last reports of the training loss were NaN or infinite."""

    reports: int
    first_step: int | None = None


class CommandEnd(_Event, frozen=True, kw_only=True):
    """The supervised command ended. It has no status if it was still running."""

    status: int | None


class GpuFault(_Event, frozen=True, kw_only=True):
    """The driver reported a fault after which a GPU needs a reset."""

    used: bool
    """This is false if the job could see the card, but nothing shows that it used it."""


class LostNode(_Event, frozen=True):
    """A node's supervisor gives no sign of life."""


class SchedulerState(_Event, frozen=True, kw_only=True):
    state: str
    cause: str | None
    """The cause that the state stands for: "none" for a job that completed, and None for one that has not ended."""
    exit_code: int | None = None


class Members(_Event, frozen=True, kw_only=True):
    """The ranks that are known to exist."""

    world: int = 0
    ranks: tuple[Who, ...] = ()
    is_node: bool = False
    """These are the ranks of one node of several, whose supervisor reported them."""


class Setup(_Event, frozen=True, kw_only=True):
    """What one log, or the supervisor, shows of how the job is set up. It is placed at the end of the log."""

    frameworks: dict[str, str | None] = {}
    """The version of each framework that shows, where it is stated."""
    in_charge: tuple[str, ...] = ()
    """The frameworks whose settings govern the job."""
    versions: dict[str, str] = {}
    """The versions of installed packages, whether or not the job uses them."""
    settings: dict[str, str] = {}
    signs: dict[str, dict[str, str]] = {}
    """The handbook's signs that were seen, each with the values in its line."""
    step: int | None = None


class Activity(_Event, frozen=True, kw_only=True):
    """The job began something other than a training step."""

    name: str
    phase: Phase


class Remark(_Event, frozen=True, kw_only=True):
    """A warning that a source passes on to the verdict."""

    text: str


Event = (
    Failure
    | Exit
    | PeerLoss
    | CollectiveCount
    | Recorded
    | CollectiveCall
    | Position
    | Stall
    | Finish
    | LastLine
    | BadLoss
    | CommandEnd
    | GpuFault
    | LostNode
    | SchedulerState
    | Members
    | Setup
    | Activity
    | Remark
)
