"""Reads what a run's folder holds of one attempt, on every node."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from trainsitter.diagnosis import rulebook
from trainsitter.diagnosis.pipeline import explain_stall
from trainsitter.diagnosis.sources.stacks import read_snapshot
from trainsitter.diagnosis.timeline.build import timeline_of_attempt
from trainsitter.diagnosis.timeline.timeline import Timeline
from trainsitter.model.attempt_record import AttemptRecord
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.job_snapshot import JobSnapshot, merge_snapshots
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.ranks import RANKS, SeenRank, seen_ranks
from trainsitter.model.run import PastAttempt, Run
from trainsitter.model.verdict import Verdict, make_verdict
from trainsitter.store.runs import attempt_folder, attempt_numbers, node_folders, read_run


@dataclass
class StoredAttempt:
    run: Run
    number: int
    nodes: list[Path]
    past: PastAttempt | None
    """Its entry in the run's history, if another attempt has followed it."""

    @cached_property
    def folders(self) -> dict[int, Path]:
        """The attempt's folder on each node that has one, by the node's number."""
        nodes = {int(node.name) if node.parent.name == "nodes" else 0: node for node in self.nodes}
        folders = {number: attempt_folder(node, self.number) for number, node in nodes.items()}
        return {number: folder for number, folder in folders.items() if folder.is_dir()}

    @cached_property
    def records(self) -> dict[int, AttemptRecord]:
        """What each node's supervisor saw. Only an attempt that ended badly has these."""
        found = {node: read_optional(folder / "witness.json", AttemptRecord) for node, folder in self.folders.items()}
        return {node: record for node, record in found.items() if record}

    @cached_property
    def verdict(self) -> Verdict | None:
        if self.past is None:
            return self.run.verdict or self.run.stall
        stored = (read_optional(folder / "verdict.json", Verdict) for folder in self.folders.values())
        return next(filter(None, stored), None) or make_verdict(self.past.cause, self.past.summary)

    @property
    def state(self) -> str:
        return self.verdict.outcome if self.past and self.verdict else self.run.state

    @cached_property
    def stall(self) -> JobSnapshot | None:
        """The stacks of the hang that the attempt is in, or ended in, whatever then ended it."""
        if self.verdict is None or self.verdict.outcome == "succeeded":
            return None
        snapshots = [record.stall for record in self.records.values() if record.stall]
        cites_stacks = any(citation.source.endswith("stacks") for citation in self.verdict.evidence)
        if self.past is None and (self.run.stall or cites_stacks):
            snapshots += filter(None, (read_optional(node / "scene.json", JobSnapshot) for node in self.nodes))
        return _joined(snapshots) if snapshots else None

    @cached_property
    def timeline(self) -> Timeline:
        """The timeline of the diagnosis, from the records of all nodes and without the log, which may be huge."""
        if not self.records and not self.stall:
            return Timeline([])
        rules = rulebook.load()
        parts = [timeline_of_attempt([[]], rules, replace(each, stall=None)) for each in self.records.values()]
        events = [event for part in parts for event in (*part.events, *part.before_stop)]
        return Timeline(events + (read_snapshot(self.stall, rules) if self.stall else []))

    @property
    def blame(self) -> Verdict | None:
        """The verdict that names the ranks. If a hung job was stopped from outside, it is that on the hang."""
        if self.stall and self.verdict and self.verdict.outcome == "stopped":
            return explain_stall(self.stall, rulebook.load())
        return self.verdict

    @property
    def ranks(self) -> list[SeenRank]:
        found = []
        for node, folder in self.folders.items():
            if record := self.records.get(node):
                found += seen_ranks(record.processes, record.host)
            else:
                found += read_optional(folder / RANKS, list[SeenRank]) or []
        return found

    @property
    def lost_hosts(self) -> set[str]:
        lost = set(self.stall.lost if self.stall else ())
        if self.past is None and self.run.active and len(self.nodes) > 1:
            for node in self.nodes:
                with suppress(TrainsitterError):
                    if (own := read_run(node)).state == "lost":
                        lost.add(own.host)
        return lost


def _joined(snapshots: list[JobSnapshot]) -> JobSnapshot:
    """Merge snapshots that may overlap, since a node keeps the whole job's if it has seen that. The first one wins."""
    whole = merge_snapshots(snapshots)
    return replace(
        whole,
        processes=list({(each.host, each.pid): each for each in reversed(whole.processes)}.values())[::-1],
        ended_ranks=list({each.rank: each for each in reversed(whole.ended_ranks)}.values()),
        records=list({each.rank: each for each in reversed(whole.records)}.values()),
        lost=sorted({host for each in snapshots for host in each.lost}),
    )


def stored_attempt(run: Run, folder: Path, number: int | None) -> StoredAttempt:
    """Return the attempt with this number, or else the latest. Raise TrainsitterError if the run had no such one."""
    nodes = node_folders(folder)
    latest = max([run.attempts, *attempt_numbers(nodes[0])])
    if number is None or number == latest:
        return StoredAttempt(run, latest, nodes, None)
    past = next((each for each in run.history if each.number == number), None)
    if past is None and not attempt_folder(nodes[0], number).is_dir():
        raise TrainsitterError(f"run {run.id} has no attempt {number}; its latest is {latest}")
    return StoredAttempt(run, number, nodes, past or PastAttempt(number, run.created, "unknown", "no verdict was kept"))
