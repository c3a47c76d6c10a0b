"""Finds the runs that a user means by an id, the start of one, a name, a sweep or `last`."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Protocol

import msgspec

from trainsitter.model.errors import NoSuchRun, TrainsitterError
from trainsitter.model.run import Run, State, Supervisor


class RunSummary(msgspec.Struct):
    """Holds enough to choose among ten thousand runs without reading them whole. A `running` one may be lost."""

    id: str
    created: datetime
    state: State
    name: str = ""
    project: str | None = None
    sweep: str | None = None
    cause: str | None = None
    command: list[str] = []
    cwd: str = ""
    ended: datetime | None = None
    first_try: str | None = None
    host: str = ""
    params: dict[str, str] = {}
    supervisor: Supervisor | None = None


class SkippedJobs(msgspec.Struct):
    """Names the earlier runs that stand in for the jobs which a sweep skipped as duplicates."""

    created: datetime
    runs: list[str]


class _Store(Protocol):
    def folder(self, run_id: str) -> Path: ...
    def ids(self) -> list[str]: ...
    def summaries(self) -> list[RunSummary]: ...
    def skipped_jobs(self) -> dict[str, SkippedJobs]: ...
    def usable(self, ids: Iterable[str]) -> Iterator[Run]: ...


class References:
    """Scans the store at most once, however many references it resolves."""

    def __init__(self, store: _Store) -> None:
        self._store = store

    @cached_property
    def _summaries(self) -> list[RunSummary]:
        return self._store.summaries()

    @cached_property
    def _sorted_ids(self) -> list[str]:
        return sorted(self._store.ids())

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for summary in self._summaries:
            names[summary.name].append(summary.id)
        return {**names, "last": [summary.id for summary in self._summaries]}

    @cached_property
    def _by_id(self) -> dict[str, RunSummary]:
        return {summary.id: summary for summary in self._summaries}

    @cached_property
    def _latest_try(self) -> dict[str, str]:
        """Map the first try of each job to its latest."""
        return {summary.first_try or summary.id: summary.id for summary in reversed(self._summaries)}

    @cached_property
    def _skipped(self) -> dict[str, SkippedJobs]:
        return self._store.skipped_jobs()

    @cached_property
    def _by_sweep(self) -> dict[str, list[str]]:
        """Map each sweep to its own runs, oldest first. The sweep that was last added to comes first."""
        sweeps: dict[str, list[str]] = {}
        times = {}
        for sweep, skipped in self._skipped.items():
            if self.latest_tries(skipped.runs):
                sweeps[sweep], times[sweep] = [], skipped.created.timestamp()
        for summary in reversed(self._summaries):
            if summary.sweep:
                sweeps.setdefault(summary.sweep, []).append(summary.id)
                times[summary.sweep] = summary.created.timestamp()
        return dict(sorted(sweeps.items(), key=lambda item: -times[item[0]]))

    def latest_tries(self, ids: Iterable[str]) -> list[str]:
        """Return the latest try of the job of each run, in the same order and without repeats."""
        firsts = (self._by_id[each].first_try or each if each in self._by_id else each for each in ids)
        return list(dict.fromkeys(self._latest_try[first] for first in firsts if first in self._latest_try))

    def sweep(self, reference: str, *, latest: bool) -> list[str] | None:
        """Return the runs of the newest sweep that matches, oldest first, or None if none does.

        With `latest`, those are the latest try of each job, including the jobs that it skipped as duplicates.
        Otherwise they are all the runs that were made for it.
        """
        matches = (
            sweep for sweep in self._by_sweep if reference and (reference == "last" or sweep.startswith(reference))
        )
        if (sweep := next(matches, None)) is None:
            return None
        skipped = self._skipped[sweep].runs if sweep in self._skipped else []
        return self.latest_tries([*skipped, *self._by_sweep[sweep]]) if latest else self._by_sweep[sweep]

    def is_exactly_a_run(self, reference: str) -> bool:
        return reference in self._by_id or reference in self._by_name

    def is_sweep(self, reference: str) -> bool:
        """Return whether a reference that `run_or_sweep` accepts stands for a sweep."""
        try:
            self.run(reference)
        except TrainsitterError:
            return True
        return False

    def run(self, reference: str) -> str:
        """Return the id that `last`, a name or a unique prefix stands for, in that order.

        A name means its newest run.
        """
        could_be_an_id = reference and "/" not in reference and reference[0] != "."
        if could_be_an_id and os.path.isdir(self._store.folder(reference)):  # `Path.is_dir` raises for a long name
            return reference
        if named := self._by_name.get(reference):
            return next((run.id for run in self._store.usable(named)), named[0])
        first = bisect_left(self._sorted_ids, reference)
        matches = [each for each in self._sorted_ids[first : first + 5] if reference and each.startswith(reference)]
        if len(matches) > 1:
            raise TrainsitterError(f"{reference!r} could be {', '.join(matches)}; type more of the id")
        if matches:
            return matches[0]
        if reference in self._by_sweep:
            raise TrainsitterError(f"{reference} is a sweep; `trainsitter results {reference}` lists its runs")
        if reference == "last":
            raise NoSuchRun("there are no runs yet; start one with `trainsitter run -- COMMAND`")
        raise NoSuchRun(f"no run matches {reference!r}; `trainsitter ls` lists them")

    def run_or_sweep(self, reference: str, *, latest: bool) -> list[str]:
        try:
            return [self.run(reference)]
        except TrainsitterError:
            ids = self.sweep(reference, latest=latest) if reference != "last" and len(reference) > 2 else None
            if ids is None:
                raise
            return ids
