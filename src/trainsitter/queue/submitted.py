"""Keeps in a run's folder how it was submitted, for `rerun`, and the code of that moment, to compare at its start."""

import os
from pathlib import Path

import msgspec

from trainsitter.model.json_decoding import read_optional
from trainsitter.model.provenance import Code
from trainsitter.model.run import Run
from trainsitter.provenance import current
from trainsitter.provenance.code import CodeReader
from trainsitter.store.files import write_atomically
from trainsitter.store.runs import Store, to_json

_FILE = "submitted.json"


class Submitted(msgspec.Struct, kw_only=True):
    """Holds the options of `submit` that are no settings, masked."""

    on: str = "local"
    priority: int = 0
    slurm_options: list[str] = []
    variables: dict[str, str] = {}
    code: Code | None = None
    """It is None for a job that runs a snapshot."""


def keep(submitted: Submitted, folder: Path, sibling: Path | None) -> None:
    """Store the record. The jobs of one submission share the file of the run in `sibling`, where links are possible."""
    if sibling is not None:
        try:
            return os.link(sibling / _FILE, folder / _FILE)
        except OSError:
            pass
    return write_atomically(folder / _FILE, to_json(submitted))


def read(folder: Path) -> Submitted | None:
    return read_optional(folder / _FILE, Submitted)


def files_changed_since(store: Store, run: Run) -> list[str]:
    """Return the job's files that have been edited or removed since it was submitted."""
    submitted = read(store.folder(run.id))
    if submitted is None or submitted.code is None:
        return []
    own = CodeReader(run.cwd, str(store.home))
    own.add_command(run.command)
    of_other_jobs = set(submitted.code.named) - set(own.code.named)
    ignored = {os.path.relpath(path, run.cwd) for path in of_other_jobs if os.path.exists(path)}
    changes = current.changes_since(run, submitted.code, store.home)
    # A new file is left out, since the jobs before this one may have written it.
    return [each.name for each in changes if each.kind == "file" and each.a is not None and each.name not in ignored]
