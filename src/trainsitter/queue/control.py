"""Lets any process wake the dispatcher, cancel or pause jobs, and ask why a job waits."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from trainsitter.guard import guard
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.run import Run, now
from trainsitter.model.verdict import make_verdict
from trainsitter.process import children
from trainsitter.process.module_command import module_command
from trainsitter.queue.database import ACTIVE, Queue, is_paused
from trainsitter.store.runs import Store

# The outer shell leaves at once, so the dispatcher is nobody's child. The inner one starts it again if it is killed.
_RESTART_LOOP = '( while "$@"; [ $? -gt 128 ]; do :; done ) &'


def lock_dispatch(queue: Queue) -> int | None:
    """Take the dispatcher's lock, which forked children do not inherit. Return None if it is taken."""
    descriptor = os.open(queue.folder / "dispatcher.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    return descriptor


def _notify_dispatcher(queue: Queue, message: bytes = b".") -> bool:
    """Write to the dispatcher's pipe, and return whether one is listening. An empty message does not wake it."""
    try:
        pipe = os.open(queue.folder / "bell", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(OSError):
        os.write(pipe, message)
    os.close(pipe)
    return True


def has_work(queue: Queue) -> bool:
    """Return whether a job is running or may start, or a sweep's notification is due."""
    runnable = f"SELECT 1 FROM jobs WHERE state IN {ACTIVE} AND (state != 'waiting' OR NOT (paused OR ?)) LIMIT 1"
    notification_due = (
        "SELECT 1 FROM sweeps WHERE untold = 'pause' OR (untold = 'digest' AND NOT EXISTS (SELECT 1 FROM "
        f"jobs WHERE sweep = sweeps.id AND state IN {ACTIVE}))"
    )
    with queue.transaction(writing=False) as db:
        return bool(db.execute(runnable, [is_paused(db)]).fetchone() or db.execute(notification_due).fetchone())


def wake(queue: Queue) -> None:
    """Start a dispatcher if there is work and none is running."""
    if not queue.exists or _notify_dispatcher(queue) or not has_work(queue):
        return
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in ("TRAINSITTER_SUPERVISOR", "TRAINSITTER_PROBE_DIR")
    }
    with suppress(OSError), queue.open_log() as log:
        command = [
            "/bin/sh",
            "-c",
            _RESTART_LOOP,
            "sh",
            *module_command("trainsitter.queue.dispatcher", str(queue.home)),
        ]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        children.wait(children.start(command, helper=True, env=variables, cwd="/", start_new_session=True, **quiet), 5)


def _clear_unfinished_submissions(queue: Queue) -> None:
    """Remove the runs of a submitter that was killed. They would wait for ever, and nobody was told their ids."""
    with queue.transaction(writing=False) as db:
        if not queue.stray_specs(db):
            return
    with queue.transaction() as db:  # a submitter that is still at work holds this lock
        for file in queue.stray_specs(db):
            if file.suffix == ".json" and not db.execute("SELECT 1 FROM jobs WHERE id = ?", [file.stem]).fetchone():
                shutil.rmtree(Store(queue.home).folder(file.stem), ignore_errors=True)
            file.unlink(missing_ok=True)


def wake_if_absent(queue: Queue) -> None:
    """Start the dispatcher again if a reboot or a kill has ended it. Every command that reads the queue calls this."""
    with suppress(TrainsitterError, OSError):
        if queue.exists:
            _clear_unfinished_submissions(queue)
        if not _notify_dispatcher(queue, b""):
            wake(queue)


def record_never_started(queue: Queue, run_id: str, summary: str, cause: str = "cancelled") -> None:
    """Record the end of a job that did not start."""
    store = Store(queue.home)
    queue.forget_spec(run_id)
    outcome: Literal["stopped", "failed"] = "stopped" if cause == "cancelled" else "failed"
    verdict = make_verdict(cause, summary, outcome=outcome, advice=[], retry="no")
    with guard("recording a job that did not start"), suppress(TrainsitterError, OSError):
        if (run := store.get(run_id)).active:
            store.save(msgspec.structs.replace(run, state=outcome, cause=cause, verdict=verdict, ended=now()))


def cancel_waiting(queue: Queue, run_ids: Sequence[str]) -> set[str]:
    """Cancel those of the runs that have not started, and return their ids."""
    cancelled = set()
    if queue.exists:
        with queue.transaction() as db:
            for run_id in run_ids:
                stop = "UPDATE jobs SET state = 'stopped' WHERE id = ? AND state = 'waiting'"
                if db.execute(stop, [run_id]).rowcount:
                    record_never_started(queue, run_id, "cancelled before it started")
                    cancelled.add(run_id)
        wake(queue)
    return cancelled


def cancel_elsewhere(store: Store, run: Run) -> bool:
    """Cancel a run that waits in the queue of another host, which may be gone for good. Return whether it did wait."""
    if run.state != "waiting" or run.supervisor is not None or run.host == os.uname().nodename:
        return False
    store.request(run.id, "cancel")  # in case it is starting just now
    record_never_started(Queue(store.home, run.host), run.id, "cancelled before it started")
    return True


def stop_waiting_for(store: Store, run_ids: Sequence[str]) -> None:
    """Drop the dependencies on those of the runs that succeeded.

    Call it before removing them, which loses that fact.
    """
    for queue in (Queue(store.home, file.parent.name) for file in store.home.glob("queue/*/queue.db")):
        with suppress(TrainsitterError), queue.transaction() as db:
            rows = db.execute("SELECT id, after FROM jobs WHERE state = 'waiting' AND after != ''").fetchall()
            awaited = {other for row in rows for other in row["after"].split()}.intersection(run_ids)
            succeeded = {run.id for run in store.get_many(awaited) if run.state == "succeeded"}
            left = [(" ".join(set(row["after"].split()) - succeeded), row["id"]) for row in rows if succeeded]
            db.executemany("UPDATE jobs SET after = ? WHERE id = ?", left)


def set_paused(queue: Queue, run_ids: Sequence[str] | None, paused: bool) -> int:
    """Pause or resume these runs, or the whole queue for None. Return the number of waiting jobs concerned."""
    with queue.transaction() as db:
        waiting = {row["id"]: row["sweep"] for row in db.execute("SELECT id, sweep FROM jobs WHERE state = 'waiting'")}
        chosen = list(waiting) if run_ids is None else [run_id for run_id in run_ids if run_id in waiting]
        if run_ids is None and paused:
            db.execute("INSERT OR IGNORE INTO switches VALUES ('paused')")
        elif run_ids is None:
            db.execute("DELETE FROM switches WHERE name = 'paused'")
        if run_ids is not None or not paused:
            db.executemany("UPDATE jobs SET paused = ? WHERE id = ?", [(paused, run_id) for run_id in chosen])
        if not paused:
            resume_sweep = (
                "UPDATE sweeps SET forgiven_cause = streak_cause, paused_for = NULL, streak = 0 WHERE id = ? "
                "AND paused_for IS NOT NULL"
            )
            db.executemany(resume_sweep, [(sweep,) for sweep in {waiting[run_id] for run_id in chosen}])
    wake(queue)
    return len(chosen)


def explain_waits(queue: Queue, runs: Sequence[Run]) -> None:
    """Fill in `waiting_for` on each of the runs that waits in this queue."""
    waiting = {run.id: run for run in runs if run.state == "waiting" and run.supervisor is None}
    if not waiting or not queue.exists:
        return
    reasons = read_optional(queue.folder / "reasons.json", dict[str, str]) or {}
    with queue.transaction(writing=False) as db:
        queue_is_paused = is_paused(db)
        query = (
            "SELECT jobs.id, state, paused, paused_for FROM jobs LEFT JOIN sweeps ON sweep = sweeps.id WHERE "
            f"state IN {ACTIVE}"
        )
        for run_id, state, paused, paused_for in db.execute(query):
            if (run := waiting.get(run_id)) is None:
                continue
            if state == "waiting" and (paused or queue_is_paused):
                why = f" ({paused_for})" if paused_for else ""
                run.waiting_for = f"`trainsitter resume`: it is paused{why}"
            else:
                run.waiting_for = reasons.get(run_id, "its turn")


def paused_sweeps(queue: Queue) -> set[str]:
    """Return the ids of the sweeps that were paused because their jobs kept failing."""
    if not queue.exists:
        return set()
    with queue.transaction(writing=False) as db:
        return {row["id"] for row in db.execute("SELECT id FROM sweeps WHERE paused_for IS NOT NULL")}


def can_progress(queue: Queue, active: list[Run]) -> bool:
    """Return whether any of the runs can end without the user, as those that wait in a paused sweep cannot."""
    if not active:
        return False
    paused = paused_sweeps(queue)
    return any(run.state != "waiting" or run.sweep not in paused for run in active)
