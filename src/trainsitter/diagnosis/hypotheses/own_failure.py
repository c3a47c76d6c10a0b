"""The root failure happened to the process that reported it, or to several processes alike."""

from collections import Counter
from dataclasses import replace

from trainsitter.diagnosis.hypotheses.hypothesis import Basis, Hypothesis
from trainsitter.diagnosis.timeline.timeline import Timeline
from trainsitter.diagnosis.timeline.victims import may_be_transport_error
from trainsitter.model.causes import ABOUT_PEERS, STOPS
from trainsitter.model.evidence import Failure, Members, Role, Who
from trainsitter.model.units import format_ranks
from trainsitter.model.verdict import Culprit

_SPREADS_TO_PEERS = {"gpu_fault", "gpu_hardware", "gpu_setup", *ABOUT_PEERS, *STOPS}


def _same_failures(timeline: Timeline, root: Failure) -> list[Failure]:
    """Return the root, and then the other reports of the same failure."""
    least_role = max(Role.SILENT, min(root.role, Role.SYMPTOM))
    same = [each for each in timeline.failures if each.cause == root.cause and each.role >= least_role]
    if root.is_unrecognised:
        same = [each for each in same if each.kind == root.kind]
    if root.status is not None and root.cause != "native_crash":
        same = [each for each in same if each.status in (root.status, None)]
    same = [each for each in same if each.when.observed] or same
    return [root, *(each for each in same if each is not root)]


def _is_on_several_processes(timeline: Timeline, same: list[Failure]) -> bool:
    tracebacks = [each for each in same if each.who.rank is None and each.exception and each.fatal and not each.quoted]
    # One process can print its traceback twice, for example through a logger and then on its way out.
    if timeline.has_several_processes and max(Counter(each.kind for each in tracebacks).values(), default=0) > 1:
        return True
    if any(each.who.rank is not None for each in same):
        return False
    processes = {(each.who.host, each.who.pid) for each in same if each.who.pid and not each.in_background}
    return len(processes) > 1 or any(each.copies > 1 for each in same)


def _independent_failures(timeline: Timeline, root: Failure) -> dict[int, Failure]:
    """Return the ranks that died of another exception, which the loss of a peer cannot have caused."""
    found: dict[int, Failure] = {}
    for each in timeline.failures:
        if each.who.rank is None or each.who.rank == root.who.rank or timeline.rank(each.who.rank).complaint:
            continue
        is_own = each.role == Role.CAUSE and each.cause not in _SPREADS_TO_PEERS and not may_be_transport_error(each)
        if is_own and each.exception and each.ended_its_process and root.when.seconds_before(each.when) < 5:
            found.setdefault(each.who.rank, each)
    return found


def _on_one_rank(timeline: Timeline, same: list[Failure], base: Hypothesis) -> Hypothesis:
    ranked = [each for each in same if each.who.rank is not None]
    others = _independent_failures(timeline, ranked[0])
    return replace(
        base,
        confidence="likely" if all(each.who.rank_is_guessed for each in ranked) else None,
        culprits=[timeline.culprit(each.who) for each in [ranked[0], *others.values()]],
        notes=[f"{format_ranks(others).capitalize()} also failed, of another error."] if others else [],
    )


def _on_several_ranks(timeline: Timeline, ranks: dict[int, Who], base: Hypothesis) -> Hypothesis:
    """They are culprits only if at least as many others did not fail alike, and lost them."""
    complainers = [rank for rank, state in timeline.ranks.items() if state.complaint and rank not in ranks]
    culprits = [timeline.culprit(who) for who in ranks.values()] if len(complainers) >= len(ranks) else []
    note = f"{format_ranks(ranks).capitalize()} failed alike."
    return replace(base, culprits=culprits, alike=frozenset(ranks), notes=[note])


def _on_the_rank_that_raised(timeline: Timeline, base: Hypothesis) -> Hypothesis | None:
    """A GPU kernel's assertion or a daemon's report has no rank prefix, but the exception that follows has."""
    raised = [each for each in timeline.failures if each.role >= Role.SYMPTOM and each.exception and each.fatal]
    by_rank = {each.who.rank: each for each in raised if each.cause != "hang"}
    if len(by_rank) != 1 or None in by_rank:
        return None
    (failure,) = by_rank.values()
    confidence = "likely" if failure.who.rank_is_guessed else base.confidence
    return replace(
        base, confidence=confidence, culprits=[timeline.culprit(failure.who)], citations=failure.citations[:1]
    )


def _on_the_rank_left_over(timeline: Timeline, base: Hypothesis) -> Hypothesis | None:
    """The error has no rank prefix, and all ranks but one complained of another."""
    complainers = {each.who.rank for each in timeline.complaints}
    world = max((members.world for members in timeline.all(Members)), default=0)
    if None in complainers or not complainers or len(left_over := set(range(world)) - complainers) != 1:
        return None
    return replace(base, confidence="likely", culprits=[timeline.rank(min(left_over)).culprit])


def _on_the_rank_that_ended(timeline: Timeline, root: Failure, base: Hypothesis) -> Hypothesis:
    """No line has a rank prefix, but a launcher saw who ended. Ranks that complained of others are left out."""
    echoes = [each for each in timeline.failures if each.role == Role.ECHO]
    complainers = {each.who.rank for each in echoes if each.status is None}
    ends = [each for each in timeline.failures if each.status is not None and each.role != Role.ECHO]
    ends = [each for each in ends if each.who.rank not in {None, *complainers}]
    if root.when.observed or not ends:
        return replace(base, culprits=[timeline.culprit(root.who)])
    first = max(ends, key=lambda each: each.ended_first)
    if len({each.who.rank for each in ends}) > 1 and not (first.ended_first and None in complainers):
        return base
    confidence = "likely" if None in complainers or first.who.rank_is_guessed else base.confidence
    return replace(base, confidence=confidence, culprits=[timeline.culprit(first.who)], citations=first.citations[:1])


def _locate(timeline: Timeline, root: Failure, base: Hypothesis) -> Hypothesis:
    same = _same_failures(timeline, root)
    ranks: dict[int, Who] = {}
    for each in same:
        if each.who.rank is not None:
            ranks.setdefault(each.who.rank, each.who)
    if len(ranks) > 1:
        return _on_several_ranks(timeline, ranks, base)
    if len(hosts := {each.who.host for each in same}) > 1 and timeline.nodes:
        return replace(base, notes=[f"{len(hosts)} nodes failed alike."])
    if _is_on_several_processes(timeline, same):
        return replace(base, notes=["Several processes failed alike."])
    if ranks:
        return _on_one_rank(timeline, same, base)
    is_only_a_line = root.exception is None and root.status is None
    raised = _on_the_rank_that_raised(timeline, base) if is_only_a_line else None
    return raised or _on_the_rank_left_over(timeline, base) or _on_the_rank_that_ended(timeline, root, base)


def propose(timeline: Timeline, root: Failure | None) -> list[Hypothesis]:
    if root is None:
        return []
    says_why = root.role >= Role.SYMPTOM and root.cause not in ("unknown", *ABOUT_PEERS)
    base = Hypothesis(root.cause, Basis.OBSERVED if says_why else Basis.WORDING, confidence=None)
    if root.is_complaint:
        return [replace(base, basis=Basis.WORDING)]
    if root.wording.accused_rank is not None:
        return [replace(base, culprits=[timeline.culprit(Who(root.wording.accused_rank))])]
    if root.cause == "node_failure" or root.stop_request:
        hosts = [each.wording.lost_host for each in [root, *timeline.failures] if each.wording.lost_host]
        return [replace(base, culprits=[Culprit(host=host) for host in hosts[:1]])]
    was_seen_to_end = root.status is not None and root.when.observed and root.who.rank is not None
    is_own = root.wording.needs_no_peer and root.ended_first and root.exception is not None
    if root.cause in STOPS | ABOUT_PEERS and not (was_seen_to_end or is_own):
        return [base]
    return [_locate(timeline, root, base)]
