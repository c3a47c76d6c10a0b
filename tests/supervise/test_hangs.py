"""Stalls of real processes, and pauses that must not be taken for them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import hangs as benchmark
import pytest
from harness import marked_line, wait_until
from support import script, wait_for_text

from trainsitter.diagnosis.pipeline import explain_stall
from trainsitter.model.job_snapshot import JobSnapshot, ProcessSnapshot
from trainsitter.model.stacks import Thread
from trainsitter.model.verdict import Location
from trainsitter.process.job_reports import Phase
from trainsitter.supervise.monitors.step_timer import StepTimer, hang_thresholds

STOP = ("--hang-after=1s", "--on-hang=stop")
HEAD = """
import os, queue, signal, subprocess, sys, threading, time
def chatter():
    while True:
        print("still here; step 2 loss 0.5")
        time.sleep(0.05)
for step in range(3):
    print(f"step {step} loss 0.5")
threading.Thread(target=chatter, daemon=True).start()
def moments(seconds=7):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
"""
STALLS = {
    "sleep": "time.sleep(1000)  # at: it",
    "polling": "while True:\n    print('waiting')\n    time.sleep(1)  # at: it",
    "lock": "lock = threading.Lock()\nlock.acquire()\nwith lock: pass  # at: it",
    "spin": "while True: pass  # at: it",
    "spin on a library": "q = queue.Queue()\nwhile q.empty(): pass  # at: it",
    "one native call": "sum(range(10**15))  # at: it",
    "stopped": "os.kill(os.getpid(), signal.SIGSTOP)  # at: it",
    "a child": "subprocess.run(['sleep', '1000'])  # at: it",
}
PAUSES = {
    "computing": "def a(): sum(x for x in range(9999))\ndef b(): [x for x in range(9999)]\nfor _ in moments():\n    a()\n    b()",
    "short work between naps": "for _ in moments():\n    sum(range(100_000))\n    time.sleep(0.1)",
    "writing slowly": "with open('out', 'wb', 0) as file:\n    for _ in moments():\n        file.write(bytes(4096))\n        time.sleep(1)",
    "a thread writing": "def save():\n    with open('out', 'wb', 0) as file:\n        for _ in moments():\n            file.write(bytes(9999))\n            time.sleep(0.5)\nsaver = threading.Thread(target=save)\nsaver.start()\nsaver.join()",
    "counting items": "for n, _ in enumerate(moments()):\n    print(f'Downloading shard {n}/30')\n    time.sleep(0.5)",
    "a compiler": "os.symlink('/bin/sleep', 'nvcc')\nsubprocess.run(['./nvcc', '7'])",
    "a busy child": "subprocess.run(['timeout', '7', 'sha1sum', '/dev/zero'])",
    "a phase": "import trainsitter\nwith trainsitter.phase('checkpoint', timeout='1h'):\n    time.sleep(7)",
    "reported progress": "import trainsitter\nfor n, _ in enumerate(moments()):\n    trainsitter.progress(n)\n    time.sleep(0.3)",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", STALLS)
def test_a_stall_is_placed_despite_a_chattering_thread(cli, kind):
    verdict = cli.verdict(script(HEAD + STALLS[kind]), *STOP)
    assert (verdict["outcome"], verdict["cause"], verdict["exit_code"]) == ("failed", "hang", 124)
    assert verdict["location"]["line"] == marked_line(Path("job.py"), "it")
    assert verdict["confidence"] == ("certain" if kind == "stopped" else "likely")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one native call", "stopped"])
def test_a_mute_process_is_placed_without_py_spy(cli, kind):
    main = "from trainsitter.process import py_spy; py_spy.program = lambda: None; from trainsitter.cli import main; main()"
    subprocess.run([sys.executable, "-c", main, "run", *STOP, "--", *script(HEAD + STALLS[kind])], capture_output=True)
    verdict = cli.last()["verdict"]
    assert (verdict["cause"], verdict["exit_code"]) == ("hang", 124)
    assert verdict["location"]["line"] == marked_line(Path("job.py"), "it")


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAUSES)
def test_a_healthy_pause_raises_no_alarm(cli, kind):
    verdict = cli.verdict(script(HEAD + PAUSES[kind]), *STOP)
    assert (verdict["outcome"], verdict["warnings"]) == ("succeeded", [])


@pytest.mark.slow
def test_idle_threads_do_not_make_a_sleeping_job_look_busy(cli):
    idle = "for _ in range(400):\n    threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    verdict = cli.verdict(script(HEAD + idle + STALLS["sleep"]), *STOP)
    assert verdict["cause"] == "hang" and "busy" not in " ".join(verdict["advice"])


@pytest.mark.slow
def test_a_spinning_job_is_called_busy(cli):
    assert "busy" in cli.verdict(script(HEAD + STALLS["spin"]), *STOP)["advice"][0]


@pytest.mark.slow
def test_a_phase_that_outlasts_its_timeout(cli):
    job = script("import time, trainsitter\nwith trainsitter.phase('upload', timeout=1):\n    time.sleep(1000)")
    verdict = cli.verdict(job, "--on-hang=stop")
    assert (verdict["cause"], verdict["location"]["line"]) == ("hang", 3)
    assert "in phase 'upload'" in verdict["evidence"][0]["text"]


@pytest.mark.slow
def test_by_default_a_hang_is_reported_once_and_so_is_its_end(cli):
    os.mkfifo("gate")
    job = script("print('step 1 loss 2')\nopen('gate').read()\nprint('step 2 loss 1')")
    with open("stderr", "w") as stderr:
        run = cli.start("run", "--hang-after=1s", "--", *job, stderr=stderr)
    wait_until(lambda: "job.py:2" in wait_for_text("stderr"))
    assert wait_until(lambda: cli.last()["stall"])["location"]["line"] == 2
    assert "hang" in cli("ls").stdout
    Path("gate").write_text("")
    assert run.wait() == 0
    said = Path("stderr").read_text()
    assert (said.count("has made no progress"), said.count("has recovered")) == (1, 1)
    assert cli.last()["stall"] is None and "recovered" in cli.last()["verdict"]["warnings"][0]


MOVES = """
    import sys
    sys.setswitchinterval({interval})
    def a(): sum(x for x in range(999))
    while True:
        a()
        a()
        a()
"""


@pytest.mark.slow
@pytest.mark.parametrize("interval", [0.005, 1000], ids=["as usual", "keeping the GIL from the probe"])
def test_a_job_that_moves_without_progress_is_only_warned_about(cli, interval):
    run = cli.start("run", *STOP, "--", *script(MOVES.format(interval=interval)))
    assert "though the job is busy" in (warning := run.stderr.readline()) and "job.py:" in warning
    run.terminate()
    assert run.wait() == 143


@pytest.mark.slow
def test_time_blocked_on_our_stdout_does_not_count(cli):
    run = cli.start("run", *STOP, "--", *script("print('x' * 5_000_000)"))
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(8)
    assert len(run.communicate()[0]) == 5_000_001 and run.returncode == 0


@pytest.mark.slow
def test_stacks_of_a_live_job_are_grouped(cli):
    script("""
        import os, time
        def barrier(): time.sleep(1000)
        def load_batch(): time.sleep(1000)
        print("ready")
        load_batch() if os.environ["RANK"] == "2" else barrier()
    """)
    launch = f"for rank in 0 1 2; do RANK=$rank WORLD_SIZE=3 {sys.executable} job.py & done; wait"
    run = cli.start("run", "--hang-after=off", "--", "sh", "-c", launch)
    assert [run.stdout.read(6) for _ in range(3)] == ["ready\n"] * 3
    expected = "ranks 0-1 wait at job.py:2; rank 2 is in load_batch, job.py:3"
    wait_until(lambda: cli("stacks", "last").stdout.startswith(expected))
    assert [group["ranks"] for group in cli.json("stacks")["groups"]] == [[2], [0, 1]]
    run.send_signal(signal.SIGTERM)
    assert run.wait() == 143


def test_stacks_of_a_finished_run(cli):
    cli("run", "--", "true")
    done = cli("stacks")
    assert done.returncode == 2 and "is not running" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("event", "ranks"), [("sleep", 3), ("sigstop", 2), ("loader", 2), ("dead_thread", 2)])
def test_a_stalled_rank_of_a_real_job(event, ranks):
    assert benchmark.stall_trial(event, ranks, 1)[:2] == (True, True)


@pytest.mark.slow
def test_a_hang_that_is_left_alone_explains_the_time_out_that_follows(cli):
    job = benchmark.job(2, "stalls.py", "--what=sleep", "--rank=1", "--collective-timeout=20")
    verdict = cli.verdict(job, "--hang-after=2s")
    assert (verdict["cause"], verdict["culprit"]["rank"], verdict["exit_code"]) == ("hang", 1, 1)
    assert verdict["evidence"][0]["source"] == "stacks" and json.dumps(verdict["location"]).count("sleep(10_000)")


@pytest.mark.slow
@pytest.mark.parametrize(("event", "ranks"), [("evaluate", 2), ("download", 1)])
def test_a_pause_of_a_real_job(event, ranks):
    assert benchmark.pause_trial(event, ranks, seconds=8)


@pytest.mark.slow
def test_taking_stacks_changes_no_result():
    assert benchmark.stacks_trial(20) == (20, True)


def sighting(rank, line, code, collectives=None):
    threads = [Thread("MainThread", True, [Location("/srv/train.py", line, "step", code)])]
    counters = {} if collectives is None else {"0": collectives}
    return ProcessSnapshot(
        pid=10 + rank, parent=1, host="n1", name="python", role="main", rank=rank, threads=threads, collectives=counters
    )


@pytest.mark.parametrize(
    ("ranks", "culprit", "summary"),
    [
        ([(52, "loss.item()"), (31, "read()")], 1, "rank 1 is stuck in step, train.py:31"),
        ([(52, "loss.item()"), (48, "loss.backward()"), (31, "read()")], 2, "rank 2 is stuck"),
        ([(52, "loss.item()")] * 4, None, "all ranks wait alike at train.py:52"),
        ([(31, "read()")] * 2, None, "all ranks wait alike at train.py:31"),
        ([(31, "read()"), (32, "write()")], None, "single out no rank"),
        ([(52, "loss.item()", 9), (52, "loss.item()", 8)], 1, "rank 1"),
        ([(31, "read()"), (31, "read()"), (52, "loss.item()")], None, "ranks 0-1 are stuck"),
    ],
)
def test_who_is_blamed(rules, ranks, culprit, summary):
    scene = JobSnapshot(time=0, processes=[sighting(rank, *each) for rank, each in enumerate(ranks)], world=len(ranks))
    verdict = explain_stall(scene, rules)
    assert (verdict.culprit and verdict.culprit.rank) == culprit and summary in verdict.summary


def timer_after(*pauses):
    learned, moment = StepTimer(), 0
    for pause in pauses:
        learned.add_steps(moment := moment + pause, 1)
    return learned


@pytest.mark.parametrize(
    ("pauses", "seconds", "may_stop"),
    [
        ([], 300, False),
        ([0.1] * 20, 40, True),
        ([20] * 9, 200, True),
        ([1] * 9 + [100], 200, True),
        ([900] * 9, 1800, True),
    ],
)
def test_auto_learns_the_usual_pause(pauses, seconds, may_stop):
    allowed = hang_thresholds("auto", timer_after(*pauses), None, 0)
    assert (round(allowed.seconds), allowed.may_stop) == (seconds, may_stop)
    assert hang_thresholds("auto", timer_after(*pauses), Phase("save", 7), 0).seconds == 7


@pytest.mark.parametrize(
    ("pauses", "slow"),
    [
        ([1] * 60 + [2.5] * 20, True),
        ([1] * 60 + [45] + [1] * 5, False),
        ([1] * 60 + [1.2] * 60, False),
        ([1] * 60 + [3] * 3, False),
    ],
)
def test_only_a_lasting_slowdown_counts(pauses, slow):
    assert (timer_after(*pauses).slowdown() is not None) == slow
