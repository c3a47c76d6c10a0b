"""Formats the differences between two runs: as a table, and as the one line of a verdict."""

import re
from collections.abc import Sequence

from trainsitter.model.provenance import Change
from trainsitter.model.run import Run
from trainsitter.render.style import COLOURS, MARKS, one_line, paint
from trainsitter.render.tables import render_table

_LINE_LENGTH = 220
_MOST_OF_A_KIND = 40
_ABSENT = {"environment": "unset", "loss": "NaN", "outcome": "none"}
# The verdict names these packages before others.
_MAIN_PACKAGE = re.compile(
    r"torch|jax|tensorflow|transformers|trl|peft|accelerate|deepspeed|vllm|sglang|ray|verl|(?:pytorch-)?lightning|numpy"
    r"|megatron-core|transformer-engine|flash-attn|triton|datasets|bitsandbytes|unsloth|nvidia-nccl-cu\d+"
)
# These change often and harmlessly, so the verdict names them last.
_MINOR_NAME = re.compile(r"host|kernel|folder|executable|PATH|VIRTUAL_ENV|CONDA_DEFAULT_ENV|\w+_VISIBLE_DEVICES")


def _value(change: Change, value: str | float | None) -> str:
    if value is None:
        return _ABSENT.get(change.kind, "absent")
    if isinstance(value, str):
        return value[:12] if change.kind == "commit" else value or ("given" if change.kind == "command" else "empty")
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def _difference(change: Change, longest: int = 300) -> str:
    a, b = change.a, change.b
    if change.kind == "file":
        return "added" if a is None else "removed" if b is None else "edited"
    if change.kind == "environment" and change.name.endswith("PATH") and isinstance(a, str) and isinstance(b, str):
        old, new = a.split(":"), b.split(":")
        parts = [f"-{each}" for each in old if each not in new] + [f"+{each}" for each in new if each not in old]
        if len(old) > 1 or len(new) > 1:
            return _shorten(" ".join(parts) or "reordered", 2 * longest)
    return f"{_shorten(_value(change, a), longest)} → {_shorten(_value(change, b), longest)}"


def _shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-(longest // 2) :]}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _phrase(change: Change) -> str:
    name = {"python": "Python", "commit": "commit"}.get(change.kind, change.name)
    return f"{_shorten(name, 50)} {_difference(change, 40)}"


def _files_phrase(files: Sequence[Change], error_text: str) -> str:
    names = sorted((change.name for change in files), key=lambda name: name not in error_text)
    listed = ", ".join(_shorten(name, 40) for name in names[:2]) + (", …" if len(names) > 2 else "")
    return f"{_count(len(names), 'file')} changed ({listed})"


def _by_likelihood(changes: Sequence[Change], error_text: str) -> list[Change]:
    """Return the changes with the likeliest of each kind first, so that fifty packages cannot hide one variable."""

    def likelihood(change: Change) -> tuple[bool, ...]:
        is_mentioned = re.search(rf"\b{re.escape(change.name.replace('-', '_'))}\b", error_text)
        return not is_mentioned, not _MAIN_PACKAGE.fullmatch(change.name), None in (change.a, change.b)

    places = []
    seen: dict[str, int] = {}
    for change in sorted(changes, key=likelihood):
        is_minor = change.kind == "commit" or bool(_MINOR_NAME.fullmatch(change.name))
        seen[change.kind] = seen.get(change.kind, 0) + (not is_minor)
        places.append(((is_minor, seen[change.kind]), change))
    return [change for _, change in sorted(places, key=lambda place: place[0])]


def since_line(earlier: Run, changes: Sequence[Change], error_text: str, *, is_complete: bool) -> str:
    """Return the sentence that tells what has changed since a run that got further.

    What `error_text` mentions comes first. `is_complete` says whether both runs recorded everything.
    """
    how_far = "succeeded" if earlier.state == "succeeded" else f"reached step {earlier.step or 0:,}"
    start = f"Since {earlier.id}, which {how_far}: "
    if not changes:
        compared = "code, packages, variables and command are the same" if is_complete else "no change was recorded"
        return f"{start}{compared}."
    files = [change for change in changes if change.kind == "file"]
    others = [change for change in changes if change.kind != "file"]
    summary = [_files_phrase(files, error_text)] if files else []
    room = _LINE_LENGTH - len(start) - len("".join(summary)) - len("; 99 more in `trainsitter diff`.")
    chosen: list[Change] = []
    for change in _by_likelihood(others, error_text):
        if (length := len(_phrase(change)) + 2) <= room or not chosen:
            room -= length
            chosen.append(change)
    chosen.sort(key=others.index)
    packages = [_phrase(change) for change in chosen if change.kind == "package"]
    rest = [_phrase(change) for change in chosen if change.kind != "package"]
    if left_out := len(others) - len(chosen):
        rest.append(f"{left_out:,} more in `trainsitter diff`")
    return one_line(f"{start}{'; '.join([*packages, *summary, *rest])}.")


def code_line(earlier: Run, whose: str, changes: Sequence[Change], *, is_known: bool, is_only_rerun: bool) -> str:
    """Return the sentence that tells whether today's code differs from that of the runs that `whose` names."""
    files = [change for change in changes if change.kind == "file"]
    if not changes and is_known:
        return f"the code is the same as that of {whose}"
    if not changes:
        return f"today's code runs; whether it differs from that of {whose} is not known, since that was not recorded"
    what = _files_phrase(files, "") if files else _phrase(changes[0])
    remedy = "; --same-code runs its snapshot" if earlier.snapshot else ""
    later = "last" if is_only_rerun else "RERUN_ID"  # Of several reruns, the last is that of another job.
    more = f"`trainsitter diff {earlier.id} {later}` will have the details"
    return one_line(f"today's code runs, and differs from that of {whose}: {what}; {more}{remedy}")


def changed_while_waiting_line(files: Sequence[str]) -> str:
    what = _files_phrase([Change("file", name, "", "") for name in files], "")
    return one_line(f"the code changed between `submit` and the job's start: {what}; --snapshot prevents that")


def _run_line(letter: str, run: Run, colour: bool) -> str:
    state = paint(f"{MARKS[run.state]} {run.state}", COLOURS.get(run.state, "yellow"), colour)
    step = "" if run.step is None else f" at step {run.step:,}"
    rate = f", {run.rate:g} steps a second" if run.rate else ""
    return f"{letter}  {run.id}  {run.created.astimezone():%Y-%m-%d %H:%M}  {one_line(run.name)}  {state}{step}{rate}\n"


def change_rows(changes: Sequence[Change]) -> list[list[str]]:
    """Return the kind, the name and the difference of each change, with a bounded number of each kind."""
    rows = []
    for kind in dict.fromkeys(change.kind for change in changes):
        of_kind = [change for change in changes if change.kind == kind]
        rows += [[kind, change.name, _difference(change)] for change in of_kind[:_MOST_OF_A_KIND]]
        if len(of_kind) > _MOST_OF_A_KIND:
            rows.append([kind, "…", f"{len(of_kind) - _MOST_OF_A_KIND:,} more; --json lists them"])
    return rows


def render_changes(a: Run, b: Run, changes: Sequence[Change], colour: bool) -> str:
    heading = _run_line("A", a, colour) + _run_line("B", b, colour) + "\n"
    if not changes:
        return f"{heading}Nothing that both runs recorded differs.\n"
    return heading + render_table(["KIND", "NAME", "A → B"], change_rows(changes), colour, shorten=False)
