"""Implements `rm`, which removes stored runs."""

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress

import click

from trainsitter.cli.selection import project_option, selection_options
from trainsitter.cli.shared import complete_run, json_option, open_store, print_json, print_text, say
from trainsitter.model.errors import Damaged, TrainsitterError
from trainsitter.model.units import spell_duration
from trainsitter.queue import control, snapshot
from trainsitter.render.runs import format_ago
from trainsitter.render.style import wants_colour
from trainsitter.render.tables import render_table
from trainsitter.store.runs import Store
from trainsitter.store.selection import Selection


def _format_count(number: int) -> str:
    return "1 run" if number == 1 else f"{number:,} runs"


def _chosen_by_name(store: Store, references: Sequence[str]) -> list[str]:
    ids = store.resolve_many(references)
    for run_id in ids:
        with suppress(Damaged):
            if store.get(run_id).active:
                raise TrainsitterError(
                    f"run {run_id} is still running; stop it first with `trainsitter cancel {run_id}`"
                )
    return ids


def _finished(store: Store, selection: Selection, among: Collection[str] | None) -> list[str]:
    matching = {summary.id for summary in selection.matching(store)}
    runs = store.get_many(store.ids() if among is None else among)  # this names the unreadable ones, which are spared
    return [run.id for run in runs if run.id in matching and not run.active]


def _chosen_by_selection(store: Store, selection: Selection, references: Sequence[str], *, ask: bool) -> list[str]:
    ids = _finished(store, selection, set(store.resolve_many(references)) if references else None)
    if not ask or not ids:
        return ids
    age = "" if selection.older_than is None else f" that ended more than {spell_duration(selection.older_than)} ago"
    if not click.confirm(f"Remove {_format_count(len(ids))} of {len(store.ids()):,}{age}?", err=True):
        say("nothing was removed")
        raise click.exceptions.Exit(1)
    return _finished(store, selection, set(ids))  # a run may have been requeued while the question was open


def _table(store: Store, ids: Sequence[str]) -> str:
    rows = []
    for run_id in ids:
        try:
            run = store.get(run_id)
            rows.append([run_id, run.name[:40], run.state, format_ago(store.last_seen_alive(run))])
        except Damaged:
            rows.append([run_id, "", "unreadable", ""])
    return render_table(["ID", "NAME", "STATE", "ENDED"], rows, wants_colour(1), shorten=False)


@click.command()
@click.argument("references", metavar="[RUN|SWEEP]...", nargs=-1, shell_complete=complete_run)
@project_option
@selection_options
@click.option("--dry-run", is_flag=True, help="Only list the runs that would be removed.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before removing the runs that the options select.")
@json_option
def rm(references: tuple[str, ...], selection: Selection, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Delete the records and logs of runs, to free disk space.

    Name the runs, or select them with the options. The job's own files, such as checkpoints, are never touched. The
    options pass over runs that have not ended, and on a terminal you are asked first.

    RUN is a run's id or the start of one, its name, or `last`. `trainsitter ls` lists the runs. A SWEEP is a group of
    runs that `trainsitter submit --sweep` queued together.

    \b
    Example:
      trainsitter rm --older-than 30d
    """
    store = open_store()
    if references and selection.older_than is not None:
        raise TrainsitterError("name the runs to remove, or give --older-than, but not both")
    if selection:
        can_ask = os.isatty(0) and os.isatty(2)
        ids = _chosen_by_selection(store, selection, references, ask=can_ask and not yes and not dry_run)
    elif references:
        ids = _chosen_by_name(store, references)
    else:
        raise TrainsitterError("name the runs to remove, or select them, as with --older-than or --state")
    if dry_run:
        if as_json:
            print_json(ids)
        elif ids and os.isatty(1):
            print_text(_table(store, ids))
        else:
            print_text("".join(f"{run_id}\n" for run_id in ids))
        sys.stdout.flush()
        say(f"would remove {_format_count(len(ids))}")
        return
    control.stop_waiting_for(store, ids)
    for run_id in ids:
        store.remove(run_id)
        if not as_json:
            click.echo(run_id)
    for folder in snapshot.remove_unused(store):
        say(f"kept what a job wrote in its snapshot, {folder}")
    if as_json:
        print_json(ids)
    say(f"removed {_format_count(len(ids))}")
