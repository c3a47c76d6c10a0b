"""Implements `wait`, `pause` and `resume`, which follow and control the queue."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from trainsitter.cli import wait_for
from trainsitter.cli.shared import complete_run, json_option, open_store, print_json, say
from trainsitter.model.errors import Damaged, NewerFormat, TrainsitterError
from trainsitter.model.run import Run
from trainsitter.model.units import parse_duration
from trainsitter.queue import control
from trainsitter.queue.database import Queue
from trainsitter.render.runs import format_status
from trainsitter.render.style import one_line
from trainsitter.store.events import DEFAULT_CURSOR
from trainsitter.store.runs import Store

_runs_argument = click.argument("references", metavar="[RUN|SWEEP]...", nargs=-1, shell_complete=complete_run)


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda done, failed: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, failed: bar.update(task, completed=done, description=f"{failed} failed" if failed else "")


def _unawaited(store: Store, queue: Queue) -> list[str]:
    """Return every active run, and the queued ones that have ended since the last `wait`."""
    maybe_active = [summary.id for summary in store.summaries() if summary.state in ("waiting", "running")]
    ids = [run.id for run in store.usable(maybe_active) if run.active]
    if queue.exists:
        with queue.transaction(writing=False) as db:
            ids += [row["id"] for row in db.execute("SELECT id FROM jobs WHERE NOT awaited ORDER BY number DESC")]
    return [run_id for run_id in dict.fromkeys(ids) if store.folder(run_id).exists()][::-1]


def _read_into(runs: dict[str, Run], store: Store, ids: list[str]) -> None:
    """Update `runs` from the store, and drop those that have been removed or whose record is damaged."""
    for run_id in ids:
        try:
            runs[run_id] = store.get(run_id)
        except TrainsitterError as error:
            store.report_skipped(run_id, str(error))
            if isinstance(error, Damaged | NewerFormat):  # after any other error the disk may answer next time
                runs.pop(run_id, None)


def _report_new_hangs(runs: list[Run], reported: set[str]) -> None:
    for run in runs:
        if run.stall and run.id not in reported:
            reported.add(run.id)
            say(one_line(f"run {run.id} stands still ({format_status(run)}); `trainsitter cancel {run.id}` ends it"))


def _await(store: Store, queue: Queue, ids: list[str], deadline: float) -> list[Run]:
    runs: dict[str, Run] = {}
    _read_into(runs, store, ids)
    began = time.monotonic()
    hung: set[str] = set()
    with _progress_bar(len(ids)) as show_progress:
        while True:
            active = [run for run in runs.values() if run.active]
            show_progress(len(runs) - len(active), sum(run.state == "failed" for run in runs.values()))
            _report_new_hangs(active, hung)
            if time.monotonic() > deadline or not control.can_progress(queue, active):
                return [runs[run_id] for run_id in ids if run_id in runs]
            control.wake_if_absent(queue)
            # It polls less often the longer it has waited, and the more runs there are to read.
            time.sleep(min(0.02 + (time.monotonic() - began) / 50, 0.5) + len(active) / 1000)
            _read_into(runs, store, [run_id for run_id in ids if run_id not in runs or runs[run_id].active])


def _mark_awaited(queue: Queue, runs: list[Run], unreadable: list[str]) -> list[str]:
    """Mark the runs that have ended as awaited. Return the unreadable ones that are not known to have succeeded."""
    if not queue.exists:
        return unreadable
    with queue.transaction() as db:
        db.executemany("UPDATE jobs SET awaited = 1 WHERE id = ?", [(run.id,) for run in runs if not run.active])
        # A running job's supervisor will write its record again, for the next `wait` to read.
        mark = "UPDATE jobs SET awaited = 1 WHERE id = ? AND state != 'running'"
        db.executemany(mark, [(run_id,) for run_id in unreadable])
        succeeded = "SELECT 1 FROM jobs WHERE id = ? AND state = 'succeeded'"
        return [run_id for run_id in unreadable if not db.execute(succeeded, [run_id]).fetchone()]


def _summarise(runs: list[Run], unknown: list[str]) -> None:
    unsuccessful = [run for run in runs if run.state not in ("succeeded", "waiting", "running")]
    for run in unsuccessful[:10]:
        summary = run.verdict.summary if run.verdict else "its supervisor vanished"
        say(one_line(f"run {run.id} {run.state}: {summary}"))
    reasons = list(dict.fromkeys(run.waiting_for for run in runs if run.waiting_for))
    for reason in reasons[:3]:
        say(one_line(f"still waiting for {reason}"))
    states = Counter([*(run.state for run in runs), *("removed or unreadable" for _ in unknown)])
    say(", ".join(f"{count:,} {state}" for state, count in states.items()) or "nothing to wait for")


def _wait_for_event(
    store: Store,
    references: tuple[str, ...],
    events: tuple[str, ...],
    cursor: str | None,
    deadline: float,
    as_json: bool,
) -> int:
    kinds = wait_for.parse_kinds(events)
    cursor = DEFAULT_CURSOR if cursor is None else wait_for.check_cursor(cursor)
    ids = store.resolve_many(references, latest=True)
    ids = (
        ids
        or [*_unawaited(store, Queue(store.home)), *wait_for.followed_runs(store, cursor)]
        or [store.resolve("last")]
    )
    return wait_for.EventWaiter(store, ids, kinds, cursor).wait(deadline, as_json)


@click.command()
@_runs_argument
@click.option(
    "--for",
    "events",
    multiple=True,
    metavar="EVENTS",
    help="Return at the next of these events: hang, warning, retry, end. Put commas between them.",
)
@click.option(
    "--cursor",
    metavar="NAME",
    help="With --for, remember under this name which events were reported. Give each caller a name of its own.",
)
@click.option("--timeout", metavar="DURATION", help="Give up after this long, with exit code 124. The jobs go on.")
@json_option
def wait(
    references: tuple[str, ...], events: tuple[str, ...], cursor: str | None, timeout: str | None, as_json: bool
) -> int:
    """Wait until runs end, or something happens.

    Name runs or sweeps. With none, it takes the runs that are active, and the queued jobs that have ended since the
    last wait. The exit code is 0 if every one succeeded, and otherwise 1.

    With --for, it prints the next event with the verdict so far, and returns. Call it again for the event after
    that: none is missed, even from before the first call. Once every run has ended it always returns `end`. The exit
    code is 0 for an event, but 1 for the end of a run that did not succeed.

    \b
    Examples:
      trainsitter wait && trainsitter results
      trainsitter wait last --for hang,warning,retry,end --json
    """
    store = open_store()
    queue = Queue(store.home)
    try:
        deadline = time.monotonic() + (parse_duration(timeout) if timeout else float("inf"))
    except ValueError as error:
        raise TrainsitterError(f"--timeout: {error}") from None
    if events:
        return _wait_for_event(store, references, events, cursor, deadline, as_json)
    if cursor is not None:
        raise click.UsageError("--cursor needs --for, as in --for hang,end")
    ids = store.resolve_many(references, latest=True) or _unawaited(store, queue)
    if len(ids) == 1 and references:
        store.get(ids[0])  # if the only run is unreadable, that is an error
    runs = _await(store, queue, ids, deadline)
    missing = set(ids) - {run.id for run in runs}
    unknown = _mark_awaited(queue, runs, list(missing))
    control.explain_waits(queue, runs)
    if as_json:
        print_json(runs)
    _summarise(runs, unknown)
    if any(run.active for run in runs) and time.monotonic() > deadline:
        return 124
    return 1 if unknown or any(run.state != "succeeded" for run in runs) else 0


def _set_paused(references: tuple[str, ...], paused: bool) -> None:
    store = open_store()
    count = control.set_paused(Queue(store.home), store.resolve_many(references) if references else None, paused)
    verb = "paused" if paused else "resumed"
    jobs = "1 waiting job" if count == 1 else f"{count:,} waiting jobs"
    say(f"{verb} {jobs}" if references else f"{verb} the queue, with {jobs}")


@click.command()
@_runs_argument
def pause(references: tuple[str, ...]) -> None:
    """Keep waiting jobs from starting.

    Name runs or sweeps, or none to pause the whole queue. Jobs that are running go on. `trainsitter resume` undoes it.

    \b
    Example:
      trainsitter pause
    """
    _set_paused(references, True)


@click.command()
@_runs_argument
def resume(references: tuple[str, ...]) -> None:
    """Let paused jobs start.

    Name runs or sweeps, or none to resume all. To continue a run from its checkpoint, use `trainsitter rerun --resume`.

    \b
    Example:
      trainsitter resume
    """
    _set_paused(references, False)
