"""Separates the failures at the end of a log from those of earlier runs, and from those that the job survived."""

from collections import Counter
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from msgspec.structs import replace

from trainsitter.diagnosis.sources.log import LogEvents
from trainsitter.diagnosis.timeline.timeline import Timeline
from trainsitter.logs.training import TrainingLog
from trainsitter.model.causes import ABOUT_PEERS, STOPS
from trainsitter.model.evidence import Failure, Members, Remark, Role, When

_ADVANCES_TO_RECOVER = 2  # One more step can slip out of a dying job.
_UNBUFFERED_ADVANCES_OF_A_RUN = 10
_ADVANCES_OF_A_RUN = 200  # This is more than a buffer of standard output holds.
_LINES_TO_RECOVER = 200
_REPEATS_TO_RECOVER = 4
_SAME_INCIDENT = 15 * 60  # seconds, which is long enough for a collective to time out on another node
_SECOND_HAND = ABOUT_PEERS | {"cancelled"}
_MINOR_IN_A_THREAD = {"user_code", "remote_service", "network", "file_access", "unknown"}
_OF_JOINING = {"rendezvous", "network"}
_STARTS_WORKERS = ", in _initialize_workers"  # These two are frames of torchrun.
_RESTARTS_WORKERS = ", in _restart_workers"


class _Boundary(NamedTuple):
    """A line at which a new run may begin."""

    line: int
    advances: int
    is_proven: bool = False
    repeats_opening: bool = False
    is_announced: bool = False


def _is_new_failure(failure: Failure) -> bool:
    return failure.role == Role.CAUSE and failure.fatal and failure.cause not in _SECOND_HAND


def _after_repeated_openings(deaths: list[Failure], training: TrainingLog) -> list[_Boundary]:
    """A run begins where the log's opening lines come again, unless the job also prints them as it trains."""
    first_death = deaths[0].when.line if deaths else 0
    recurring = {text for when, text in training.repeated_openings if when.advances and when.line < first_death}
    repeats = iter([when for when, text in training.repeated_openings if text not in recurring])
    boundaries: list[_Boundary] = []
    for death in deaths:
        if boundaries and boundaries[-1].line > death.when.line:
            continue
        if repeat := next((when for when in repeats if when.line > death.when.line), None):
            boundaries.append(_Boundary(repeat.line, repeat.advances, repeats_opening=True))
    return boundaries


def _has_trained_between(first: When, second: When) -> bool:
    """Return whether more progress lies between the two than a dead process's buffer could explain."""
    unbuffered = second.unbuffered_advances - first.unbuffered_advances
    return unbuffered >= _UNBUFFERED_ADVANCES_OF_A_RUN or second.advances - first.advances >= _ADVANCES_OF_A_RUN


def _has_trained_anew(death: Failure, training: TrainingLog, has_one_process: bool) -> bool:
    """Return whether the progress after the last death is that of a rerun.

    It may be that of other ranks, or of another job that writes to the same file. So it must lead to an end, or else
    follow the death of a job's only process, be long, and not have waited in that process's buffer.
    """
    end = training.end()
    if training.finish():
        return _has_trained_between(death.when, end)
    is_long = end.unbuffered_advances - death.when.unbuffered_advances >= _ADVANCES_OF_A_RUN
    return has_one_process and death.script is not None and is_long and training.progress_is_flushed()


def _died_again(first: Failure, second: Failure) -> bool:
    """Return whether the second failure of a job with one process is that of a rerun. A process dies only once."""
    if second.quoted:
        return False
    if first.script is not None and second.exception is None and second.cause == "config":
        return any(PurePath(first.script).name in each.text for each in second.citations)
    if second.script is None or second.in_collective or second.role < Role.SYMPTOM or second.cause in ABOUT_PEERS:
        return False
    if first.exception is None:
        return first.cause == "config" or first.status is not None
    is_repeated = second.exception is not None and first.exception.message == second.exception.message
    return first.script == second.script and not is_repeated


def _is_one_stop(first: Failure, second: Failure) -> bool:
    """Return whether a stop is announced and then raised. The ranks may train in between, for their grace period."""
    is_raised = first.exception is None and second.exception is not None
    return is_raised and first.is_stop and first.cause == second.cause


def _after_deaths(deaths: list[Failure], training: TrainingLog, has_one_process: bool) -> list[_Boundary]:
    boundaries = []
    # A launcher that reports exit codes would have put one between two runs.
    has_launcher = any((each.status or 0) > 0 for each in deaths)
    for first, second in pairwise(deaths):
        if _is_one_stop(first, second):
            continue
        # Other ranks can train on for a while, until their launcher reports the one that died.
        is_conclusive = first.status is not None or first.is_stop or second.script or second.is_stop
        has_trained = bool(is_conclusive) and _has_trained_between(first.when, second.when)
        is_rerun = has_one_process and not (has_launcher and first.exception) and _died_again(first, second)
        if has_trained or is_rerun or _failed_again(first, second):
            boundaries.append(_Boundary(first.when.line + 1, first.when.advances, is_rerun))
    if deaths and _has_trained_anew(deaths[-1], training, has_one_process):
        boundaries.append(_Boundary(deaths[-1].when.line + 1, deaths[-1].when.advances))
    return boundaries


def _failed_again(first: Failure, second: Failure) -> bool:
    """Return whether training went on between an end that is final for the job, or for a rank, and another failure."""
    if second.when.advances - first.when.advances < _ADVANCES_TO_RECOVER:
        return False
    is_same_rank = second.who.rank == first.who.rank and second.exception is not None
    is_own = second.role >= Role.SYMPTOM and second.cause not in _SECOND_HAND
    return first.status is not None or first.is_stop or (is_same_rank and is_own)


def _is_termination_notice(failure: Failure) -> bool:
    """Return whether a process says that it was told to end, which does not show that others write to its log."""
    return failure.role == Role.ECHO and failure.cause == "cancelled" and failure.status is None


def _with_notices_merged(deaths: list[Failure]) -> list[Failure]:
    """Return one process's deaths, each placed at the notice of termination that follows it, if one does."""
    merged: list[Failure] = []
    for death in deaths:
        if merged and _is_termination_notice(death):
            merged[-1] = replace(merged[-1], when=death.when)
        else:
            merged.append(death)
    return merged


def _boundaries(failures: list[Failure], training: TrainingLog, has_ranks: bool) -> list[_Boundary]:
    deaths = [each for each in failures if each.ended_its_process and each.role > Role.HINT]
    own_deaths = [each for each in deaths if not _is_termination_notice(each)]
    has_one_process = not has_ranks and not any(each.role == Role.ECHO or each.copies > 1 for each in own_deaths)
    after_deaths = _after_deaths(deaths, training, has_one_process)
    if has_one_process:
        after_deaths += _after_deaths(_with_notices_merged(deaths), training, has_one_process)
    # A slow rank prints its opening lines after a fast one has died, but not after the launcher has given up.
    final = [each for each in deaths if has_one_process or each.status is not None or each.is_stop]
    return sorted(
        [_Boundary(when.line, when.advances, is_announced=True) for when in training.starts]
        + _after_repeated_openings(final, training)
        + list(set(after_deaths))
    )


def _is_same_incident(before: list[Failure], after: list[Failure]) -> bool:
    """Return whether these are the logs of several nodes, one after another, and not several runs."""
    hosts_before, hosts_after = ({each.who.host for each in part} - {None} for part in (before, after))
    clocks_before, clocks_after = ([each.when.clock for each in part if each.when.clock] for part in (before, after))
    if hosts_before and hosts_after and clocks_before and clocks_after:
        return hosts_before.isdisjoint(hosts_after) and abs(min(clocks_after) - min(clocks_before)) < _SAME_INCIDENT
    ranks_before, ranks_after = ({each.who.rank for each in part} - {None} for part in (before, after))
    have_other_ranks = bool(ranks_before and ranks_after) and ranks_before.isdisjoint(ranks_after)
    return have_other_ranks and max(each.role for each in after) <= Role.SILENT


def _is_a_later_stop(before: list[Failure], after: list[Failure]) -> bool:
    """Return whether all that follows is a stop, too long after the failures to be the clean-up after them."""
    clocks_before, clocks_after = ([each.when.clock for each in part if each.when.clock] for part in (before, after))
    is_later = bool(clocks_before and clocks_after) and min(clocks_after) - max(clocks_before) > _SAME_INCIDENT
    return is_later and after[0].is_stop


def _begins_a_run(boundary: _Boundary, before: list[Failure], after: list[Failure], training: TrainingLog) -> bool:
    if not any(each.fatal and each.role > Role.HINT for each in before):
        return False
    failed = [each for each in after if each.role > Role.HINT]
    advances = training.tracker.advances - boundary.advances
    finish = training.declared_finish
    has_finished = finish is not None and finish.when.line > boundary.line and (advances > 0 or boundary.is_announced)
    has_trained = advances >= _ADVANCES_TO_RECOVER or has_finished
    has_ended_anew = any(map(_is_new_failure, failed)) or (
        boundary.repeats_opening and _is_a_later_stop(before, failed)
    )
    has_run = boundary.is_proven or has_trained or has_ended_anew
    return has_run and not (failed and _is_same_incident(before, failed))


def _started_no_worker(failure: Failure) -> bool:
    traceback = (failure.exception.traceback or "") if failure.exception else ""
    return failure.cause == "rendezvous" and _STARTS_WORKERS in traceback and _RESTARTS_WORKERS not in traceback


def _of_another_launch(failures: list[Failure]) -> list[Failure]:
    """Return the failures of launchers that started no worker, if workers then joined and failed of something else."""
    last = max((each.when.line for each in failures if _started_no_worker(each)), default=None)
    if last is None:
        return []
    later = [each for each in failures if each.when.line > last and each.ended_its_process]
    had_workers = any(each.who.rank is not None and each.role > Role.HINT for each in later)
    causes = {each.cause for each in later if each.role >= Role.SYMPTOM}
    # Workers that failed to join may have missed those that the launcher did not start.
    if not had_workers or not causes or causes & _OF_JOINING:
        return []
    return [each for each in failures if each.when.line <= last and each.cause == "rendezvous"]


class _Survival:
    """Tells which failures in the last run of one log the job outlived."""

    def __init__(self, failures: list[Failure], training: TrainingLog, logs: LogEvents) -> None:
        self._training = training
        self._finish = training.finish()
        serious = [each for each in logs.failures if each.fatal and each.role > Role.HINT]
        self._nothing_died = all(each.in_background for each in failures if each.fatal and each.role > Role.HINT)
        self._finished_elsewhere = not serious and any(each.finish() for each in logs.trainings if each is not training)
        self._deaths = {(each.who.rank, each.when.advances) for each in failures if (each.status or 0) > 0}
        self._repeats = Counter((each.kind, each.who) for each in failures)
        self._moments: dict[object, set[int]] = {}
        for failure in failures:
            self._moments.setdefault((failure.kind, failure.who), set()).add(failure.when.advances)

    def outlived(self, failure: Failure) -> bool:
        if failure.exception and failure.fatal and (failure.who.rank, failure.when.advances) in self._deaths:
            return False  # Its launcher saw it end before training moved again, whatever the words around it say.
        is_identified = failure.who.pid is not None or failure.who.rank is not None
        if failure.exception and is_identified and not failure.script and not failure.quoted:
            is_routine = self._repeats[failure.kind, failure.who] >= _REPEATS_TO_RECOVER
            if is_routine and (failure.cause == "user_code" or failure.is_unrecognised):
                return True
        advances = self._training.tracker.advances - failure.when.advances
        return (
            self._outlived_fatal(failure, advances) if failure.ended_its_process else self._outlived(failure, advances)
        )

    def _outlived_fatal(self, failure: Failure, advances: int) -> bool:
        # Progress alone is not enough, because buffered output comes after the traceback and other ranks print on.
        finish = self._training.declared_finish
        has_finished = finish is not None and finish.when.line > failure.when.line
        has_trained_to_the_end = has_finished and advances >= _ADVANCES_TO_RECOVER
        if failure.exception is None:
            return has_trained_to_the_end and failure.cause not in STOPS
        if failure.handled and (advances > 0 or has_finished):
            return True
        recurs = len(self._moments[failure.kind, failure.who]) > 1
        return has_trained_to_the_end or (recurs and advances > 0)

    def _outlived(self, failure: Failure, advances: int) -> bool:
        if advances >= _ADVANCES_TO_RECOVER or (failure.handled and advances > 0) or self._finished_elsewhere:
            return True
        finishes = filter(None, [self._finish, self._training.declared_finish])
        if any(finish.when.line > failure.when.line for finish in finishes):
            return True
        if not self._nothing_died:
            return False
        is_library_thread = failure.thread and failure.location is None and failure.cause in _MINOR_IN_A_THREAD
        last_line = self._training.last_line
        lines_after = (last_line.line or 0) - failure.when.line if last_line else 0
        is_long_past = failure.exception is not None and lines_after > _LINES_TO_RECOVER
        return bool(is_library_thread or is_long_past or (failure.in_background and self._finish))


def _has_ranks(logs: LogEvents) -> bool:
    members = [each for each in logs.others if isinstance(each, Members)]
    if any(each.world > 1 or any(who.rank for who in each.ranks) for each in members):
        return True
    return bool(logs.signalled_pids) or any(each.who.local or each.who.task for each in logs.failures)


def last_attempt(logs: LogEvents) -> Timeline:
    timeline = Timeline([])
    has_ranks = _has_ranks(logs)
    by_source: dict[int, list[Failure]] = {}
    for failure in logs.failures:
        by_source.setdefault(failure.when.source, []).append(failure)
    first_lines: dict[int, int] = {}
    for source, failures in by_source.items():
        training = logs.trainings[source]
        for boundary in _boundaries(failures, training, has_ranks)[-200:]:
            before = [each for each in failures if each.when.line < boundary.line]
            after = failures[len(before) :]
            if _begins_a_run(boundary, before, after, training):
                timeline.earlier_attempts.append(before)
                first_lines[source] = boundary.line
                failures = after
        if foreign := _of_another_launch(failures):
            timeline.earlier_attempts.append(foreign)
            dropped = set(map(id, foreign))
            failures = [each for each in failures if id(each) not in dropped]
        survival = _Survival(failures, training, logs)
        for failure in failures:
            if survival.outlived(failure):
                timeline.survived.append(failure)
            elif failure.handled and not failure.fatal:
                timeline.events.append(replace(failure, role=Role.HINT))
            else:
                timeline.events.append(failure)
    for event in logs.others:
        if isinstance(event, Members | Remark) or event.when.line >= first_lines.get(event.when.source, 0):
            timeline.events.append(event)
    return timeline
