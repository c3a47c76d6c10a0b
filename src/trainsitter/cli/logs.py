"""Implements `logs`, which prints or follows a run's stored output."""

import sys
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import click

from trainsitter.cli.shared import open_run, print_bytes, run_argument, say
from trainsitter.model.errors import TrainsitterError
from trainsitter.model.run import Run
from trainsitter.report.log_view import LogView
from trainsitter.store.output import OutputReader
from trainsitter.store.runs import Store, attempt_folder, node_folders


def _reader_for_tail(folder: Path, lines: int) -> OutputReader:
    """Return a reader that starts early enough to yield that many lines, without reading the whole log."""
    size = 1 << 16
    while (trial := OutputReader(folder, exact=True)).skip_to_last(size):
        if sum(piece.count(b"\n") for piece, _ in trial.read()) > lines:
            break
        size *= 4
    reader = OutputReader(folder, exact=True)
    reader.skip_to_last(size)
    return reader


def _chosen_nodes(store: Store, run: Run, node: int | None) -> list[Path]:
    folders = node_folders(store.folder(run.id))
    if node is None or (node == 0 and run.nodes is None):
        return folders
    chosen = [folder for folder in folders if folder.name == str(node)]
    if not chosen:
        raise TrainsitterError(f"run {run.id} has no log of node {node}; leave out --node to read them all")
    return chosen


def _log_folders(nodes: list[Path], attempt: int, rank: int | None) -> tuple[list[Path], int | None]:
    """Return the folders to read, and the rank to filter their lines by, which is None if the rank has its own log."""
    folders = [attempt_folder(node, attempt) for node in nodes]
    of_rank = [folder / f"rank-{rank}" for folder in folders if (folder / f"rank-{rank}").is_dir()]
    return (of_rank, None) if of_rank else (folders, rank)


def _print_new_output(views: list[LogView], readers: list[OutputReader], tail: int | None, *, final: bool) -> None:
    for view, reader in zip(views, readers, strict=False):
        pieces = reader.read(timed=view.timed)
        # A single unfiltered log need not wait for the end of a line.
        is_raw = view.is_plain and len(views) == 1
        output: Iterable[bytes]
        if tail is not None:
            output = deque(view.lines(pieces, final=final or is_raw), maxlen=tail)
        elif is_raw:
            output = (piece for piece, _ in pieces)
        else:
            output = view.lines(pieces, final=final)
        for data in output:
            print_bytes(data)
    sys.stdout.flush()


def _open_readers(folders: list[Path], tail: int | None = None) -> list[OutputReader]:
    if tail is None:
        return [OutputReader(folder, exact=True) for folder in folders]
    return [_reader_for_tail(folder, tail) for folder in folders]


def _chosen_attempt(run: Run, attempt: int | None) -> int:
    if attempt is not None and attempt > run.attempts:
        raise TrainsitterError(f"run {run.id} has no attempt {attempt}; it has made {run.attempts}")
    return attempt or max(1, run.attempts)


def _restart_notice(run: Run, number: int) -> str:
    """Return the line that says why attempt `number` was started, and from which checkpoint."""
    summary = next((past.summary for past in run.history if past.number == number - 1), None)
    checkpoints = {each.number: each.checkpoint for each in (run.last_attempt, *run.history) if each}
    source = f" from {checkpoints[number]}" if checkpoints.get(number) else ""
    why = f" ({summary})" if summary else ""
    return f"the job was restarted{source}{why}; attempt {number} follows"


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option(
    "--rank",
    type=click.IntRange(min=0),
    help="Print only the lines of this rank (process of the job). It goes by prefixes such as [rank5]:, so lines "
    "without one are left out.",
)
@click.option(
    "--node",
    type=click.IntRange(min=0),
    help="Print only the log of this node (machine), counting from 0. By default each is printed in turn.",
)
@click.option("-n", "--tail", type=click.IntRange(min=0), metavar="N", help="Print only the last N lines.")
@click.option("-t", "--timestamps", is_flag=True, help="Begin each line with the time at which it was written, in UTC.")
@click.option(
    "--attempt",
    type=click.IntRange(min=1),
    help="Print the log of this attempt. The first start is attempt 1, and each restart adds one.  [default: the "
    "latest]",
)
@click.option("--json", "as_json", is_flag=True, help="Print each line as a JSON object with its time, rank and text.")
def logs(
    reference: str,
    follow: bool,
    rank: int | None,
    node: int | None,
    tail: int | None,
    timestamps: bool,
    attempt: int | None,
    as_json: bool,
) -> None:
    """Print what a run's job wrote to its output.

    RUN is a run's id or the start of one, its name, or the URL of its --mirror copy. The default is `last`, the newest
    run.

    \b
    Example:
      trainsitter logs last --rank 5 --tail 50
    """
    store, run, refresh = open_run(reference, logs=True)
    nodes = _chosen_nodes(store, run, node)
    number = _chosen_attempt(run, attempt)
    folders, rank_filter = _log_folders(nodes, number, rank)
    views = [LogView(rank_filter, timestamps, as_json) for _ in folders]
    # One rank's last lines may lie anywhere in a shared log.
    readers = _open_readers(folders, tail if rank_filter is None else None)
    tell = (lambda message: None) if as_json else say
    if attempt is None and attempt_folder(nodes[0], number - 1).is_dir():
        tell(f"this is attempt {number}; `--attempt {number - 1}` prints the one before")
    while True:
        has_later_attempt = run.attempts > number
        may_grow = follow and run.active and not has_later_attempt
        _print_new_output(views, readers, tail, final=not may_grow)
        tail = None
        if may_grow:
            time.sleep(0.1)
            refresh()
            run = store.get(run.id)
        elif follow and attempt is None and has_later_attempt:
            number += 1
            tell(_restart_notice(run, number))
            folders, _ = _log_folders(nodes, number, rank)
            readers = _open_readers(folders)
        else:
            break
    if follow and not run.active:
        tell(f"the run's state is {run.state}; `trainsitter show {run.id}` says more")
    if rank_filter is not None and not any(view.shown for view in views):
        say(f"no line is marked as rank {rank}'s; `torchrun --tee 3` and `srun -l` mark every line")
