"""Merges the snapshots of a job that has stalled on every node."""

import hashlib
from itertools import count

from trainsitter.model.job_snapshot import EndedRank, JobSnapshot, merge_snapshots
from trainsitter.store.shared_store import SharedStore
from trainsitter.supervise.nodes.attempt_files import AttemptFiles, node_numbers
from trainsitter.supervise.nodes.members import Members
from trainsitter.supervise.nodes.report_exchange import ReportExchange

# Names in the shared store. They are part of the stored format. Only the first is among the attempt's files.
_STALLS = "still"
_MERGERS = "mergers"
_MERGED = "scenes"


class JointStalls:
    def __init__(self, store: SharedStore, files: AttemptFiles, members: Members, reports: ReportExchange) -> None:
        self._store = store
        self._files = files
        self._members = members
        self._reports = reports
        self._own_name: str | None = None
        self._numbers = count()

    def share(self, snapshot: JobSnapshot) -> JobSnapshot | None:
        """Say that our job has stalled. Return the whole job's snapshot, once every living node has said so."""
        files, members = self._files, self._members
        if self._own_name is None:
            self._own_name = f"{_STALLS}/{members.node}.{next(self._numbers)}"
            members.forget_beats()
            files.put(self._own_name, snapshot)
        stalls = sorted(files.names_in(_STALLS))
        ended = self._reports.nodes()
        moving = members.check_liveness(members.expected() - node_numbers(stalls) - ended)
        if members.is_alone:
            return snapshot
        if not moving.are_all_lost:
            return None
        digest = hashlib.sha256(files.path(" ".join(stalls)).encode()).hexdigest()[:12]
        if not self._store.claim(f"{_MERGERS}/{digest}"):
            return self._store.get(f"{_MERGED}/{digest}", JobSnapshot)
        merged = merge_snapshots(files.read_all(_STALLS, stalls, JobSnapshot) or [snapshot])
        merged.lost = [heartbeat.host or f"number {node}" for node, heartbeat in moving.lost.items()]
        merged.ended_ranks += self._ended_ranks(ended)
        self._store.put(f"{_MERGED}/{digest}", merged)
        return merged

    def _ended_ranks(self, nodes: set[int]) -> list[EndedRank]:
        return [
            EndedRank(rank, report.host, 0, report.verdict.outcome == "succeeded")
            for report in self._reports.read(nodes)
            if report.snapshot is None  # a report with a snapshot is of a job that still runs
            for rank in report.ranks
        ]

    def withdraw(self) -> None:
        if self._own_name is not None:
            self._files.delete(self._own_name)
            self._own_name = None
