"""`perf`, on real jobs."""

import sys
from datetime import datetime
from pathlib import Path

import pytest
from harness import JOBS, wait_until
from support import script

UNTIL_TOLD = """
    import itertools, os, sys, time
    def get_batch():
        time.sleep({loading})
    print(os.getpid(), flush=True)
    for step in itertools.takewhile(lambda _: not os.path.exists("go"), itertools.count(1)):
        get_batch()
        time.sleep(0.03)
        print(f"step {{step}} loss 0.5", file=sys.stderr)
"""


@pytest.mark.slow
def test_a_slow_rank_is_named_with_its_function_wherever_a_run_is_shown(cli):
    done = cli("run", "--", sys.executable, JOBS / "slowed.py", "torch", "rank", 2, 10, 2, 1)
    run = cli.last()
    found = run["performance"]
    assert found == cli.json("perf")
    assert (found["bottleneck"], found["rank"], found["location"]["function"]) == ("rank", 1, "augment")
    assert "warning: Rank 1 holds the others up" in done.stderr
    cli("report", "-o", "report.html")
    for text in (cli("show").stdout, cli("perf").stdout, Path("report.html").read_text()):
        assert found["summary"] in text
        assert "steps that were kept" in text.lower()
    seconds = (datetime.fromisoformat(run["ended"][:-1]) - datetime.fromisoformat(run["started"][:-1])).total_seconds()
    assert sum(run["goodput"]["seconds"].values()) == pytest.approx(seconds, abs=0.05)


@pytest.mark.slow
def test_a_running_job_is_judged_behind_a_launcher(cli):
    launcher = script(f"import subprocess; subprocess.run({script(UNTIL_TOLD.format(loading=0.1))})", "launch.py")
    run = cli.start("run", "--", *launcher)
    wait_until(lambda: run.stdout.readline())
    found = wait_until(lambda: cli.last()["performance"], pause=1)
    Path("go").touch()
    run.communicate()
    assert (found["bottleneck"], found["location"]["function"]) == ("input", "get_batch")


@pytest.mark.slow
def test_a_hot_card_is_told_by_its_clock(cli, gpus):
    run = cli.start("run", "--", *script(UNTIL_TOLD.format(loading=0)))
    gpus(3, pid=run.stdout.readline(), used=2048, busy=100, clock=990, throttles=0x20)
    wait_until(lambda: cli.json("perf")["bottleneck"] == "device", pause=1)
    Path("go").touch()
    run.communicate()
    assert "runs at 990 MHz and not 1,980, held back by heat" in cli.json("perf")["summary"]


def test_a_run_that_was_not_sampled_says_so(cli):
    cli("run", "--", "true")
    assert "was not sampled" in cli("perf").stdout
    assert (cli.json("perf")["bottleneck"], cli.last()["performance"], cli.last()["goodput"]) == ("none", None, None)


@pytest.mark.slow
def test_sampling_leaves_the_switch_interval_as_it_was_in_a_child_forked_meanwhile(cli):
    job = """
        import os, sys, time
        usual = sys.getswitchinterval()
        while sys.getswitchinterval() == usual:
            time.sleep(0.001)
        if os.fork() == 0:
            print(sys.getswitchinterval() == usual)
        else:
            os.wait()
    """
    assert cli("run", "--", *script(job)).stdout == "True\n"
