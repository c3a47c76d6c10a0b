"""Makes the replies of `show --brief` and `wait --for`, and cuts them to under 4 KB."""

import shlex
from typing import Any

import msgspec
from msgspec.structs import replace

from trainsitter import redact
from trainsitter.model.replies import Brief
from trainsitter.model.run import Run
from trainsitter.model.verdict import Verdict, make_verdict, no_hang
from trainsitter.store.events import DEFAULT_CURSOR
from trainsitter.store.runs import to_json

_MOST_BYTES = 3999
# Each row has the bytes of a text and the items of a list that are kept. The first row that fits is used.
_LIMITS = [(1000, 16), (600, 8), (400, 5), (300, 3), (200, 3), (160, 2), (100, 1), (40, 1), (40, 0)]
_NEVER_CUT = ("id", "more")
_CUT_LAST = ("summary", "message", "advice", "file", "cwd")
"""These say what happened, where, and what to do, so they get twice the room."""
_LONGEST_REFERENCE = 150


def verdict_so_far(run: Run) -> Verdict:
    """Return the run's verdict, or one with the outcome `unknown` that says why there is none."""
    if run.verdict is not None:
        return run.verdict
    if not run.active:
        advice = ["Check whether its machine was restarted, and whether the job still runs there."]
        verdict = make_verdict("unknown", "its supervisor vanished", "guess", outcome="unknown", advice=advice)
    elif run.state == "waiting":
        verdict = no_hang(f"waiting for {run.waiting_for or 'its turn'}")
    else:
        verdict = run.stall or no_hang("still running")
    return replace(verdict, warnings=run.warnings[::-1])  # the latest come first, so that they survive a cut


def _more_commands(run: Run, verdict: Verdict, reference: str, attempt: int | None, cursor: str) -> list[str]:
    name = shlex.quote(redact.mask(reference))
    name = name if len(to_json(name)) <= _LONGEST_REFERENCE else "RUN"
    earlier = f" --attempt {attempt}" if attempt and attempt < run.attempts else ""
    commands = [f"trainsitter show {name} --json", f"trainsitter logs {name}{earlier} --tail 50 --json"]
    if run.stall or verdict.cause in ("hang", "desync"):
        commands.append(f"trainsitter stacks {name} --json")
    if run.active and reference == run.id:
        own_cursor = "" if cursor == DEFAULT_CURSOR else f" --cursor {cursor}"
        commands.append(f"trainsitter wait {name} --for hang,warning,retry,end{own_cursor} --json")
    return commands


def brief_of(
    run: Run, reference: str, verdict: Verdict | None = None, attempt: int | None = None, cursor: str = DEFAULT_CURSOR
) -> Brief:
    """`reference` names the run in commands. The other arguments are those of an event, if there is one."""
    verdict = verdict or verdict_so_far(run)
    return Brief(
        id=run.id,
        name=run.name,
        state=run.state,
        cause=run.cause,
        cwd=run.cwd,
        attempts=run.attempts,
        step=run.step,
        total=run.total,
        metrics=dict(sorted(run.metrics.items(), key=lambda item: item[0] not in ("loss", "eval_loss"))),
        waiting_for=run.waiting_for,
        hung=run.active and run.stall is not None,
        verdict=verdict,
        culprit_count=len(verdict.culprits),
        victim_count=len(verdict.victims),
        more=_more_commands(run, verdict, reference, attempt, cursor),
    )


def cut_text(text: str, size: int) -> str:
    """Return the text without its middle, if it takes more than `size` bytes in JSON."""
    kept, half = text, size // 2
    while half and len(to_json(kept)) > size:
        kept = f"{text[:half]}…{text[-half:]}" if len(text) > 2 * half else text
        half = half * 7 // 8
    return kept


def _cut(value: Any, field: str, size: int, items: int) -> Any:
    if field in _NEVER_CUT:
        return value
    if isinstance(value, str):
        return cut_text(value, 2 * size if field in _CUT_LAST else size)
    if isinstance(value, list):
        return [_cut(each, field, size, items) for each in value[: 4 * items if field == "victims" else items]]
    if field in ("metrics", "frameworks"):  # their keys are the job's own words
        kept = list(value.items())[: 2 * items]
        return {cut_text(name, size): _cut(each, "", size, items) for name, each in kept}
    if isinstance(value, dict):
        return {name: _cut(each, name, size, items) for name, each in value.items()}
    return value


def json_line(value: object) -> bytes:
    return msgspec.json.format(to_json(value), indent=-1) + b"\n"


def brief_json(brief: Brief) -> bytes:
    """Return one line of JSON, of fewer than 4,000 bytes."""
    data = json_line(brief)
    whole = msgspec.to_builtins(replace(brief, shortened=True))
    for size, items in _LIMITS:
        if len(data) <= _MOST_BYTES:
            break
        data = json_line(_cut(whole, "", size, items))
    return data
