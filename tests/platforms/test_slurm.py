"""On a real Slurm with two nodes."""

import shlex
import sys
from pathlib import Path

import pytest
from harness import JOBS, TRAINSITTER, free_port, wait_until
from support import script

pytestmark = pytest.mark.slow
RUN = f"{TRAINSITTER} run --notify me@lab.example"
WAITS = """
    import os, signal, sys, time
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open(f"ready-{os.environ['TRAINSITTER_ATTEMPT']}-{os.environ['SLURM_PROCID']}", "w").write(os.environ.get("TRAINSITTER_LAST_CAUSE", ""))
    time.sleep(999 * (os.environ["TRAINSITTER_ATTEMPT"] == "1"))
"""


def start_on_both_nodes(slurm, *arguments, sbatch=()):
    job = slurm.submit(f"srun {RUN} -- {shlex.join([*script(WAITS), *arguments])}", "-N2", "--exclusive", *sbatch)
    wait_until(lambda: len(list(Path().glob("ready-1-*"))) == 2)
    return job


def the_end(cli, slurm, mail, job):
    slurm.wait_for(job)
    wait_until(lambda: not any(run["state"] == "running" for run in cli.json("ls")))
    (run,), (sent,) = cli.json("ls"), mail.mails
    assert run["verdict"]["summary"].partition(" (")[0] in sent["Subject"]
    return run


def test_a_rank_that_fails_on_the_second_node_is_one_run_and_one_mail(cli, slurm, mail):
    torchrun = f"{Path(sys.executable).with_name('torchrun')} --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID"
    Path("node.sh").write_text(
        f"exec {RUN} -- {torchrun} --master-addr 127.0.0.1 --master-port {free_port()} {JOBS}/ddp.py --fault exception --rank 3"
    )
    job = slurm.submit("srun --kill-on-bad-exit sh node.sh", "-N2")
    run = the_end(cli, slurm, mail, job)
    assert (run["verdict"]["culprit"]["rank"], run["verdict"]["culprit"]["host"], run["verdict"]["victims"]) == (
        3,
        "n2",
        [0, 1, 2],
    )
    assert "rank 3" in mail.mails[0]["Subject"] and "n2" in mail.mails[0]["Subject"]
    assert Path(f"slurm-{job}.out").read_text().count("✗") == 1 and run["step"] == 4
    assert "the batch has no labels" in cli("logs", "--node=1").stdout
    assert cli.json("diagnose", "--slurm", job)["culprit"]["rank"] == 3


@pytest.mark.parametrize("manner", ["willing", "stubborn"])
def test_scancel_is_told_inside_kill_wait(cli, slurm, mail, manner):
    job = start_on_both_nodes(slurm, manner)
    slurm("scancel", job)
    run = the_end(cli, slurm, mail, job)
    assert (run["state"], run["cause"], run["verdict"]["summary"]) == ("stopped", "cancelled", "cancelled with scancel")


def test_the_time_limit(cli, slurm, mail):
    job = start_on_both_nodes(slurm, sbatch=["--time=5"])
    slurm("scontrol", "update", f"job={job}", "EndTime=now+1")
    run = the_end(cli, slurm, mail, job)
    assert (run["cause"], run["verdict"]["retry"]) == ("time_limit", "yes")
    assert cli.json("diagnose", "--slurm", job)["cause"] == "time_limit"


def test_a_lost_node(cli, slurm, mail):
    job = start_on_both_nodes(slurm, sbatch=["--no-requeue"])
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    run = the_end(cli, slurm, mail, job)
    assert (run["cause"], run["verdict"]["culprit"]["host"], run["verdict"]["retry"]) == (
        "node_failure",
        "n2",
        "elsewhere",
    )


def wait_for_second_run(slurm, job):
    """Slurm delays a requeued job until its old credential has expired. A node may refuse one that starts earlier."""
    wait_until(lambda: list(Path().glob("ready-2-*")))
    slurm.wait_for(job)


def test_preemption_with_requeue(cli, slurm, mail):
    job = start_on_both_nodes(slurm)
    slurm.submit("true", "-N2", "--exclusive", "--partition=high")
    wait_until(lambda: mail.mails)
    wait_for_second_run(slurm, job)
    assert [(run["cause"], run["attempts"]) for run in cli.json("ls")] == [("none", 2), ("preempted", 1)]
    assert len(mail.mails) == 2 and Path("ready-2-0").read_text() == "preempted"


@pytest.mark.parametrize(
    ("options", "message", "next_node"),
    [
        ([], "without node n1", "n2"),
        (["--nodes=2"], "node n1 is not excluded", "n1"),
        (["--nodelist=n1"], "node n1 is not excluded", "n1"),
        pytest.param(["--exclude=n2"], "node n1 is not excluded", "n1", marks=pytest.mark.exhaustive),
        pytest.param(["--nodes=2", "--partition=all"], "without node n1", "n2", marks=pytest.mark.exhaustive),
        pytest.param(["--nodes=2", "--partition=low,all"], "without node n1", "n2", marks=pytest.mark.exhaustive),
    ],
)
def test_requeue_leaves_out_the_node_to_blame_if_the_job_can_start_without_it(
    cli, slurm, mail, options, message, next_node
):
    job = script("""
        import os
        attempt = os.environ["TRAINSITTER_ATTEMPT"]
        open(f"ready-{attempt}-0", "w").write(os.environ["SLURMD_NODENAME"])
        if attempt == "1":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """)
    job = slurm.submit(f"exec {RUN} --requeue -- {shlex.join(job)}", *options)
    wait_until(lambda: message in (Path(f"slurm-{job}.out").read_text() if mail.mails else ""))
    wait_for_second_run(slurm, job)
    assert [Path(f"ready-{attempt}-0").read_text() for attempt in (1, 2)] == ["n1", next_node]
    assert [run["cause"] for run in cli.json("ls")] == ["none", "gpu_hardware"]


def test_steps_and_array_tasks_are_separate_runs(cli, slurm):
    step = f"srun -n2 {TRAINSITTER} run -- true"
    job = slurm.submit(f"{step}\n{step}", "-N2", "--array=0-1")
    slurm.wait_for(job)
    assert [(run["state"], run["nodes"]) for run in cli.json("ls")] == [("succeeded", 2)] * 4


def test_the_early_warning_reaches_should_stop(cli, slurm):
    job = script(
        "import time, trainsitter\nopen('ready', 'w').write(str(trainsitter.should_stop()))\nwhile not trainsitter.should_stop(): time.sleep(0.02)"
    )
    job = slurm.submit(f"exec {TRAINSITTER} run -- {shlex.join(job)}")
    wait_until(lambda: Path("ready").exists() and Path("ready").read_text())
    slurm("scancel", "--batch", "--signal=USR1", job)
    assert wait_until(lambda: cli.last()["verdict"])["exit_code"] == 0
