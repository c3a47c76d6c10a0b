"""Following the waits through all process groups ends at a stuck rank, a mismatch, a cycle or the network."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice

from trainsitter.diagnosis.hypotheses.hypothesis import Basis, Hypothesis, different_collective
from trainsitter.diagnosis.hypotheses.stall import blame_stacks
from trainsitter.diagnosis.hypotheses.wording import describe_call, describe_followers, describe_version
from trainsitter.diagnosis.timeline.timeline import Timeline
from trainsitter.diagnosis.timeline.wait_graph import Wait, WaitGraph
from trainsitter.model.collectives import Call
from trainsitter.model.evidence import Failure, PeerLoss
from trainsitter.model.units import format_ranks
from trainsitter.stacks.wait_chains import file_and_line

_OVERTAKEN = "never finished {}, which the rest of that group did finish"
_MOST_DESCRIBED = 3
_MOST_COMPARED = 64
_LONGEST_CONTEXT = 16
_ADVICE_FOR_THE_DEVICE = (
    "Check that rank's GPU (`dmesg -T` for an Xid); CUDA_LAUNCH_BLOCKING=1 shows a kernel that hangs."
)
_ADVICE_FOR_THE_FABRIC = (
    "No rank's code is at fault: check the links and the GPUs of these ranks, with NCCL_DEBUG=INFO."
)


def _names(timeline: Timeline, ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    if known := [rank for rank in ranks if rank >= 0]:
        return format_ranks(known)
    who = timeline.rank(ranks[0]).who
    return f"pid {who.pid} on {who.host}" if who.pid else "other ranks"


def _blame(timeline: Timeline, cause: str, ranks: Collection[int], summary: str, notes: list[str]) -> Hypothesis:
    """Ranks are culprits only as a minority. A majority is still said to have failed alike."""
    states = [timeline.rank(rank) for rank in sorted(ranks)]
    cited = [*sorted(ranks)[:_MOST_DESCRIBED], *islice(timeline.wait_graph.waits_of, 1)]
    is_minority = len(states) == 1 or 2 * len(states) <= timeline.wait_graph.world
    return Hypothesis(
        cause,
        Basis.WAIT_GRAPH,
        culprits=[state.culprit for state in states if is_minority],
        alike=frozenset(rank for rank in ranks if len(ranks) > 1 and rank >= 0),
        summary=summary,
        location=states[0].location if states else None,
        citations=[citation for rank in cited for citation in timeline.record_citations(rank)],
        notes=notes,
    )


def _left_behind_in(wait: Wait, graph: WaitGraph) -> tuple[list[int], str]:
    """Return the ranks that stand out in a collective which all have reached, and how they do."""
    if len(wait.finished) >= len(wait.calls) and (wait.call.name or not graph.overtaken.keys().isdisjoint(wait.calls)):
        return list(wait.calls), _OVERTAKEN
    not_started = [rank for rank, call in wait.calls.items() if not call.has_started]
    if len(not_started) < len(wait.calls):
        return not_started, "never started {}, which the rest of that group did start"
    # Hosts whose devices wait alike run ahead alike, up to the same line that needs a result.
    entered = {rank: graph.progress(rank, wait.call.group).entered or 0 for rank in wait.calls}
    lowest, highest = min(entered.values()), max(entered.values())
    stopped = [rank for rank, count in entered.items() if count == lowest < highest]
    is_minority = 2 * len(stopped) <= len(entered) and not graph.is_partial
    return stopped if is_minority else [], "stopped in {}, while the rest of that group went on enqueuing"


def _never_finished(timeline: Timeline) -> dict[int, tuple[Call, str]]:
    """Return the ranks whose device failed in a collective, each with that call and a template that says how."""
    graph = timeline.wait_graph
    on_a_device = {rank for rank, record in graph.records.items() if not record.is_gloo}
    far_behind = {rank for rank, calls in graph.overtaken.items() if len(calls) > 1} & on_a_device
    found = {rank: (graph.overtaken[rank][0], _OVERTAKEN) for rank in far_behind}
    for wait in graph.waits:
        if (
            not (wait.absent or wait.call.is_p2p)
            and far_behind.isdisjoint(wait.calls)
            and on_a_device >= wait.calls.keys()
        ):
            ranks, template = _left_behind_in(wait, graph)
            found |= {rank: (wait.calls[rank], template) for rank in ranks}
    return found


def _not_needed_yet(timeline: Timeline, free: list[int]) -> list[int]:
    """The peers of a stuck rank may all be held up by another before they come to need it."""
    graph = timeline.wait_graph
    seen = [rank for rank, state in timeline.ranks.items() if state.stack and rank not in graph.waits_of]
    are_few = len(free) <= graph.world // 4
    return seen + [rank for rank in free if are_few and not graph.records[rank].is_gloo]


def _idle(timeline: Timeline) -> list[int]:
    """Return the ranks that hold others up, and wait for nobody themselves."""
    graph = timeline.wait_graph
    free = [rank for rank in graph.records if rank not in graph.waits_of and (rank >= 0 or timeline.rank(rank).who.pid)]
    needed = [rank for rank in free if rank in graph.waits_for]
    if graph.waits and not graph.is_partial:
        needed += _not_needed_yet(timeline, free)
    # The record does not show a rank that waits for the store, for a new communicator or for a transfer on gloo.
    outside = {rank for rank in needed if not timeline.rank(rank).is_in_collective}
    if outside or (graph.is_partial and timeline.stalled):
        return sorted(outside)
    return sorted({rank for rank in needed if rank in graph.waits_for and rank in graph.records})


def _missing(timeline: Timeline, has_other_culprits: bool) -> list[int]:
    """Return the ranks that left no record, if they are few and the others may be waiting for them."""
    graph = timeline.wait_graph
    lost = {event.who.rank for event in timeline.all(PeerLoss)}
    missing = [rank for rank in range(graph.world) if rank not in graph.records and not timeline.rank(rank).is_waiting]
    if len(missing) > max(1, graph.world // (8 if graph.is_partial else 4)):
        missing = [rank for rank in missing if rank in lost]
    if not has_other_culprits:
        return (
            missing
            if graph.waits and (graph.waits_for or not all(wait.knows_all_members for wait in graph.waits))
            else []
        )
    # With another culprit at hand, it must be all that some collective lacks.
    unrecorded = set(missing)
    waits = [wait for wait in graph.waits if not wait.call.is_p2p and unrecorded.issuperset(wait.absent)]
    return sorted({rank for wait in waits for rank in wait.absent})


def _what_it_failed_to_do(timeline: Timeline, rank: int, unfinished: tuple[Call, str] | None) -> str:
    graph = timeline.wait_graph
    if unfinished is not None:
        return unfinished[1].format(describe_call(unfinished[0], graph))
    waits = graph.waits_for.get(rank)
    if rank not in graph.records:
        record = "did not answer" if timeline.stalled else "left no record"
        return f"{record}, and {describe_call(waits[0].call, graph)} cannot finish" if waits else record
    if not waits:
        return "stopped outside any collective"
    call = waits[0].call
    if call.is_p2p:
        return f"never {'sent to' if call.name == 'recv' else 'received from'} {_names(timeline, waits[0].calls)}"
    return f"never entered {describe_call(call, graph)}"


def _with_stacks(hypothesis: Hypothesis, ranks: list[int], timeline: Timeline) -> Hypothesis:
    """Say where the ranks are stuck, if their stacks were taken."""
    states = [timeline.rank(rank) for rank in ranks]
    if not all(state.stack for state in states):
        return hypothesis
    seen = blame_stacks(states, timeline)
    return replace(seen, basis=hypothesis.basis, citations=hypothesis.citations, notes=[*hypothesis.notes, *seen.notes])


def _stuck_ranks(timeline: Timeline) -> Hypothesis | None:
    unfinished = _never_finished(timeline)
    found = {*_idle(timeline), *unfinished}
    ranks = sorted(found.union(_missing(timeline, bool(found))))
    if not ranks:
        return None
    alike: dict[str, list[int]] = {}
    for rank in ranks:
        alike.setdefault(_what_it_failed_to_do(timeline, rank, unfinished.get(rank)), []).append(rank)
    failures = [
        f"{_names(timeline, group)} {text if len(group) == 1 else text.replace(' its ', ' their ')}"
        for text, group in list(alike.items())[:_MOST_DESCRIBED]
    ]
    summary = f"hang: {failures[0]}" if len(alike) == 1 else f"hang: {_names(timeline, ranks)} hold the others up"
    sentences = [f"{text[0].upper()}{text[1:]}." for text in failures]
    note = " ".join([*sentences, describe_followers(ranks, timeline.wait_graph)]).strip()
    hypothesis = _blame(timeline, "hang", ranks, summary, [note])
    if ranks[0] in unfinished:
        return replace(hypothesis, location=unfinished[ranks[0]][0].location, advice=[_ADVICE_FOR_THE_DEVICE])
    return _with_stacks(hypothesis, ranks, timeline)


def _breaks_in_routine(order: str) -> int:
    """Count the calls that came where, twice or more before, something else had always come."""
    breaks = 0
    for end in range(1, len(order)):
        past = order[:end]
        for length in range(1, min(_LONGEST_CONTEXT, end) + 1):
            context = past[-length:]
            if past.count(context, 0, end - 1) < 2:
                break
            if context + order[end] not in past:
                breaks += 1
                break
    return breaks


def _out_of_routine(timeline: Timeline, ranks: Collection[int]) -> list[int]:
    """Return those of the ranks that broke their own order of calls more often than the others did."""
    if len(ranks) > _MOST_COMPARED:
        return []
    breaks = {rank: _breaks_in_routine(timeline.wait_graph.records[rank].order) for rank in ranks}
    return [rank for rank in ranks if breaks[rank] > min(breaks.values())]


def _versions(wait: Wait, timeline: Timeline) -> dict[int, Call]:
    """Return each rank's version of the collective. On gloo, a rank may have failed out of it already."""
    records = [timeline.wait_graph.records[rank] for rank in wait.finished]
    place = (wait.call.group, wait.call.number)
    return wait.calls | {
        each.rank: each.last for each in records if each.last and (each.last.group, each.last.number) == place
    }


def _mismatch_in(calls: dict[int, Call], timeline: Timeline) -> Hypothesis | None:
    versions = Counter((call.name, call.size) for call in calls.values() if call.name)
    if len(versions) < 2:
        return None
    (usual, most), (_, second_most) = versions.most_common(2)
    odd = [rank for rank, call in calls.items() if (call.name, call.size) != usual]
    if most == second_most:
        new_sizes = [rank for rank, call in calls.items() if call.size_is_new]
        has_one_name = len({name for name, _ in versions}) == 1
        odd = new_sizes if has_one_name else _out_of_routine(timeline, calls)
        odd = odd if len(odd) < len(calls) else []
    shown = calls[odd[0]] if odd else next(iter(calls.values()))
    sides: dict[bool, list[int]] = {True: [], False: []}
    for rank, call in calls.items():
        sides[(call.name, call.size) == (shown.name, shown.size)].append(rank)
    note = "; ".join(f"{format_ranks(ranks)} called {describe_version(calls[ranks[0]])}" for ranks in sides.values())
    is_same_call = calls[sides[False][0]].name == shown.name
    what = "brought another shape to" if is_same_call else "made a different call in place of"
    place = describe_call(calls[sides[False][0]], timeline.wait_graph)
    summary = f"{format_ranks(odd)} {what} {place}" if odd else f"the ranks disagree about {place}"
    return replace(_blame(timeline, "desync", odd, summary, [f"R{note[1:]}."]), location=shown.location)


def mismatch(timeline: Timeline) -> Hypothesis | None:
    graph = timeline.wait_graph
    collectives = [_versions(wait, timeline) for wait in graph.waits if not wait.call.is_p2p]
    ended: dict[object, dict[int, Call]] = {}
    for rank, record in graph.records.items():
        if record.last:
            ended.setdefault((record.last.group, record.last.number), {})[rank] = record.last
    return next(filter(None, (_mismatch_in(calls, timeline) for calls in [*collectives, *ended.values()])), None)


def _fewest_to_blame(cycle: list[Wait], ranks: set[int]) -> list[int]:
    """Return the smallest set of ranks whose skipping a call explains the cycle, if only one set is smallest."""
    options = [((len(wait.absent), len(wait.calls)), sorted(ranks.intersection(wait.absent))) for wait in cycle]
    smallest = min(size for size, _ in options)
    best = {tuple(absent) for size, absent in options if size == smallest}
    return list(best.pop()) if len(best) == 1 else []


def _describe_wait(wait: Wait, timeline: Timeline) -> str:
    where = f" at {file_and_line(wait.call.location)}" if wait.call.location else ""
    verb = "waits" if len(wait.calls) == 1 else "wait"
    call = describe_call(wait.call, timeline.wait_graph)
    return f"{format_ranks(wait.calls)} {verb} in {call}{where} for {format_ranks(wait.absent)}"


def _cycle(timeline: Timeline) -> Hypothesis | None:
    graph = timeline.wait_graph
    cycle = graph.cycle()
    if not cycle or graph.is_partial:
        return None
    ranks = {rank for wait in cycle for rank in wait.absent} & {rank for wait in cycle for rank in wait.calls}
    # On gloo a rank can wait only inside torch, so one that stands elsewhere has merely left a call running.
    states = [timeline.rank(rank) for rank in sorted(ranks) if graph.records[rank].is_gloo]
    if elsewhere := [state for state in states if state.stack and not state.is_waiting]:
        return replace(blame_stacks(elsewhere, timeline), basis=Basis.WAIT_GRAPH)
    odd = _out_of_routine(timeline, ranks) or _fewest_to_blame(cycle, ranks)
    note = "; ".join(_describe_wait(wait, timeline) for wait in cycle[: _MOST_DESCRIBED + 1])
    summary = f"{format_ranks(ranks)} wait for each other in different collectives"
    if odd:
        summary = different_collective(odd)
    hypothesis = _blame(timeline, "desync", odd, summary, [f"R{note[1:]}."])
    location = graph.waits_of[min(odd or ranks)][0].call.location
    return replace(hypothesis, location=location or hypothesis.location)


def _all_arrived(timeline: Timeline) -> Hypothesis | None:
    graph = timeline.wait_graph
    complete = [wait for wait in graph.waits if not wait.absent and wait.knows_all_members]
    if not complete:
        return None
    wait = complete[0]
    ranks = [*wait.calls, *([] if wait.call.peer is None else [wait.call.peer])]
    who = "all ranks" if len(ranks) == graph.world else format_ranks(ranks)
    summary = f"hang: {who} entered {describe_call(wait.call, graph)}, and none finished it"
    hypothesis = replace(_blame(timeline, "hang", [], summary, []), advice=[_ADVICE_FOR_THE_FABRIC])
    # Counters do not show whether the ranks made the same call.
    return hypothesis if wait.call.name else replace(hypothesis, basis=Basis.INDISTINCT_STACKS)


def _died_of_a_mismatch(timeline: Timeline) -> Hypothesis | None:
    """Gloo aborts the rank that is sent more than it expects, which leaves only the records of its peers."""
    graph = timeline.wait_graph
    unrecorded = [rank for rank in range(graph.world) if rank not in graph.records]
    aborted = [
        rank for rank in unrecorded if timeline.rank(rank).failed_in_collective and not timeline.rank(rank).complaint
    ]
    if len(aborted) != 1:
        return None
    (dead,) = aborted
    calls = {
        rank: each.last for rank, each in graph.records.items() if each.last and dead in graph.members(each.last.group)
    }
    changed = [rank for rank, call in calls.items() if call.size_is_new]
    if len(changed) == 1:
        call = calls[changed[0]]
        summary = f"rank {changed[0]} brought another shape to {describe_call(call, graph)}"
        note = f"Rank {changed[0]} called {describe_version(call)}, and rank {dead} expected less."
        return replace(_blame(timeline, "desync", changed, summary, [note]), location=call.location)
    if changed or not calls or unrecorded != aborted:
        return None
    note = f"Rank {dead} expected less than it was sent, and its peers used their usual shapes."
    hypothesis = _blame(timeline, "desync", aborted, f"rank {dead} brought another shape to a collective", [note])
    return replace(hypothesis, location=timeline.rank(dead).failed_in_collective)


def propose(timeline: Timeline, root: Failure | None) -> list[Hypothesis]:
    if not timeline.wait_graph.records or not (timeline.stands_still(root) or (root and root.is_complaint)):
        return []
    if root is not None and root.cause == "desync":
        found = mismatch(timeline) or _died_of_a_mismatch(timeline) or _cycle(timeline)
    elif root is not None and root.cause != "hang" and not timeline.stands_still(root):
        found = mismatch(timeline)  # The ranks lost a peer, and did not wait long enough for their positions to tell.
    else:
        found = mismatch(timeline) or _stuck_ranks(timeline) or _cycle(timeline) or _all_arrived(timeline)
    return [found] if found else []
