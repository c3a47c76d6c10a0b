"""Explains a job afterwards, from any logs or from the folder of a stored run."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainsitter.diagnosis.pipeline import explain
from trainsitter.diagnosis.rulebook import Rulebook
from trainsitter.logs.secret_marks import masking_for
from trainsitter.logs.sources import expand
from trainsitter.model.attempt_record import AttemptRecord
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.evidence import SchedulerState
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.verdict import Verdict
from trainsitter.store.buckets import is_url
from trainsitter.store.mirror import Replica
from trainsitter.store.output import stored_log
from trainsitter.store.runs import attempt_folders, node_folders, read_run


def _explain_run(folder: Path, rules: Rulebook, state: SchedulerState | None) -> Verdict:
    run, nodes = read_run(folder), node_folders(folder)
    if nodes != [folder]:
        latest = [attempt for node in nodes for attempt in attempt_folders(node)[-1:]]
        return run.verdict or explain([list(map(stored_log, latest))], rules, None, state)
    attempts = attempt_folders(folder)
    if not attempts and run.verdict:
        return run.verdict
    record = read_optional(attempts[-1] / "witness.json", AttemptRecord) if attempts else None
    if record is None and run.verdict and run.verdict.exit_code == 0:
        record = AttemptRecord(host=run.host, status=0)
    with masking_for(folder):
        return explain([[stored_log(attempt)] for attempt in attempts or [folder]], rules, record, state)


def _is_run(folder: Path) -> bool:
    with suppress(TrainsitterError):
        return os.path.isfile(folder / "run.json") and bool(read_run(folder))
    return False


def explain_paths(
    paths: Sequence[str | os.PathLike[str]], rules: Rulebook, state: SchedulerState | None = None
) -> Verdict:
    def is_mirrored(path: str) -> bool:
        return is_url(path) or (_is_run(Path(path)) and any(Path(path).rglob("output.00000000.log")))

    if not any(is_mirrored(os.fspath(path)) for path in paths):
        if len(paths) == 1 and _is_run(Path(paths[0])):
            return _explain_run(Path(paths[0]), rules, state)
        return explain(expand(paths) if paths or state is None else [[]], rules, None, state)
    with tempfile.TemporaryDirectory(prefix="trainsitter-") as scratch:
        copies = [
            Replica(name, Path(scratch, str(index))).fetch(logs=True) if is_mirrored(name) else name
            for index, name in enumerate(os.fspath(path) for path in paths)
        ]
        verdict = explain_paths(copies, rules, state)
    verdict.evidence = [
        replace(each, source=each.source.partition("/runs/")[2] or each.source) for each in verdict.evidence
    ]
    return verdict
