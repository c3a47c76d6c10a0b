"""Rebuilds the command, options and variables of an earlier run, and puts such runs back in the queue."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainsitter import config, redact
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.run import Run
from trainsitter.process import resume_args
from trainsitter.queue import submitted
from trainsitter.queue.snapshot import Snapshot
from trainsitter.queue.submit import JOB_CONFIG, SubmitOptions
from trainsitter.queue.submitted import Submitted
from trainsitter.queue.sweeps import Job, fill
from trainsitter.store.provenance import TUNING
from trainsitter.store.runs import Store

Warn = Callable[[str], object]
# These belong to one run alone.
_NOT_REPEATED = ("run_id", "continues")


class Repeat:
    """What it takes to run an earlier run's job again."""

    def __init__(self, store: Store, run: Run, arguments: Sequence[str], given: Mapping[str, object], warn: Warn):
        """`arguments` are added to the command, and the flags in `given` override the run's own.

        Raises TrainsitterError if the run cannot be repeated.
        """
        if run.command_is_masked:
            raise TrainsitterError(
                f"the command of run {run.id} held a secret, which was not stored; type it again, "
                "or pass the secret in the environment"
            )
        if not run.command:
            raise TrainsitterError(f"run {run.id} has no command on record; type it again")
        try:
            os.chdir(run.cwd)
        except OSError as error:
            raise TrainsitterError(f"cannot enter {run.cwd}, where run {run.id} ran: {error.strerror}") from None
        self.run = run
        self._store = store
        self._warn = warn
        self.command = self._with_arguments([fill(argument, run.params) for argument in arguments])
        self.flags = self._stored_flags(given) | dict(given)
        self.snapshot = Snapshot.of(run, store.home)
        self.submitted = self._how_submitted()
        """It is None for a run that was never in the queue."""

    def _with_arguments(self, arguments: Sequence[str]) -> list[str]:
        try:
            command = resume_args.with_arguments(self.run.command, arguments)
        except TrainsitterError:
            raise TrainsitterError(
                f"the shell script of run {self.run.id} has several commands, so it is not clear which takes the "
                'arguments; run it with "$@" where they go'
            ) from None
        if arguments and resume_args.are_dropped(self.run.command):
            self._warn('the script does not seem to pass its arguments on; write "$@" where they go')
        return command

    def _stored_flags(self, given: Mapping[str, object]) -> dict[str, object]:
        kept: dict[str, object] = {}
        for name, value in self.run.options.items():
            if name not in given and redact.MASK in str(value):
                self._warn(f"{config.flag_for(name)} held a secret, which was not stored; give it again if you need it")
                value = [item for item in value if redact.MASK not in item] if isinstance(value, list) else None
            if name not in _NOT_REPEATED and value is not None:
                kept[name] = value
        return kept

    def _how_submitted(self) -> Submitted | None:
        run = self.run
        record = submitted.read(self._store.folder(run.id))
        if record is None and (run.sweep or run.snapshot):  # a release that kept no such record, or a foreground try
            first = self._store.folder(run.first_try or run.id)
            is_on_slurm = any(place.platform == "slurm" for place in run.platforms)
            return submitted.read(first) or Submitted(on="slurm" if is_on_slurm else "local")
        return record

    def variables(self) -> dict[str, str]:
        """Return the variables that tuned the earlier run and are not set now, and those that `--env` gave it."""
        tuning = {name: value for name, value in self.run.environment.items() if TUNING.fullmatch(name)}
        declared = self.submitted.variables if self.submitted else {}
        if self.submitted is not None:  # its devices were chosen for it
            tuning = {name: value for name, value in tuning.items() if not name.endswith("_VISIBLE_DEVICES")}
        if self.snapshot is not None and "PYTHONPATH" in tuning:
            tuning["PYTHONPATH"] = os.pathsep.join(map(self.snapshot.original, tuning["PYTHONPATH"].split(os.pathsep)))
        for name, value in declared.items():
            if redact.MASK in value and name not in os.environ:
                self._warn(f"--env {name} held a secret, which was not stored; set it again if you need it")
        wanted = {name: value for name, value in tuning.items() if name not in os.environ} | declared
        return {name: value for name, value in wanted.items() if redact.MASK not in value}

    def job(self) -> Job:
        """Return the job for the queue. It gets its own copy of a configuration that `--config` made."""
        own_file = re.compile(rf"{re.escape(str(self._store.home))}/runs/[^/]+/{re.escape(JOB_CONFIG)}")
        found = own_file.search("\n".join(self.command))
        job_config = read_optional(Path(found[0]), dict[str, Any]) if found else None
        command = self.command if job_config is None else [own_file.sub("{config}", word) for word in self.command]
        return Job(command, self.run.params, job_config, self.run, self.flags.get("continues") is not None)


def batches(
    repeats: Sequence[Repeat], *, same_code: bool, on: str | None, slurm_options: Sequence[str]
) -> Iterator[tuple[list[Repeat], dict[str, object], SubmitOptions]]:
    """Yield the runs that can share one submission, with its flags and options."""
    groups = defaultdict(list)
    for repeat in repeats:
        run = repeat.run
        before = repeat.submitted or Submitted()
        flags = {name: value for name, value in repeat.flags.items() if name != "continues"}
        options = SubmitOptions(
            variables={name: value for name, value in before.variables.items() if redact.MASK not in value},
            restored=repeat.variables(),
            priority=before.priority,
            force=True,
            snapshot=run.snapshot is not None,
            earlier_snapshot=repeat.snapshot if same_code else None,
            on=on or before.on,
            slurm_options=[*(each for each in before.slurm_options if redact.MASK not in each), *slurm_options],
            sweep=run.sweep,
        )
        shared = [run.cwd, run.sweep, run.snapshot, flags, options.restored, options.on, options.slurm_options]
        groups[json.dumps([*shared, options.priority], sort_keys=True)].append((repeat, flags, options))
    for group in groups.values():
        _, flags, options = group[0]
        yield [repeat for repeat, _, _ in group], flags, options
