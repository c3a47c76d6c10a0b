"""Reads a run's provenance, and finds the earlier runs of the same job."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from trainsitter.model.json_decoding import read_optional
from trainsitter.model.provenance import Provenance
from trainsitter.model.run import Run
from trainsitter.provenance.commands import entry_point
from trainsitter.store.provenance import name_of
from trainsitter.store.references import RunSummary
from trainsitter.store.runs import Store, node_folders

FILE = "provenance.json"
_MOST_FAILURES_READ = 50


class Recorded(NamedTuple):
    run: Run
    provenance: Provenance


def stored_provenance(folder: Path) -> Provenance:
    """Return that of the run's first node that knows its packages. It is empty for a run that recorded none."""
    files = (read_optional(node / FILE, Provenance) for node in node_folders(folder)[:8])
    found = [each for each in files if each is not None and each.format == 1]
    return max(found, key=lambda each: each.packages is not None, default=Provenance())


def recorded(store: Store, run: Run) -> Recorded:
    return Recorded(run, stored_provenance(store.folder(run.id)))


def earlier_runs(store: Store, run: Run) -> list[RunSummary]:
    """Return the earlier runs of the same job, newest first.

    Those are the runs of its project that have the same entry point, or the same name if the user chose that.
    """
    if not run.command:
        return []
    entry = entry_point(run.command, run.cwd)
    is_named = run.name not in (name_of(run.command), os.path.basename(entry[0]))
    earlier = (each for each in store.summaries() if each.created < run.created and each.id != run.id)
    return [
        each
        for each in earlier
        if each.project == run.project
        and each.state != "waiting"
        and ((is_named and each.name == run.name) or entry_point(each.command, each.cwd) == entry)
    ]


def _own_name_first(earlier: Iterable[RunSummary], run: Run) -> list[RunSummary]:
    return sorted(earlier, key=lambda each: each.name != run.name)


def last_success(store: Store, earlier: Iterable[RunSummary], run: Run) -> Run | None:
    return next(store.usable(each.id for each in _own_name_first(earlier, run) if each.state == "succeeded"), None)


def last_that_got_further(store: Store, earlier: list[RunSummary], run: Run) -> Run | None:
    """Return the last success or, if there is none, the last run that reached a later step."""
    if success := last_success(store, earlier, run):
        return success
    others = islice(store.usable(each.id for each in _own_name_first(earlier, run)), _MOST_FAILURES_READ)
    return next((each for each in others if (each.step or 0) > (run.step or 0)), None)
