import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import TRAINSITTER, wait_until
from support import children_of, is_gone, script, wait_for_text

from trainsitter.process import children

ESCAPERS = """
    import os, subprocess, sys, time
    worker = subprocess.Popen(["sleep", "1001"], start_new_session=True)
    subprocess.run(["setsid", "env", "-i", "sh", "-c", "trap '' TERM; sleep 1002 & echo $! > daemon"])
    print(os.getpid(), worker.pid, open("daemon").read().strip())
    sys.stdin.read()
    sys.exit(int(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("code", [0, 1])
def test_nothing_is_left_and_what_we_end_is_named(cli, code):
    done = cli("run", "--grace", "0.5", "--", *script(ESCAPERS), code)
    assert done.returncode == code
    assert all(map(is_gone, done.stdout.split()))
    assert "sleep 1001" in done.stderr and "sleep 1002" in done.stderr


def test_the_resource_tracker_is_not_named_among_the_leftovers(cli):
    job = script("""
        import multiprocessing.resource_tracker, subprocess
        subprocess.Popen(["sleep", "1001"], pass_fds=[multiprocessing.resource_tracker.getfd()])
        exit(1)
    """)
    (warning,) = cli.verdict(job)["warnings"]
    assert "sleep 1001" in warning and warning.count("(pid ") == 1


@pytest.mark.slow
def test_a_supervisor_that_is_itself_supervised_ends_its_helpers_without_a_warning(cli):
    assert cli("run", "--name=outer", "--", TRAINSITTER, "run", "--", "true").returncode == 0
    assert cli.json("show", "outer")["verdict"]["warnings"] == []


def test_a_helper_that_will_not_leave_is_killed():
    helper = children.start(["cat"], helper=True, stdin=subprocess.PIPE)
    helper.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(helper.pid).status() == psutil.STATUS_STOPPED)
    children.dismiss(helper)
    assert helper.returncode == -signal.SIGKILL


def test_an_uploader_may_finish_after_a_success(cli):
    done = cli("run", "--", "sh", "-c", "(sleep 1; echo uploaded; touch uploaded) &")
    assert (done.stdout, done.stderr) == ("uploaded\n", "")
    assert Path("uploaded").exists()


def test_kept_children_neither_hold_us_nor_die_of_our_leaving(cli):
    cli(
        "run",
        "--keep-children",
        "--",
        "sh",
        "-c",
        "(until [ -e go ]; do sleep .05; done; seq 100000 && echo yes > alive) &",
    )
    Path("go").touch()
    assert wait_for_text("alive")


def test_a_kept_child_that_never_stops_writing_does_not_hold_us(cli):
    assert cli("run", "--keep-children", "--", "sh", "-c", "yes &", stdout=subprocess.DEVNULL).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_after_kill_9_the_tree_is_stopped_and_the_run_is_lost(cli, kill):
    job = cli.start("run", "--grace", "1", "--", *script(ESCAPERS), 0, stdin=subprocess.PIPE)
    pids = job.stdout.readline().split()
    scratch = Path(psutil.Process(int(pids[0])).environ()["TRAINSITTER_PROBE_DIR"])
    wait_until(lambda: pids[2] in (scratch / "members.json").read_text() and cli.json("ls"))
    kill(job.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)))
    assert cli.last()["state"] == "lost"
    wait_until(lambda: not scratch.exists())


def test_after_kill_9_the_job_can_still_print_while_it_saves(cli):
    job = cli.start(
        "run", "--", "sh", "-c", "trap 'seq 500000 && echo yes > saved; exit' TERM; echo ready; sleep 100 & wait"
    )
    job.stdout.readline()
    job.kill()
    assert wait_for_text("saved")


def test_orphans_do_not_stay_zombies(cli):
    job = cli.start(
        "run",
        "--",
        "sh",
        "-c",
        "for i in $(seq 20); do (sleep 0.01 &); done; echo ready; read x",
        stdin=subprocess.PIPE,
    )
    job.stdout.readline()
    wait_until(lambda: sorted(child["name"] for child in children_of(job.pid)) == ["cat", "sh", "sh"])
    job.communicate("\n")


def test_children_that_we_inherit_are_not_the_jobs():
    shell = f"sleep 100 >/dev/null 2>&1 & echo $!; exec {TRAINSITTER} run --grace 0.1 -- false"
    assert not is_gone(subprocess.run(["bash", "-c", shell], capture_output=True, text=True).stdout)


@pytest.mark.parametrize("proc", [["--mount-proc"], []], ids=["own-proc", "host-proc"])
def test_as_pid_1(proc):
    namespace = ["unshare", "--map-root-user", "--pid", "--fork", *proc]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("PID namespaces are not allowed here")
    command = ["sh", "-c", "(sleep 100 &); echo $PPID; exec sleep 100"]
    outer = psutil.Popen([*namespace, TRAINSITTER, "run", "--", *command], stdout=subprocess.PIPE, text=True)
    assert outer.stdout.readline() == "1\n"
    outer.children()[0].terminate()
    assert outer.wait(30) == 143
