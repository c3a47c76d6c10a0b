"""Implements `wait --for`, which reports the next event of some runs."""

import re
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, get_args

import click
from msgspec.structs import asdict

from trainsitter.cli.brief import brief_json, brief_of, verdict_so_far
from trainsitter.cli.shared import print_bytes, print_text, warn
from trainsitter.model.errors import Damaged, NewerFormat, NoSuchRun, TrainsitterError
from trainsitter.model.events import EventKind, RunEvent
from trainsitter.model.replies import Event
from trainsitter.model.run import Run, now
from trainsitter.queue import control
from trainsitter.queue.database import Queue
from trainsitter.render.style import one_line, wants_colour
from trainsitter.render.verdict import render_verdict
from trainsitter.store.events import Cursor, event_name
from trainsitter.store.runs import Store


class _Pending(NamedTuple):
    run: Run
    name: str
    event: RunEvent


def parse_kinds(values: Sequence[str]) -> set[str]:
    kinds = {word.strip().lower() for value in values for word in value.split(",")} - {""}
    if not kinds or not kinds <= set(get_args(EventKind)):
        message = f"{','.join(values)!r}: choose among hang, warning, retry and end, with commas between them"
        raise click.BadParameter(message, param_hint="--for")
    return kinds


def check_cursor(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        raise click.BadParameter("a name has 1 to 64 letters, digits, dots and dashes", param_hint="--cursor")
    return name


def _end_of(run: Run) -> _Pending:
    event = RunEvent("end", run.ended or now(), run.attempts, verdict_so_far(run).summary)
    return _Pending(run, event_name("end", run.attempts), event)


def followed_runs(store: Store, cursor_name: str) -> list[str]:
    """Return the runs that an earlier call waited for, and whose end it has not reported."""
    cursors = {run_id: Cursor(store.folder(run_id), cursor_name) for run_id in store.ids()}
    runs = store.usable(run_id for run_id, cursor in cursors.items() if cursor.exists)
    return [run.id for run in runs if not cursors[run.id].has_reported(_end_of(run).name)]


class EventWaiter:
    def __init__(self, store: Store, ids: Sequence[str], kinds: Collection[str], cursor_name: str) -> None:
        self._store = store
        self._queue = Queue(store.home)
        self._kinds = kinds
        self._cursor_name = cursor_name
        self._cursors = {run_id: Cursor(store.folder(run_id), cursor_name) for run_id in ids}
        self._runs = {run.id: run for run in store.get_named(ids)}
        self._pending: dict[str, list[_Pending]] = {}
        """Each run's unreported events, oldest first."""
        for run in self._runs.values():
            with suppress(OSError):  # `_report` warns of a home that cannot be written
                self._cursors[run.id].create()
            self._find_events(run)

    def _find_events(self, run: Run) -> None:
        """Call it after reading the run. Events are stored before the state is, so then none is missed at the end."""
        cursor = self._cursors[run.id]
        stored = sorted(cursor.unreported(self._kinds).items(), key=lambda item: item[1].time)
        self._pending[run.id] = [_Pending(run, name, event) for name, event in stored]
        if not run.active and "end" in self._kinds and not cursor.has_reported(_end_of(run).name):
            self._pending[run.id].append(_end_of(run))

    def _read_again(self, run_id: str) -> None:
        try:
            self._runs[run_id] = self._store.get(run_id)
        except TrainsitterError as error:
            self._store.report_skipped(run_id, str(error))
            if isinstance(error, Damaged | NewerFormat):  # after any other error the disk may answer next time
                del self._runs[run_id], self._pending[run_id]
        else:
            self._find_events(self._runs[run_id])

    def wait(self, deadline: float, as_json: bool) -> int:
        """Print the next event, and return the exit code."""
        began = time.monotonic()
        while self._runs:
            active = [run for run in self._runs.values() if run.active]
            if firsts := [events[0] for events in self._pending.values() if events]:
                return self._report(min(firsts, key=lambda each: each.event.time), as_json)
            if not active:
                ends = map(_end_of, self._runs.values())
                return self._report(max(ends, key=lambda each: each.event.time), as_json)
            if time.monotonic() > deadline:
                return self._give_up(active, as_json, is_timeout=True)
            if not control.can_progress(self._queue, active):
                return self._give_up(active, as_json, is_timeout=False)
            control.wake_if_absent(self._queue)
            time.sleep(min(0.02 + (time.monotonic() - began) / 50, 0.5) + len(active) / 1000)
            for run in active:
                self._read_again(run.id)
        raise NoSuchRun("no run is left to wait for: each has been removed, or is unreadable")

    def _report(self, pending: _Pending, as_json: bool) -> int:
        run, name, event = pending
        cursor = self._cursors[run.id]
        self._pending[run.id] = self._pending[run.id][1:]
        control.explain_waits(self._queue, [run])
        reply = Event(
            **asdict(brief_of(run, run.id, event.verdict, event.attempt, self._cursor_name)),
            event=event.kind,
            time=event.time,
            attempt=event.attempt,
            message=event.message,
            repeated=cursor.has_reported(name),
            remaining=sum(each.active or bool(self._pending[each.id]) for each in self._runs.values()),
        )
        if event.kind == "hang":  # the run's record may not show the hang yet, or be that of another node
            attempt_is_over = not run.active or any(past.number >= event.attempt for past in run.history)
            reply.hung = reply.hung or not (event.recovered or attempt_is_over)
        _print(reply, as_json)
        try:
            cursor.mark_reported(name)  # only now, so that a caller that died before reading it is told again
        except OSError as error:
            warn(f"cannot note that this event was reported ({error.strerror}), so the next call repeats it")
        return int(event.kind == "end" and run.state != "succeeded")

    def _give_up(self, active: list[Run], as_json: bool, *, is_timeout: bool) -> int:
        run = min(active, key=lambda each: each.state != "running")
        control.explain_waits(self._queue, [run])
        reply = Event(
            **asdict(brief_of(run, run.id, cursor=self._cursor_name)),
            event="timeout" if is_timeout else "paused",
            time=now(),
            attempt=run.attempts,
            message="nothing new happened in time" if is_timeout else "its sweep is paused until `trainsitter resume`",
            repeated=False,
            remaining=len(active),
        )
        _print(reply, as_json)
        return 124 if is_timeout else 1


def _print(reply: Event, as_json: bool) -> None:
    if as_json:
        print_bytes(brief_json(reply))
    else:
        title = one_line(f"{reply.event}: run {reply.id} ({reply.state}): {reply.message}")
        more = f"trainsitter show {reply.id}"
        print_text(
            render_verdict(
                reply.verdict, subject=reply.name, title=title, cwd=reply.cwd, more=more, colour=wants_colour(1)
            )
        )
    sys.stdout.flush()
