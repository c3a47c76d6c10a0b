"""Decides when a job that makes no progress has hung."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from trainsitter import redact
from trainsitter.config import Settings
from trainsitter.diagnosis import rulebook
from trainsitter.diagnosis.pipeline import explain_stall
from trainsitter.hardware.gpu_monitor import GpuMonitor
from trainsitter.model.job_snapshot import JobSnapshot
from trainsitter.model.units import format_duration
from trainsitter.process.snapshots import SnapshotCollector, add_py_spy_stacks, beside_agents
from trainsitter.stacks import waits
from trainsitter.stacks.groups import group_stacks
from trainsitter.store.output_log import OutputLog
from trainsitter.supervise.monitors.step_timer import HangThresholds
from trainsitter.supervise.monitors.stillness import CHECKS_PER_WINDOW, Motion, StillnessWatch, waits_for_a_person
from trainsitter.supervise.output.announcer import Announcer

if TYPE_CHECKING:
    from trainsitter.supervise.agents.nodes import WatchedNodes
    from trainsitter.supervise.nodes.coordinator import NodeCoordinator


class HangDetector:
    """Takes snapshots while progress is overdue, and reports a hang once nothing in them moves."""

    def __init__(
        self,
        settings: Settings,
        collector: SnapshotCollector,
        gpus: GpuMonitor,
        announcer: Announcer,
        log: OutputLog,
        coordinator: "NodeCoordinator | None",
        nodes: Callable[[], "WatchedNodes | None"],
    ) -> None:
        self._settings = settings
        self._collector = collector
        self._nodes = nodes
        self._announcer = announcer
        self._coordinator = coordinator
        self.stall: JobSnapshot | None = None
        self.must_stop = False
        self._watch = StillnessWatch(collector, gpus, lambda: log.received, log.last)
        self._moving_since: float | None = None
        self._shared_doubt: str | None = None
        self._has_warned_busy = False

    def progressed(self, stalled_for: float) -> None:
        if self.stall is not None and not self.stall.lost:
            self._announcer.recovered(stalled_for)
        self.stall = self._moving_since = None
        self._watch.reset()
        if nodes := self._nodes():
            nodes.stop_watching()
        self._has_warned_busy = False
        if self._coordinator is not None:
            self._coordinator.attempt.stalls.withdraw()

    def check(self, since: float, thresholds: HangThresholds, has_progressed: Callable[[], bool]) -> float | None:
        """Return the seconds until the next check, or None if the job is waiting for a person."""
        window = thresholds.window
        stalled_for = time.monotonic() - since
        nodes = self._nodes()
        nodes = nodes if nodes and nodes.active else None
        snapshot = self._collector.take(window / CHECKS_PER_WINDOW)
        snapshot = beside_agents(snapshot) if nodes else snapshot
        motion = self._motion(snapshot, nodes, window)
        if motion is None:
            return None
        if motion is Motion.WORKING:
            return self._handle_activity(snapshot, stalled_for, thresholds)
        if motion is Motion.SETTLING:
            if self.stall is None and not nodes and self._watch.seconds > thresholds.busy_after + window:
                self._warn_once(snapshot, stalled_for, "is short of CPU time")
            return window / CHECKS_PER_WINDOW
        if (self.stall is None or self.stall.doubt) and stalled_for >= thresholds.seconds:
            stall = self._confirmed_stall(snapshot, nodes)
            if stall is None:
                return self._handle_activity(snapshot, stalled_for, thresholds)
            if not has_progressed():
                self._report_hang(stall, time.monotonic() - since, thresholds)
        self._moving_since = None
        return window / (CHECKS_PER_WINDOW if stalled_for < thresholds.seconds or nodes else 4)

    def _confirmed_stall(self, sample: JobSnapshot, nodes: "WatchedNodes | None") -> JobSnapshot | None:
        """Return a thorough snapshot of the whole job, or None if some part of it works after all."""
        own = self._watch.confirm(sample) if sample.mains else sample
        others = nodes.ask("stall") if nodes and own else []
        if own is None or None in others:
            return None
        self._collector.add_records(own)
        return nodes.joined_with(beside_agents(own), others) if nodes else own

    def _motion(self, snapshot: JobSnapshot, nodes: "WatchedNodes | None", window: float) -> Motion | None:
        """Return what the whole job does, or None if it waits for a person."""
        elsewhere = nodes.watch(window) if nodes else None
        if waits_for_a_person(snapshot) or (elsewhere and elsewhere.waits_for_a_person):
            self._watch.reset()
            return None
        here = self._watch.look(snapshot, window) if snapshot.mains or not nodes else Motion.STILL
        if elsewhere is None or here is Motion.WORKING:
            return here
        return Motion.WORKING if elsewhere.movements else here if elsewhere.is_still else Motion.SETTLING

    def _warn_once(self, snapshot: JobSnapshot, stalled_for: float, condition: str) -> None:
        if self._has_warned_busy:
            return
        add_py_spy_stacks(snapshot.mains)
        if (nodes := self._nodes()) and nodes.active:
            snapshot = nodes.joined_with(snapshot, nodes.ask("stacks"))
        if snapshot.mains:
            self._has_warned_busy = True
            stalled, where = format_duration(stalled_for), group_stacks(snapshot).summary
            self._announcer.warning(f"no progress for {stalled}, though the job {condition}: {where}")

    def _handle_activity(self, snapshot: JobSnapshot, stalled_for: float, thresholds: HangThresholds) -> float:
        self._moving_since = self._moving_since or time.monotonic()
        if self._coordinator is not None and self.stall is None:
            self._coordinator.attempt.stalls.withdraw()
        # A time-out sets a hung job in motion too.
        dying = snapshot.ended_ranks or any(
            raised.where != "thread" for each in snapshot.mains for raised in each.raised
        )
        dying = dying or bool((nodes := self._nodes()) and nodes.requests.has_failed)
        if self.stall is not None and not dying and time.monotonic() - self._moving_since > thresholds.window:
            self._announcer.recovered(stalled_for)
            self.stall = None
        if stalled_for > thresholds.busy_after:
            self._warn_once(snapshot, stalled_for, "is busy")
        return thresholds.window / 10

    def _report_hang(self, snapshot: JobSnapshot, stalled_for: float, thresholds: HangThresholds) -> None:
        snapshot.stalled_for = stalled_for
        snapshot.phase = thresholds.phase
        own = snapshot
        if self._coordinator is not None:
            if own.doubt != self._shared_doubt:
                self._shared_doubt = own.doubt
                self._coordinator.attempt.stalls.withdraw()
            whole = self._coordinator.attempt.stalls.share(msgspec.convert(redact.mask_all(own), JobSnapshot))
            if whole is None:
                return  # another node is still at work
            snapshot = own if self._coordinator.is_alone else whole
        # Ranks that wait for others whom we cannot see may have every reason to.
        unseen = len(snapshot.mains) + len(snapshot.ended_ranks) < (snapshot.world or 0) and not snapshot.lost
        may_be_waiting = unseen and all(waits.for_peers(process.frames) for process in snapshot.mains)
        would_stop = self._settings.on_hang == "stop" and thresholds.may_stop and not may_be_waiting
        stopping = would_stop and snapshot.doubt is None
        is_reported = self.stall is not None
        self.stall = snapshot
        if is_reported and not stopping:
            return
        self.must_stop = stopping
        if stopping and snapshot is own:
            self._take_last_stacks(snapshot)
        verdict = explain_stall(snapshot, rulebook.load_for_a_run(self._settings.rules))
        self._announcer.keep_snapshot(own)
        self._announcer.hang(verdict, stalled_for, stopping=stopping)
        if would_stop and not stopping:
            self._announcer.console.say(f"the job is not stopped, since it may be working: {snapshot.doubt}")

    def _take_last_stacks(self, snapshot: JobSnapshot) -> None:
        """Each node fills in the stacks of its own processes."""
        nodes = self._nodes()
        if nodes is None or not nodes.active:
            self._collector.add_last_stacks(snapshot)
            return
        if not any(each.silent for each in snapshot.processes):
            return
        self._collector.add_last_stacks(snapshot)
        latest = {(each.host, each.pid): each for part in nodes.ask("last stacks") if part for each in part.processes}
        for each in snapshot.processes:
            if newer := latest.get((each.host, each.pid)):
                each.threads, each.native = newer.threads, newer.native
