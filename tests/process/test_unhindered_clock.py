"""Time in which a process is kept from a CPU must not count as time in which it did nothing."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from harness import wait_until

from trainsitter.process import table
from trainsitter.process.activity import UnhinderedClock

STARVE = """
import os, threading
def starve():
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    os.write(1, b"ready\\n")
    while True: pass
"""


@pytest.fixture
def start_on_one_core():
    with ExitStack() as stack:

        def start(code):
            command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-c", code]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout.readline() == b"ready\n"
            return process

        yield start


def share_counted(pid, periods):
    began, clock = time.monotonic(), UnhinderedClock(pid)
    for _ in range(periods):
        time.sleep(0.3 / periods)
        clock.advance()
    return clock.seconds / (time.monotonic() - began)


@pytest.mark.parametrize(
    ("code", "periods"),
    [("starve()", 1), ("threading.Thread(target=starve).start()", 10)],
    ids=["from the first period on", "in a thread that the main one waits for"],
)
def test_a_wait_for_a_cpu_is_left_out_before_it_is_over(start_on_one_core, code, periods):
    starved = start_on_one_core(STARVE + code)
    start_on_one_core("print('ready', flush=True)\nwhile True: pass")
    assert share_counted(starved.pid, periods) < 0.5


def test_sleep_is_counted(start_on_one_core):
    asleep = start_on_one_core("import time; print('ready', flush=True); time.sleep(600)")
    wait_until(lambda: table.entry(asleep.pid).state == "S")  # until then it may be waiting for a CPU
    assert share_counted(asleep.pid, 10) > 0.5
