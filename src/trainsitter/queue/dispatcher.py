"""Starts waiting jobs as resources come free, and exits when there are none. It may be killed at any moment.

It has one thread, and forks each supervisor with all its imports loaded, which keeps the gap between jobs short.
"""

import os
import select
import signal
import sqlite3
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import msgspec

from trainsitter import config
from trainsitter.guard import guard
from trainsitter.hardware.allocation import Allocation, Allocator, Refusal
from trainsitter.model.errors import Damaged, TrainsitterError
from trainsitter.model.requirements import Requirements
from trainsitter.model.run import Run
from trainsitter.notify import lost_runs
from trainsitter.process import activity, table, tree
from trainsitter.queue import control, slurm, worker
from trainsitter.queue.database import ACTIVE, Queue, is_paused
from trainsitter.store.faults import FaultHistory
from trainsitter.store.files import write_atomically
from trainsitter.store.runs import Store

_IDLE_TIMEOUT = 1.0
_LOST_RUNS_CHILD = "/lost"  # the name of the child that notifies of lost runs, which no run or sweep can have
_PAUSE_AFTER_ERROR = 2.0
# A sweep is paused when this many jobs in a row fail with the same cause, each within this many seconds.
_FAILURES_TO_PAUSE = 3
_EARLY_FAILURE_SECONDS = 120.0


def _detach_from_dispatcher(descriptors_to_keep: Sequence[int]) -> None:
    """Give a forked child its own session, name and signal handling, and close what it inherited."""
    os.setsid()
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("trainsitter")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for low, high in pairwise([2, *sorted(descriptors_to_keep), 1 << 16]):
        os.closerange(low + 1, high)
    devnull = os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, 1)
    os.dup2(devnull, 2)
    os.close(devnull)


def _fork(queue: Queue, descriptors_to_keep: Sequence[int], action: Callable[[], object]) -> int:
    """Run `action` in a child process, and return its pid."""
    if pid := os.fork():
        return pid
    try:
        with guard("running a child of the dispatcher") as child:
            _detach_from_dispatcher(descriptors_to_keep)
            action()
        if child.error is not None:
            queue.log("".join(traceback.format_exception(child.error)))
            time.sleep(_PAUSE_AFTER_ERROR)  # or it would be forked again at once
    finally:
        os._exit(0)


class Dispatcher:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._store = Store(queue.home, queue.log)
        self._allocator = Allocator(config.load().leases, queue.folder, FaultHistory(queue.home).suspect_cards)
        self._children: dict[str, int] = {}
        """The pid of each child, by the id of its run or sweep. A new child has not claimed its job yet."""
        self._pidfds: dict[int, int] = {}
        self._decoded_requirements: dict[str, Requirements] = {}
        self._reasons: dict[str, str] = {}
        """What each job waits for, by its id."""
        self._written_reasons: dict[str, str] = {}
        self._slurm_jobs: dict[str, str] | None = None
        """The jobs that Slurm still has, or None if it did not answer or was not asked in this step."""
        self._polled_slurm_at = 0.0
        self._written_at = 0.0
        self._started_at = time.monotonic()

    def _requirements(self, row: sqlite3.Row) -> Requirements:
        if row["need"] not in self._decoded_requirements:
            self._decoded_requirements[row["need"]] = msgspec.json.decode(row["need"], type=Requirements)
        return self._decoded_requirements[row["need"]]

    def _read_run(self, run_id: str) -> Run | None:
        try:
            return self._store.get(run_id)
        except TrainsitterError as error:
            self._store.report_skipped(run_id, str(error))
            return None

    def _reap(self) -> None:
        for name, pid in list(self._children.items()):
            if os.waitpid(pid, os.WNOHANG)[0]:
                del self._children[name]

    def _has_ended(self, row: sqlite3.Row) -> bool:
        if row["slurm_id"]:
            return self._slurm_jobs is not None and row["slurm_id"] not in self._slurm_jobs
        if row["machine"] != table.machine() or not table.is_alive(row["pid"], row["pid_started"]):
            return True
        self._watch_for_exit(row["pid"])
        return False

    def _watch_for_exit(self, pid: int) -> None:
        with suppress(OSError, AttributeError):
            self._pidfds[pid] = self._pidfds.get(pid) or os.pidfd_open(pid)

    def _poll_slurm(self, rows: list[sqlite3.Row]) -> None:
        """Ask Slurm about our jobs: every 2 seconds at first, and in the end every 30."""
        self._slurm_jobs = None
        slurm_ids = {row["id"]: row["slurm_id"] for row in rows if row["slurm_id"]}
        interval = min(2 + (time.monotonic() - self._started_at) / 20, 30)
        if not slurm_ids or time.monotonic() - self._polled_slurm_at <= interval:
            return
        self._slurm_jobs = slurm.pending_reasons(list(slurm_ids.values()))
        self._polled_slurm_at = time.monotonic()
        reasons = self._slurm_jobs or {}
        self._reasons |= {run_id: reasons.get(slurm_id, "Slurm") for run_id, slurm_id in slurm_ids.items()}

    def _record_end(self, db: sqlite3.Connection, row: sqlite3.Row) -> None:
        """Update a job whose process has ended, or that Slurm no longer has."""
        run = self._read_run(row["id"])
        if run is not None and run.state == "waiting" and row["state"] == "running" and self._queue.has_spec(run.id):
            db.execute("UPDATE jobs SET state = 'waiting' WHERE id = ?", [run.id])  # its worker died before it began
            return
        self._queue.forget_spec(row["id"])
        if run is not None and run.state == "waiting" and row["state"] == "slurm":
            ended = f"Slurm job {row['slurm_id']} ended before it could run; see slurm.err"
            control.record_never_started(
                self._queue, run.id, ended if row["slurm_id"] else "it was never handed to Slurm"
            )
            run = self._read_run(run.id)
        elif run is not None and run.active:
            self._store.save(run := msgspec.structs.replace(run, state="lost"))
        db.execute("UPDATE jobs SET state = ? WHERE id = ?", (run.state if run else "lost", row["id"]))
        if row["sweep"] and run is not None and run.state in ("succeeded", "failed"):
            self._count_failure_streak(db, row["sweep"], run)

    def _count_failure_streak(self, db: sqlite3.Connection, sweep_id: str, run: Run) -> None:
        """Count a finished run in its sweep's streak of early failures, and pause the sweep if that is long enough."""
        sweep = db.execute("SELECT * FROM sweeps WHERE id = ?", [sweep_id]).fetchone()
        failed_early = run.state == "failed" and (run.seconds or 0) < _EARLY_FAILURE_SECONDS
        cause = run.cause if failed_early else None
        if cause is None:
            streak = 0
        elif cause == sweep["streak_cause"]:
            streak = sweep["streak"] + 1
        else:
            streak = 1
        db.execute(
            "UPDATE sweeps SET streak = ?, streak_cause = ? WHERE id = ? AND paused_for IS NULL",
            (streak, cause, sweep_id),
        )
        if (
            streak < _FAILURES_TO_PAUSE
            or sweep["paused_for"]
            or cause == sweep["forgiven_cause"]
            or run.verdict is None
        ):
            return
        if db.execute("UPDATE jobs SET paused = 1 WHERE sweep = ? AND state = 'waiting'", [sweep_id]).rowcount:
            reason = f"{streak} jobs in a row failed: {run.verdict.summary}"
            db.execute(
                "UPDATE sweeps SET paused_for = ?, untold = replace(untold, 'digest', 'pause') WHERE id = ?",
                (reason, sweep_id),
            )

    def _state(self, run_id: str) -> str:
        try:
            return self._store.get(run_id).state
        except Damaged:  # or removed
            return "gone"
        except TrainsitterError:  # the disk may answer next time
            return "running"

    def _cancel_for_dependency(self, row: sqlite3.Row, reason: str) -> None:
        run_id = row["id"]
        spec = None
        with suppress(TrainsitterError):
            spec = self._queue.spec(run_id)
        with self._queue.transaction() as db:
            stop = "UPDATE jobs SET state = 'stopped' WHERE id = ? AND state = 'waiting' AND after = ?"
            if not db.execute(stop, [run_id, row["after"]]).rowcount:
                return
            control.record_never_started(self._queue, run_id, reason)
        if spec is not None and not spec.muted:
            self._start_child(run_id, [], partial(worker.notify_never_started, self._queue, run_id, spec))

    def _start_child(self, name: str, descriptors_to_keep: Sequence[int], action: Callable[[], object]) -> None:
        self._children[name] = _fork(self._queue, descriptors_to_keep, action)
        self._watch_for_exit(self._children[name])

    def _unmet_dependency(self, row: sqlite3.Row, states: dict[str, str]) -> str | None:
        """Return what the job still waits for, if anything. A job whose dependency did not succeed is cancelled.

        `states` caches the state of each run that was read.
        """
        for other in row["after"].split():
            if other not in states:
                states[other] = self._state(other)
            if states[other] in ("waiting", "running"):
                return f"run {other} to succeed"
            if states[other] != "succeeded":
                self._cancel_for_dependency(row, f"not started, since run {other} did not succeed")
                return "nothing"
        return None

    def _reserved_memory(self, rows: list[sqlite3.Row]) -> int:
        """Return the memory that running jobs have declared but do not use yet."""
        declaring = [
            row for row in rows if self._requirements(row).memory and (row["pid"] or row["id"] in self._children)
        ]
        if not declaring:
            return 0
        entries = [entry for pid in table.pids() if (entry := table.entry(pid))]
        reserved = 0
        for row in declaring:
            below = tree.descendants([entry for entry in entries if entry.parent == row["pid"]], entries)
            reserved += max(1, self._requirements(row).memory - sum(activity.cpu_and_memory(pid)[1] for pid in below))
        return reserved

    def _allocate(self, row: sqlite3.Row, claimed: set[str], reserved: int) -> Allocation | Refusal:
        try:
            return self._allocator.take(self._requirements(row), row["id"], claimed, reserved)
        except (TrainsitterError, OSError) as error:
            return Refusal(f"a remedy: {error}")

    def _has_uncounted_failure(self, sweep: str, rows: list[sqlite3.Row]) -> bool:
        """Return whether a job of the sweep has failed but is not counted yet.

        A job releases its resources a moment before its supervisor exits, and its failure may pause the sweep.
        """
        running = (self._read_run(row["id"]) for row in rows if row["state"] == "running" and row["sweep"] == sweep)
        return any(run is not None and run.state == "failed" for run in running)

    def _start_what_fits(self, rows: list[sqlite3.Row]) -> None:
        waiting = [
            row for row in rows if row["state"] == "waiting" and not row["paused"] and row["id"] not in self._children
        ]
        if any(self._requirements(row).gpus for row in waiting):
            with suppress(TrainsitterError, OSError):  # `_allocate` reports the same error
                self._allocator.sample(1)
        claimed: set[str] = set()
        refused: dict[str, str] = {}
        states: dict[str, str] = {}
        reserved = self._reserved_memory(rows) if waiting else 0
        for row in waiting:
            if reason := self._unmet_dependency(row, states) or refused.get(row["need"]):
                self._reasons[row["id"]] = reason
            elif isinstance(result := self._allocate(row, claimed, reserved), Refusal):
                self._reasons[row["id"]] = refused[row["need"]] = result.reason
                claimed |= result.claims
            elif row["sweep"] and self._has_uncounted_failure(row["sweep"], rows):
                result.release()
                return
            else:
                self._start_child(row["id"], result.descriptors, partial(worker.work, self._queue, row["id"], result))
                result.release()
                reserved += result.need.memory

    def _send_digest(self, sweep: sqlite3.Row) -> None:
        """Send the sweep's due notification, of its pause or of its end. This runs in a child."""
        from trainsitter.notify.targets import usable_targets
        from trainsitter.queue import digest

        with self._queue.transaction(writing=False) as db:
            (tries,) = db.execute("SELECT count(*) FROM jobs WHERE sweep = ?", [sweep["id"]]).fetchone()
        is_pause = sweep["untold"] == "pause"
        with guard("sending a sweep's digest") as sending:
            settings = worker.adopt_for_notifying(self._queue, self._queue.spec(sweep["id"]))
            runs = list(filter(None, map(self._read_run, self._store.sweep(sweep["id"]))))
            key = f"{sweep['id']}.{sweep['untold']}{sweep['streak_cause'] if is_pause else ''}{tries}"
            targets = usable_targets(settings.notify, self._queue.log)
            digest.send(runs, settings, targets, key, paused_for=sweep["paused_for"] if is_pause else None)
        if sending.error is not None:
            self._queue.log("".join(traceback.format_exception(sending.error)))
        with self._queue.transaction() as db:
            db.execute("UPDATE sweeps SET untold = ? WHERE id = ?", ("digest" if is_pause else None, sweep["id"]))
        if not is_pause:
            self._queue.forget_spec(sweep["id"])

    def _send_due_digests(self, sweeps: list[sqlite3.Row], rows: list[sqlite3.Row]) -> None:
        unfinished = {row["sweep"] for row in rows}
        for sweep in sweeps:
            if sweep["id"] not in self._children and (sweep["untold"] == "pause" or sweep["id"] not in unfinished):
                self._start_child(sweep["id"], [], partial(self._send_digest, sweep))

    def _read_queue(self) -> tuple[list[sqlite3.Row], list[sqlite3.Row], bool]:
        """Return the active jobs in the order of starting, the sweeps with a notification to come, and `is_paused`."""
        with self._queue.transaction(writing=False) as db:
            rows = db.execute(f"SELECT * FROM jobs WHERE state IN {ACTIVE} ORDER BY priority DESC, number").fetchall()
            sweeps = db.execute("SELECT * FROM sweeps WHERE untold IS NOT NULL").fetchall()
            return rows, sweeps, is_paused(db)

    def _publish_reasons(self, rows: list[sqlite3.Row]) -> None:
        """Write why each job waits, for `ls` to show. The more jobs there are, the less often that is done."""
        self._reasons = {row["id"]: self._reasons[row["id"]] for row in rows if row["id"] in self._reasons}
        if self._reasons != self._written_reasons and time.monotonic() - self._written_at > len(self._reasons) / 1000:
            write_atomically(self._queue.folder / "reasons.json", msgspec.json.encode(self._reasons))
            self._written_reasons = dict(self._reasons)
            self._written_at = time.monotonic()

    def _step(self) -> bool:
        """Record the jobs that ended, start those that fit and send due digests. Return whether there is more to do."""
        self._reap()
        rows, sweeps, queue_is_paused = self._read_queue()
        self._poll_slurm(rows)
        if ended := [row for row in rows if row["state"] != "waiting" and self._has_ended(row)]:
            with self._queue.transaction() as db:
                for row in ended:
                    self._record_end(db, row)
            if _LOST_RUNS_CHILD not in self._children and any(self._state(row["id"]) == "lost" for row in ended):
                self._start_child(_LOST_RUNS_CHILD, [], partial(lost_runs.notify_owners, self._queue.home))
            rows, sweeps, queue_is_paused = self._read_queue()
        if not queue_is_paused:
            self._start_what_fits(rows)
        self._send_due_digests(sweeps, rows)
        self._publish_reasons(rows)
        return bool(self._children) or any(
            row["state"] != "waiting" or not (queue_is_paused or row["paused"]) for row in rows
        )

    def _sleep_until_woken(self, wake_pipe: int) -> None:
        """Wait until the pipe is written to or a job ends, but for little more than a second."""
        poller = select.poll()
        for descriptor in (wake_pipe, *self._pidfds.values()):
            poller.register(descriptor, select.POLLIN)
        seconds = 1 + len(self._reasons) / 2000  # a step costs more in a long queue
        ready = {descriptor for descriptor, _ in poller.poll(1000 * seconds)}
        if wake_pipe in ready:
            os.read(wake_pipe, 1 << 16)
        for pid in [pid for pid, descriptor in self._pidfds.items() if descriptor in ready]:
            os.close(self._pidfds.pop(pid))

    def serve(self, wake_pipe: int) -> None:
        last_work = time.monotonic()
        while self._queue.exists:
            try:
                if self._step():
                    last_work = time.monotonic()
                elif time.monotonic() - last_work >= _IDLE_TIMEOUT:
                    break
            except (TrainsitterError, OSError):
                self._queue.log(traceback.format_exc())
                time.sleep(_PAUSE_AFTER_ERROR)
            self._sleep_until_woken(wake_pipe)
        self._allocator.close()


def main() -> None:
    queue = Queue(Path(sys.argv[1]))
    tree.declare_independent()
    # A shell's `&` ignores some of these, and jobs would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    while queue.exists and control.has_work(queue) and (lock := control.lock_dispatch(queue)) is not None:
        with suppress(FileExistsError):
            os.mkfifo(queue.folder / "bell", 0o600)
        wake_pipe = os.open(queue.folder / "bell", os.O_RDWR)
        os.ftruncate(lock, 0)
        os.write(lock, f"{os.getpid()}\n".encode())
        Dispatcher(queue).serve(wake_pipe)
        # The lock goes first, and the loop checks again: a job may have been submitted since our last step.
        os.close(lock)
        os.close(wake_pipe)
