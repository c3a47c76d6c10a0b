"""The probe's event files give the same record in any order, and despite damage."""

import itertools
import os
import selectors
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import wait_until
from support import script

from trainsitter.process.probes import Probes, environment_for

# With a `preexec_fn`, the probe starts once in the forked launcher, and again in the rank that it becomes.
LAUNCHER = """
    import os, subprocess, sys
    rank = [sys.executable, "-c", "import atexit, sys; atexit.register(sys.stdin.read); {}['label']"]
    subprocess.run(rank, env=os.environ | {"RANK": "7", "WORLD_SIZE": "8"}, preexec_fn=os.setsid)
"""


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_rank_and_its_launcher_in_any_order(order):
    written, scratch = Path("written").absolute(), Path("scratch")
    written.mkdir()
    scratch.mkdir()
    variables = environment_for(written, 1, {}) | {"RANK": "0", "WORLD_SIZE": "1"}
    job = subprocess.Popen(script(LAUNCHER), env=os.environ | variables, stdin=subprocess.PIPE)
    wait_until(lambda: any("KeyError" in file.read_text() for file in written.glob("*.events")))
    files = sorted(written.glob("*.events"))
    assert len(files) == 3

    with selectors.DefaultSelector() as selector:
        probes = Probes(scratch, selector)
        for index in order:
            shutil.copy(files[index], scratch)
            probes.sweep()
        launcher, rank = probes.close()
    job.communicate()

    assert (launcher.rank, rank.rank, rank.parent) == (None, 7, launcher.pid)
    assert "KeyError" in rank.raised[0].traceback


@pytest.mark.parametrize(
    "damaged",
    [b'{"event": "rank", "unknown": ' + b"[" * 100_000, b'{"event": "\xff", "time": 1}', b'{"event": "ra'],
    ids=["nested too deeply", "not UTF-8", "cut short"],
)
def test_damaged_json_is_passed_over(damaged):
    start = b'{"event": "start", "time": 1, "pid": 7, "rank": 3}'
    Path("4194304-a.events").write_bytes(b"\n".join([start, damaged, b'{"event": "exit", "time": 2, "code": 1}\n']))
    for suffix in ("trouble", "stacks"):
        Path(f"4194304-a.{suffix}").write_bytes(damaged)
    with selectors.DefaultSelector() as selector:
        probes = Probes(Path(), selector)
        assert probes.take_answer("4194304-a") is None
        (process,) = probes.close()
    assert (process.rank, process.exit_call.code, process.snapshot) == (3, 1, None)
