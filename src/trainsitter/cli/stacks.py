"""Implements `stacks`, which shows the stacks of a run's processes, or of any job's."""

import signal
import sys
import time
from pathlib import Path

import click
import msgspec
from click.core import ParameterSource

from trainsitter import redact
from trainsitter.cli.shared import (
    json_option,
    load_settings,
    open_store,
    print_json,
    print_text,
    run_argument,
    say,
    warn,
)
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.job_snapshot import JobSnapshot, merge_snapshots
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.run import Run
from trainsitter.model.units import format_duration, parse_duration
from trainsitter.model.verdict import Verdict, no_hang
from trainsitter.process import tree
from trainsitter.render.stacks import render_stacks
from trainsitter.render.style import one_line, wants_colour
from trainsitter.render.verdict import render_verdict
from trainsitter.stacks.groups import group_stacks
from trainsitter.store.runs import Store, is_here, node_folders, read_run

_ANSWER_TIMEOUT = 15.0


def _stored_snapshot(folder: Path) -> JobSnapshot | None:
    return read_optional(folder / "scene.json", JobSnapshot)


def _request_snapshots(store: Store, run: Run) -> list[JobSnapshot]:
    """Ask each active node for a new snapshot, and return those that arrive in time."""
    waiting = {
        folder: _stored_snapshot(folder) for folder in node_folders(store.folder(run.id)) if read_run(folder).active
    }
    snapshots = []
    deadline = time.monotonic() + _ANSWER_TIMEOUT
    store.request(run.id, "stacks")
    if run.supervisor is not None and is_here(run):
        tree.send([run.supervisor.pid], signal.SIGURG)  # makes it look for the request at once
    while waiting and time.monotonic() < deadline and store.get(run.id).active:
        time.sleep(0.02)
        for folder, before in list(waiting.items()):
            if (snapshot := _stored_snapshot(folder)) and snapshot != before:
                snapshots.append(snapshot)
                del waiting[folder]
    if not snapshots:
        raise TrainsitterError(f"run {run.id} did not answer; it has ended, is between attempts, or is suspended")
    if waiting:
        warn(f"no answer from node {', '.join(folder.name for folder in list(waiting)[:10])}")
    return snapshots


def _stacks_of_run(reference: str) -> tuple[JobSnapshot, Verdict | None, str]:
    store = open_store()
    run = store.find(reference)
    if run.state == "running":
        snapshots = _request_snapshots(store, run)
        verdict = store.get(run.id).stall or no_hang("no hang has been reported")
        return merge_snapshots(snapshots), verdict, run.cwd
    snapshots = list(filter(None, map(_stored_snapshot, node_folders(store.folder(run.id)))))
    if not snapshots:
        raise TrainsitterError(f"run {run.id} is not running ({run.state}), and no stacks of it were kept")
    say(f"run {run.id} is not running; these stacks are from {time.ctime(snapshots[0].time / 1e9)}")
    return merge_snapshots(snapshots), run.verdict, run.cwd


def _stacks_of_process(pid: int, watch: str) -> tuple[JobSnapshot, Verdict, str]:
    from trainsitter.cli.attach import judge
    from trainsitter.diagnosis import rulebook
    from trainsitter.process.attached import AttachedJob

    try:
        seconds = parse_duration(watch)
    except ValueError as error:
        raise TrainsitterError(f"--watch: {error}") from None
    if seconds < 1:
        raise TrainsitterError("--watch: it takes at least 1s to tell whether a job moves")
    rules = rulebook.load(load_settings().rules)
    job = AttachedJob(pid)
    if sys.stderr.isatty():
        say(f"watching the job for up to {format_duration(seconds)}")
    snapshot, verdict = judge(job, seconds, rules)
    masked = msgspec.convert(redact.mask_all((snapshot, verdict)), tuple[JobSnapshot, Verdict])
    return *masked, job.cwd


def _render_judgement(verdict: Verdict, cwd: str) -> str:
    opening = {"none": "No hang", "unknown": "Cannot tell"}.get(verdict.cause, f"Verdict ({verdict.confidence})")
    title = f"{opening}: {one_line(verdict.summary)}"
    return render_verdict(verdict, subject="the job", title=title, cwd=cwd, colour=wants_colour(1))


@click.command()
@run_argument
@click.option(
    "--pid",
    type=click.IntRange(1),
    metavar="PID",
    help="Look at a job that was started without trainsitter. Give the id of any of its processes.",
)
@click.option(
    "--watch",
    metavar="DURATION",
    help="With --pid, say that the job hangs if nothing moves for this long.  [default: 10s]",
)
@click.option("-a", "--all", "everything", is_flag=True, help="Show the whole stack of every thread.")
@json_option
def stacks(reference: str, pid: int | None, watch: str | None, everything: bool, as_json: bool) -> None:
    """Show which line each process of a running job is at.

    Use it when a job seems stuck. It prints each process's stack (the calls that led to its current line), and groups
    equal ones so that the odd one stands out. The job is not disturbed.

    RUN is a run's id or name, and the default is the newest run. For a job that was started without trainsitter, use
    --pid.

    \b
    Examples:
      trainsitter stacks last
      trainsitter stacks --pid 4242
    """
    if pid is None and watch is not None:
        raise click.UsageError("--watch needs --pid.")
    if pid is not None and click.get_current_context().get_parameter_source("reference") != ParameterSource.DEFAULT:
        raise click.UsageError("Give either RUN or --pid.")
    snapshot, verdict, cwd = _stacks_of_run(reference) if pid is None else _stacks_of_process(pid, watch or "10s")
    found = group_stacks(snapshot)
    found.verdict = verdict
    if as_json:
        print_json(found)
        return
    print_text(render_stacks(found, cwd, wants_colour(1), everything=everything))
    if pid is not None and verdict is not None:
        print_text("\n" + _render_judgement(verdict, cwd))
