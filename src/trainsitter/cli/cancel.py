"""Implements `cancel`, which stops running runs and takes waiting ones out of the queue."""

import signal
import time
from contextlib import suppress

import click

from trainsitter.cli.shared import complete_run, json_option, open_store, print_json, say
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.run import Run
from trainsitter.process import tree
from trainsitter.queue import control, slurm
from trainsitter.queue.database import Queue
from trainsitter.store.runs import Store, is_here, node_folders, take_request


def _ask_to_stop(store: Store, run: Run) -> None:
    """Leave a request for the run's supervisors. One on this host gets SIGTERM if it does not take the request."""
    folder = store.folder(run.id)
    if run.supervisor is None or not is_here(run) or node_folders(folder) != [folder]:
        store.request(run.id, "cancel")
        return
    with suppress(TrainsitterError):
        store.request(run.id, "cancel")
        for number in (signal.SIGCONT, signal.SIGURG):
            tree.send([run.supervisor.pid], number)
        deadline = time.monotonic() + 2
        while (folder / "cancel.request").exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        if not take_request(folder, "cancel"):
            return
    for number in (signal.SIGTERM, signal.SIGCONT):  # the home is full, or hangs for the supervisor
        tree.send([run.supervisor.pid], number)


def _wait_until_ended(store: Store, run_id: str) -> None:
    began = time.monotonic()
    has_explained = False
    while store.get(run_id).active:
        if not has_explained and time.monotonic() - began > 3:
            say(f"waiting for run {run_id} to stop; it will, even if you press Ctrl-C")
            has_explained = True
        time.sleep(0.05)


@click.command()
@click.argument("references", metavar="RUN|SWEEP...", nargs=-1, required=True, shell_complete=complete_run)
@click.option("--wait/--no-wait", default=True, help="Wait until the job has ended.  [default: wait]")
@json_option
def cancel(references: tuple[str, ...], wait: bool, as_json: bool) -> None:
    """Stop runs, or take them out of the queue.

    A running job is asked to stop with SIGTERM, so that it can save its work. If it still runs after its --grace
    period, it is killed.

    RUN is a run's id or the start of one, its name, or `last`. `trainsitter ls` lists the runs. A SWEEP is a group of
    runs that `trainsitter submit --sweep` queued together.

    \b
    Example:
      trainsitter cancel 7k2m
    """
    store = open_store()
    ids = store.resolve_many(references)
    queue = Queue(store.home)
    unstarted = control.cancel_waiting(queue, ids)
    named = store.get_named(ids)
    runs = [run for run in named if run.id not in unstarted and not slurm.cancel(queue, run)]
    runs = [run for run in runs if not control.cancel_elsewhere(store, run)]
    if len(runs) < len(named):
        say(f"cancelled {len(named) - len(runs):,} that had not started")
    for run in runs:
        if run.active:
            _ask_to_stop(store, run)
        else:
            say(f"run {run.id} is not running ({run.state})")
    for run in runs:
        if run.active and wait:
            _wait_until_ended(store, run.id)
            say(f"run {run.id} has ended")
        elif run.active:
            say(f"run {run.id} was told to stop")
    if as_json:
        print_json(store.get_named(ids))
