"""Implements `rerun`, which repeats or continues runs, in the foreground or through the queue."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import click
import msgspec
from msgspec.structs import replace

from trainsitter import config, redact
from trainsitter.cli.json_replies import started_json
from trainsitter.cli.options import SectionedCommand, rerun_options
from trainsitter.cli.run import checked_settings, detached_reply, given_flags
from trainsitter.cli.selection import selection_options
from trainsitter.cli.shared import complete_run, print_bytes, say, warn
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.provenance import Change, Code
from trainsitter.model.run import Run
from trainsitter.notify.destinations import check_destinations
from trainsitter.process.detach import Reply
from trainsitter.process.in_turn import capture_in_turn, run_in_turn
from trainsitter.provenance import current, stored
from trainsitter.queue import repeats, submitted
from trainsitter.queue.repeats import Repeat
from trainsitter.queue.submit import Submission
from trainsitter.render.changes import code_line
from trainsitter.store.provenance import storable
from trainsitter.store.references import References
from trainsitter.store.runs import Store, to_json
from trainsitter.store.selection import Selection
from trainsitter.supervise.entry import Origin, supervise
from trainsitter.supervise.restarts.continuation import check_can_continue, find_continuation

_SOME_LEFT_OUT = 125
_MOST_LINES = 5


class _RerunCommand(SectionedCommand):
    """Passes the words after `--` as `arguments`, which click would take for more runs."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["arguments"] = args[end + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS...]"]


def _selected(store: Store, selection: Selection, named: list[str] | None) -> list[str]:
    """Return the latest tries that match, among the jobs of the named runs or else among all."""
    matching = {summary.id for summary in replace(selection, sweep=None).matching(store)}
    if selection.sweep is not None:
        matching &= set(store.sweep(selection.sweep))
    latest = References(store).latest_tries(store.ids() if named is None else named)
    return [run_id for run_id in latest if run_id in matching]


def _choose(store: Store, references: Sequence[str], selection: Selection) -> tuple[list[Run], bool]:
    """Return the runs to repeat, oldest first, and whether the user meant just one."""
    if not references and not replace(selection, states=(), causes=()):
        last = store.find("last")
        references = [last.sweep if selection and last.sweep else last.id]
    ids = store.resolve_many(references, latest=True)
    is_one = len(references) == 1 and not References(store).is_sweep(references[0])
    if selection:
        ids = _selected(store, selection, ids if references else None)
    runs = sorted(store.get_named(ids), key=lambda run: run.created)
    if not is_one and (active := sum(run.active for run in runs)):
        say(f"left out {active:,} that {'has' if active == 1 else 'have'} not ended")
    return [run for run in runs if is_one or not run.active], is_one


def _with_new_flags(repeat: Repeat) -> Run:
    return replace(repeat.run, options=repeat.flags, command=repeat.command)


def _check_snapshot(repeat: Repeat) -> None:
    run = repeat.run
    if run.snapshot is None:
        raise TrainsitterError(
            f"--same-code: run {run.id} has no snapshot, which only `trainsitter submit --snapshot` makes; "
            "leave out the flag to run today's code"
        )
    if repeat.snapshot is None or not repeat.snapshot.is_whole():
        raise TrainsitterError(
            f"--same-code: the snapshot of run {run.id} is gone or has been changed ({run.snapshot}); "
            "leave out the flag to run today's code"
        )


def _recorded_code(store: Store, run: Run) -> Code | None:
    code = stored.stored_provenance(store.folder(run.id)).code
    record = submitted.read(store.folder(run.id)) if code is None else None
    return record.code if record else code


def _say_which_code(store: Store, chosen: Sequence[Repeat], *, same_code: bool) -> None:
    """Say whether today's code differs from that of the earlier runs, once for all that had the same."""
    groups: dict[tuple[str, bytes], list[Repeat]] = {}
    for repeat in chosen:
        run = repeat.run
        key = to_json(run.snapshot or [_recorded_code(store, run), run.git])
        groups.setdefault((run.cwd, key), []).append(repeat)
    for first, *others in list(groups.values())[:_MOST_LINES]:
        run = first.run
        whose = f"run {run.id}" + (f" and {len(others):,} more" if others else "")
        if same_code:
            say(f"the code is the same as that of {whose}: its snapshot runs")
            continue
        changes: list[Change]
        if first.snapshot is not None:
            changes, is_known = first.snapshot.changes(run.cwd), True
        else:
            code = _recorded_code(store, run)
            changes = current.changes_since(run, code, store.home)
            is_known = bool(code.files or code.commits) if code else bool(run.git and not run.git.dirty)
        say(code_line(run, whose, changes, is_known=is_known, is_only_rerun=len(chosen) == 1))
    if len(groups) > _MOST_LINES:
        say(f"the code of {len(groups) - _MOST_LINES:,} more was not compared; `trainsitter diff A B` does that")


def _say_what_starts_over(chosen: Sequence[Repeat]) -> None:
    found = []
    for repeat in chosen:
        with suppress(TrainsitterError, OSError):  # a mistake in the settings is reported when they are loaded
            if checkpoint := find_continuation(_with_new_flags(repeat)):
                found.append((repeat.run, checkpoint))
    for run, checkpoint in found[:_MOST_LINES]:
        say(
            f"this starts over, and may overwrite the checkpoints of run {run.id}; "
            f"`trainsitter rerun --resume {run.id}` goes on from {redact.mask(checkpoint)}"
        )
    if len(found) > _MOST_LINES:
        say(f"{len(found) - _MOST_LINES:,} more with checkpoints start over; --resume continues them")


def _enter(folder: str) -> None:
    os.chdir(folder)
    os.environ["PWD"] = folder


def _run_here(repeat: Repeat, verdict: Path | None, *, same_code: bool, detach: bool, reply: Reply) -> NoReturn:
    run = repeat.run
    _enter(run.cwd)
    for name, value in repeat.variables().items():
        os.environ.setdefault(name, value)
    command = repeat.command
    origin = Origin(run, repeat.command, uses_its_snapshot=same_code)
    flags = repeat.flags | ({"name": run.name} if run.params and "{" in str(repeat.flags.get("name")) else {})
    if same_code and repeat.snapshot is not None:
        os.environ.update(repeat.snapshot.variables(command, os.environ.get("PYTHONPATH", "")))
        command = repeat.snapshot.redirect(command)
    options = storable(repeat.flags)
    settings = checked_settings(flags)
    supervise(command, settings, options=options, verdict_file=verdict, detached=detach, reply=reply, origin=origin)


def _queue(
    chosen: Sequence[Repeat], warn: repeats.Warn, verdict: Path | None, on_queued: Callable[[str], None], **how: Any
) -> None:
    submissions = []
    for batch, flags, options in repeats.batches(chosen, **how):
        _enter(batch[0].run.cwd)
        settings = checked_settings(flags)
        check_destinations(settings)
        for warning in settings.warnings:
            warn(warning)
        options.verdict_file = str(verdict) if verdict else None
        submissions.append((batch[0].run, Submission([each.job() for each in batch], settings, flags, options, warn)))
    for run, submission in submissions:
        _enter(run.cwd)
        count = len(submission.send(lambda run: on_queued(run.id)))
        say(f"queued {count:,} job{'' if count == 1 else 's'} again" + (f" in sweep {run.sweep}" if run.sweep else ""))


def _queue_for_one(repeat: Repeat, *, may_leave_foreground: bool) -> str | None:
    """Return `slurm` for a single run that goes back there, so that it does not train on a login node."""
    if repeat.submitted is None or repeat.submitted.on != "slurm" or "SLURM_JOB_ID" in os.environ:
        return None
    if may_leave_foreground:
        return "slurm"
    say("it was submitted to Slurm, but now runs on this machine; --on slurm queues it there")
    return None


def _check_flags_for_several(verdict: Path | None, run_id: str | None) -> None:
    if verdict or run_id:
        raise TrainsitterError("--run-id and --verdict are for one run; `trainsitter results --json` has them all")


def _prepare(
    runs: Sequence[Run], make: Callable[[Run], Repeat], *, resume: bool, same_code: bool, is_one: bool
) -> list[Repeat]:
    """Return those of the runs that can be repeated as asked. Of several, the others are named and left out."""
    chosen = []
    for run in runs:
        try:
            repeat = make(run)
            if same_code:
                _check_snapshot(repeat)
            if resume:
                check_can_continue(_with_new_flags(repeat))
                repeat.flags["continues"] = run.id
            chosen.append(repeat)
        except TrainsitterError as error:
            if is_one:
                raise
            say(f"left out: {error}")
    return chosen


@click.command(cls=_RerunCommand)
@click.option("--failed", is_flag=True, help="Select only runs that failed or were lost.")
@selection_options
@click.option("--resume", is_flag=True, help="Go on from the run's newest complete checkpoint, as one history.")
@click.option("--same-code", is_flag=True, help="Run the snapshot that `submit --snapshot` made, not today's code.")
@click.option("--on", type=click.Choice(["local", "slurm"]), help="Queue the runs on this machine or on Slurm.")
@click.option("--slurm-option", multiple=True, metavar="OPTION", help="Pass this to sbatch, after the earlier options.")
@rerun_options
@click.option(
    "--json", "as_json", is_flag=True, help="With --detach or --on, print the new ids, or the error, as JSON."
)
@click.argument("references", metavar="[RUN|SWEEP]...", nargs=-1, shell_complete=complete_run)
def rerun(references: tuple[str, ...], arguments: list[str], selection: Selection, failed: bool, **flags: Any) -> int:
    """Run a job again, from the start or a checkpoint.

    It uses the earlier run's command, folder and options, with the code as it is now. Options that you give replace
    the earlier ones, and ARGS are added to the command. Variables such as CUDA_* and NCCL_* that the run had are set
    again, unless they are set now. With no RUN, it repeats the last one.

    One run is repeated in the foreground. Of several, those that came from the queue go back to it, and the others run
    in turn. If a job of a sweep or a selection has been repeated before, only its latest run counts.

    \b
    Examples:
      trainsitter rerun last --timeout 2h
      trainsitter rerun --sweep last --failed -- --batch-size 16
    """
    store = Store(config.load().home, warn)
    if not references and len(arguments) == 1 and References(store).is_exactly_a_run(arguments[0]):
        references, arguments = (arguments[0],), []  # as in `rerun -- ID`
    if flags["resume"] and "auto" in references and not References(store).is_exactly_a_run("auto"):
        references = tuple(each for each in references if each != "auto")  # `run` spells it `--resume auto`
    if references or not (failed or replace(selection, project=None)):  # with a run, --project relabels it
        flags["project"] = selection.project
        selection = replace(selection, project=None)
    if failed:
        selection = replace(selection, states=(*selection.states, "failed", "lost"))
    runs, is_one = _choose(store, references, selection)
    if not runs:
        say("there is nothing to rerun: no job's latest try has ended and matches")
        if flags["as_json"]:
            print_bytes(started_json([]))
        return 0
    return _repeat(store, runs, arguments, is_one=is_one, **flags)


def _repeat(
    store: Store,
    runs: Sequence[Run],
    arguments: Sequence[str],
    *,
    is_one: bool,
    resume: bool,
    same_code: bool,
    on: str | None,
    slurm_option: tuple[str, ...],
    verdict: Path | None,
    detach: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    if not is_one:
        _check_flags_for_several(verdict, flags["run_id"])
    # Paths that were typed now are relative to this folder, which we are about to leave.
    verdict = verdict.absolute() if verdict else None
    flags["rules"] = tuple(map(os.path.abspath, flags["rules"]))
    if "TRAINSITTER_HOME" in os.environ:
        os.environ["TRAINSITTER_HOME"] = str(store.home)
    warn_once = cache(warn)
    make = partial(Repeat, store, arguments=arguments, given=given_flags(flags), warn=warn_once)
    chosen = _prepare(runs, make, resume=resume, same_code=same_code, is_one=is_one)
    _say_which_code(store, chosen, same_code=same_code)
    if not resume:
        _say_what_starts_over(chosen)
    on = on or ("slurm" if slurm_option else None)
    if is_one and on is None:
        on = _queue_for_one(chosen[0], may_leave_foreground=resume or same_code)
    if is_one and on is None:
        reply = detached_reply(as_json=as_json, detach=detach)
        _run_here(chosen[0], verdict, same_code=same_code, detach=detach, reply=reply)
    code = _start_all(chosen, warn_once, verdict, on, slurm_option, same_code=same_code, detach=detach, as_json=as_json)
    return code or (_SOME_LEFT_OUT if len(chosen) < len(runs) else 0)


def _start_all(
    chosen: Sequence[Repeat],
    warn: repeats.Warn,
    verdict: Path | None,
    on: str | None,
    slurm_options: tuple[str, ...],
    *,
    same_code: bool,
    detach: bool,
    as_json: bool,
) -> int:
    """Queue those that belong in a queue, and run the others in turn. Return the first exit code that is not 0."""
    queued: list[Repeat] = []
    in_turn: list[Repeat] = []
    for repeat in chosen:
        (queued if on or repeat.submitted else in_turn).append(repeat)
    reply = detached_reply(as_json=as_json and bool(in_turn), detach=detach)
    ids: list[str] = []
    on_queued = ids.append if as_json else click.echo
    _queue(queued, warn, verdict, on_queued, same_code=same_code, on=on, slurm_options=slurm_options)

    def start(number: int, repeat: Repeat) -> NoReturn:
        say(f"repeating run {repeat.run.id}, {number:,} of {len(in_turn):,}")
        _run_here(repeat, None, same_code=same_code, detach=detach, reply=reply)

    tasks = [partial(start, number, repeat) for number, repeat in enumerate(in_turn, 1)]
    if not as_json:
        return run_in_turn(tasks)
    code, replies = capture_in_turn(tasks)
    ids += [run_id for line in replies for run_id in msgspec.json.decode(line).get("ids", [])]
    print_bytes(started_json(ids))
    return code
