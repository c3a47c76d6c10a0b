"""Implements `--nproc`: it starts one child with one log for each rank, and stops the rest at the first failure."""

import errno
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trainsitter.job_api import SCRATCH
from trainsitter.model.units import signal_name
from trainsitter.process import streams
from trainsitter.process.module_command import module_command
from trainsitter.process.signals import FORWARDED, STOPPING, SignalQueue
from trainsitter.store.files import write_atomically
from trainsitter.store.output_log import OutputLog

if TYPE_CHECKING:
    from trainsitter.config import Settings

PLAN = "TRAINSITTER_RANKS"


def through_launcher(
    command: list[str], variables: dict[str, str], ranks: list[dict[str, str]], folder: Path, settings: "Settings"
) -> tuple[list[str], dict[str, str]]:
    """Return the command and variables that start the ranks. Raises OSError if the command cannot be run."""
    if shutil.which(command[0]) is None:
        code = errno.EACCES if "/" in command[0] and os.path.exists(command[0]) else errno.ENOENT
        raise OSError(code, os.strerror(code))
    limit = max(settings.log_limit // len(ranks), 16 << 10)
    plan = {"ranks": ranks, "folder": str(folder), "limit": limit, "grace": min(settings.grace, 30)}
    return module_command(__name__, *command), variables | {PLAN: json.dumps(plan)}


def announced_exit_code(scratch: Path) -> int | None:
    """Return the code with which the launcher is exiting, or None while it still runs.

    On a hung mount the kernel may keep one of its threads, and then its status never reaches its parent.
    """
    with suppress(OSError):
        return int((scratch / "exit-code").read_text())
    return None


def rank_statuses(scratch: Path) -> dict[int, int]:
    with suppress(OSError, ValueError):
        return {int(rank): status for rank, status in json.loads((scratch / "statuses.json").read_text()).items()}
    return {}


def started_ranks(scratch: Path) -> dict[int, int]:
    """Return the rank of each process that the launcher started, by pid. A job without `--nproc` has none."""
    with suppress(OSError, ValueError):
        return {int(pid): rank for pid, rank in json.loads((scratch / "rank-pids.json").read_text()).items()}
    return {}


def _say(message: str) -> None:
    with suppress(OSError):
        os.write(2, f"trainsitter: {message}\n".encode())


class _Rank:
    def __init__(
        self, command: list[str], variables: dict[str, str], folder: Path, limit: int, signals: SignalQueue
    ) -> None:
        self.number, self.channels = int(variables["RANK"]), streams.open_channels()
        self.log = OutputLog(folder / f"rank-{self.number}", limit, lambda warning: None, lambda data: None)
        ours = os.fstat(self.channels[0].write_end)
        self.process = subprocess.Popen(
            command,
            env=os.environ | variables | {"TRAINSITTER_PROBE_STDOUT": f"{ours.st_dev}:{ours.st_ino}"},
            stdin=None if variables["LOCAL_RANK"] == "0" else subprocess.DEVNULL,
            stdout=self.channels[0].write_end,
            stderr=self.channels[-1].write_end,
            start_new_session=True,
            preexec_fn=signals.restore_mask,
        )
        streams.start_channels(self.channels, self.log.add, lambda warning: None)

    def send(self, number: int) -> None:
        """Signal the rank's group, since it may be a shell. SIGUSR1 and SIGUSR2 go to the rank alone."""
        with suppress(OSError):
            if number in (signal.SIGUSR1, signal.SIGUSR2):  # these would kill its DataLoader workers
                os.kill(self.process.pid, number)
            else:
                os.killpg(self.process.pid, number)

    def finish(self, timeout: float) -> None:
        for channel in self.channels:
            channel.finish(timeout)


def _supervise(ranks: list[_Rank], signals: SignalQueue, grace: float) -> int:
    living, code, kill_at = list(ranks), 0, float("inf")
    while living:
        select.select([signals.descriptor], [], [], 0.2)
        for number, _ in signals.take():
            if number in FORWARDED - signals.ignored:
                if number in STOPPING and not code:
                    code = 128 + number
                for rank in living:
                    rank.send(number)
        ended = [rank for rank in living if rank.process.poll() is not None]
        living = [rank for rank in living if rank not in ended]
        for rank in sorted(ended, key=lambda rank: rank.process.returncode > 0):
            if (status := rank.process.returncode) and not code:
                code = 128 - status if status < 0 else status
                kill_at = time.monotonic() + grace
                rank.finish(1)
                how = f"signal {signal_name(-status)}" if status < 0 else f"code {status}"
                _say(f"rank {rank.number} (pid {rank.process.pid}) ended first, with {how}; stopping the other ranks")
                for other in living:
                    other.send(signal.SIGTERM)
                    other.send(signal.SIGCONT)
        if time.monotonic() >= kill_at:
            for rank in living:
                rank.send(signal.SIGKILL)
    return code


def main() -> None:
    plan, signals = json.loads(os.environ.pop(PLAN)), SignalQueue()
    ranks = [
        _Rank(sys.argv[1:], variables, Path(plan["folder"]), plan["limit"], signals) for variables in plan["ranks"]
    ]
    with suppress(OSError, KeyError):
        pids = {rank.process.pid: rank.number for rank in ranks}
        write_atomically(Path(os.environ[SCRATCH], "rank-pids.json"), json.dumps(pids).encode())
    code = _supervise(ranks, signals, plan["grace"])
    with suppress(OSError, KeyError):
        Path(os.environ[SCRATCH], "statuses.json").write_text(
            json.dumps({r.number: r.process.returncode for r in ranks})
        )
    for rank in ranks:
        rank.finish(3600)
        rank.log.close(2)
    with suppress(OSError, KeyError):
        write_atomically(Path(os.environ[SCRATCH], "exit-code"), str(code).encode())
    os._exit(code)
