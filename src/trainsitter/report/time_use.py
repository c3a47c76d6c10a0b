"""Lays out where time goes: in a step, by rank, and over the run's life, in order."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import asdict

from trainsitter import redact
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.performance import RANK_SHARES, TIME_SPANS, Performance, RankShares, TimeSpan
from trainsitter.model.run import Run
from trainsitter.model.units import format_duration
from trainsitter.render.performance import PARTS

_USES = {
    "useful": "Steps that were kept",
    "startup": "Starting and ending",
    "stalled": "Stalled",
    "restarting": "Failing and restarting",
    "redone": "Steps done twice",
}
_MOST_RANKS = 16
_MOST_ATTEMPTS = 12


class Part(NamedTuple):
    """A piece of a bar."""

    kind: str
    percent: float
    label: str


class Bar(NamedTuple):
    name: str
    note: str
    parts: list[Part]
    is_culprit: bool = False

    @property
    def text(self) -> str:
        return ", ".join(part.label for part in self.parts)


@dataclass
class StepTime:
    performance: Performance
    bars: list[Bar]
    """The mean of all ranks comes first."""

    @property
    def rare_parts(self) -> list[Part]:
        """Return the kinds that show in a rank's bar but are too small for the mean, for the legend."""
        kinds = {part.kind for bar in self.bars for part in bar.parts} - {part.kind for part in self.bars[0].parts}
        return [Part(kind, 0, label) for kind, label in PARTS.items() if kind in kinds]


@dataclass
class Life:
    share: float
    advice: list[str]
    totals: list[Part]
    strip: list[Part]
    """This is empty for a run that was stored without the order of its time."""
    attempts: list[tuple[Part, Bar]]
    """Each attempt's length on the strip, and its own totals."""
    length: str


def _step_parts(shares: dict[str, float]) -> list[Part]:
    return [
        Part(kind, round(100 * shares[kind], 1), f"{label} {shares[kind]:.0%}")
        for kind, label in PARTS.items()
        if shares.get(kind, 0) >= 0.005
    ]


def _rank_bars(ranks: list[RankShares], culprit: int | None) -> list[Bar]:
    """Give each rank a bar. Of too many, those that wait least get one, since they set the pace."""
    by_pace = sorted(ranks, key=lambda each: (each.rank != culprit, each.parts.get("waiting", 0)))
    kept = len(ranks) if len(ranks) <= _MOST_RANKS else _MOST_RANKS // 2
    has_hosts = len({each.host for each in ranks}) > 1
    bars = []
    for each in sorted(by_pace[:kept], key=lambda each: each.rank):
        host = redact.mask(each.host)[:80] if has_hosts else ""
        bars.append(Bar(f"rank {each.rank}", host, _step_parts(each.parts), each.rank == culprit))
    if rest := by_pace[kept:]:
        mean = {kind: fmean(each.parts.get(kind, 0) for each in rest) for kind in PARTS}
        bars.append(Bar(f"{len(rest):,} others", "", _step_parts(mean)))
    return bars


def step_time(run: Run, nodes: list[Path]) -> StepTime | None:
    if run.performance is None or not (whole := _step_parts(run.performance.breakdown)):
        return None
    # Before the nodes knew which of them sums up all samples, others may have written a part.
    ranks = max((read_optional(node / RANK_SHARES, list[RankShares]) or [] for node in nodes), key=len)
    if len(ranks) < 2:
        return StepTime(run.performance, [Bar("A step", "", whole)])
    return StepTime(run.performance, [Bar("All ranks", "", whole), *_rank_bars(ranks, run.performance.rank)])


def _life_part(use: str, seconds: float, total: float) -> Part:
    return Part(use, round(100 * seconds / total, 3), f"{_USES[use]} {format_duration(seconds)}")


def _totals(spans: list[TimeSpan], total: float) -> list[Part]:
    sums = {use: sum(span.seconds for span in spans if span.use == use) for use in _USES}
    return [_life_part(use, seconds, total) for use, seconds in sums.items() if seconds >= 0.05]


def _attempts(spans: list[TimeSpan], total: float, run: Run) -> list[tuple[Part, Bar]]:
    """Return the latest attempts. Earlier ones share the first entry."""
    endings = {past.number: past.summary for past in run.history}
    endings.setdefault(run.attempts, run.verdict.summary if run.verdict else run.state)
    first_alone = spans[-1].attempt - _MOST_ATTEMPTS + 2
    found = []
    for _, group in groupby(spans, lambda span: max(span.attempt, first_alone - 1)):
        own = list(group)
        first, last = own[0].attempt, own[-1].attempt
        name = str(last) if first == last else f"{first}-{last}"
        length = Part("attempt", round(100 * sum(span.seconds for span in own) / total, 3), name)
        ending = endings.get(last, "") if first == last else ""
        found.append((length, Bar(f"Attempt {name}", ending[:300], _totals(own, total))))
    return found


def life(run: Run, nodes: list[Path]) -> Life | None:
    if run.goodput is None or not (total := sum((seconds := asdict(run.goodput.seconds)).values())):
        return None
    spans = next(filter(None, (read_optional(node / TIME_SPANS, list[TimeSpan]) for node in nodes)), [])
    counted = sum(span.seconds for span in spans)
    if spans and total - counted >= 0.05:  # the run's last moments come after the last count
        spans.append(TimeSpan(spans[-1].attempt, "startup", total - counted))
    total = max(total, counted)
    return Life(
        share=run.goodput.share,
        advice=run.goodput.advice,
        totals=[_life_part(use, seconds[use], total) for use in _USES if seconds[use] >= 0.05],
        strip=[_life_part(span.use, span.seconds, total) for span in spans if span.seconds],
        attempts=_attempts(spans, total, run) if spans else [],
        length=format_duration(total),
    )
