"""Adds to the verdict of a run that ran out of time the command that continues it."""

from msgspec.structs import replace

from trainsitter.model.causes import CAUSES
from trainsitter.model.run import Run
from trainsitter.model.verdict import Verdict


def with_resume_command(verdict: Verdict, run: Run) -> Verdict:
    if verdict.cause not in ("time_limit", "preempted") or not run.attempts or run.command_is_masked:
        return verdict
    command = f"If the job has saved a checkpoint, continue from it with `trainsitter rerun --resume {run.id}`."
    others = [piece for piece in verdict.advice if piece not in (command, CAUSES[verdict.cause].advice)]
    if not others and verdict.cause == "time_limit":
        others = ["Or ask for more time."]
    return replace(verdict, advice=[command, *others])
