"""An attempt that ignores its checkpoint is warned of within three reports, and one that resumes never is."""

import math
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TRAINSITTER, wait_until

from trainsitter.supervise.monitors.progress import ProgressMonitor
from trainsitter.supervise.monitors.resumes import ResumeMonitor
from trainsitter.supervise.restarts.planner import GivenCheckpoint


def bar(n, total, prefix="", postfix=""):
    return f"{prefix}{100 * n // total:3d}%|██        | {n}/{total} [00:01<00:09, 9.5it/s{postfix}]"


# Each takes the number of steps that the model has made, the number made in this attempt, and the loss.
FORMATS = {
    "global": lambda step, own, loss: f"step {step} loss {loss:.4f}",
    "total": lambda step, own, loss: f"step {step}/200 loss {loss:.4f}",
    "per attempt": lambda step, own, loss: f"step {own} loss {loss:.4f}",
    "per epoch": lambda step, own, loss: f"epoch {(step - 1) // 20} step {(step - 1) % 20} loss {loss:.4f}",
    "per unnamed epoch": lambda step, own, loss: f"step {(step - 1) % 20}/20 loss {loss:.4f}",
    "epoch on its own line": lambda step, own, loss: (
        f"Epoch {(step - 1) // 20 + 1}/10\n" * (step % 20 == 1 or own == 1) + f"batch {(step - 1) % 20} loss {loss:.4f}"
    ),
    "jumping bar": lambda step, own, loss: (
        (bar(0, 200) + "\n") * (own == 1) + bar(step, 200) + f"\n{{'loss': {loss:.4f}, 'epoch': {step / 20}}}"
    ),
    "skipping bar": lambda step, own, loss: (
        "".join(bar(n, 200) + "\n" for n in range(step) if own == 1) + bar(step, 200, postfix=f", loss={loss:.4f}")
    ),
    "epoch bars": lambda step, own, loss: (
        (bar(0, 2, "Sanity Checking DataLoader 0: ") + "\n" + bar(0, 20, "Epoch 0: ") + "\n") * (own == 1)
        + bar((step - 1) % 20 + 1, 20, f"Epoch {(step - 1) // 20}: ", f", train_loss={loss:.4f}")
    ),
    "keras": lambda step, own, loss: (
        f"Epoch {(own - 1) // 20 + 1}/10\n" * (own % 20 == 1)
        + f"{(own - 1) % 20 + 1}/20 ━━━━━━━━━━━━━━━━━━━━ 1s 5ms/step - loss: {loss:.4f}"
    ),
    "sanity loss": lambda step, own, loss: "step 0 loss 2.3026\n" * (own == 1) + f"step {step} loss {loss:.4f}",
    "four ranks": lambda step, own, loss: "\n".join(
        f"[rank{rank}] step {step} loss {loss + rank / 100:.4f}" for rank in range(4)
    ),
    "no step": lambda step, own, loss: f"loss: {loss:.4f} lr: 0.001",
}
LOSSES = {
    "smooth": lambda step, noise: 2.3 - step / 100,
    "noisy": lambda step, noise: 0.4 + 2 * math.exp(-step / 15) + noise.gauss(0, 0.1),
    "flat": lambda step, noise: 0.7 + noise.gauss(0, 0.1),
    "constant": lambda step, noise: 0.5,
    "periodic": lambda step, noise: 2.3 - (step - 1) % 20 / 20,
}


def reports_until_warning(form, loss, *, resumes, saved=40, died=47, seeds=(1, 2), step_in_name=True):
    """Play two attempts, and return how many steps of the second it took to warn, or None."""
    warnings = []
    monitor = ResumeMonitor(warnings.append)
    for number, (done, last) in enumerate([(0, died), (saved, saved + 25) if resumes else (0, 25)], 1):
        monitor.start_attempt(number, GivenCheckpoint("ckpt", saved if step_in_name else None) if number > 1 else None)
        progress = ProgressMonitor()
        progress.resumes = monitor
        for step in range(done + 1, last + 1):
            value = loss(step, random.Random(f"{seeds[number - 1]} {step}"))
            progress.observe(form(step, step - done, value).encode() + b"\n")
            progress.catch_up()
            if (number, step) == (1, saved):
                Path("ckpt").write_text("weights")
            if warnings:
                return step - done
    return None


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_a_true_resume_is_never_warned_of(form):
    for name, loss in LOSSES.items():
        for saved, died, seeds in [(40, 47, (1, 1)), (30, 69, (1, 2)), (4, 6, (3, 4))]:
            found = reports_until_warning(FORMATS[form], loss, resumes=True, saved=saved, died=died, seeds=seeds)
            assert found is None, (name, saved)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("loss", "seeds"), [("smooth", (1, 1)), ("noisy", (1, 2)), ("flat", (1, 1))])
def test_an_ignored_checkpoint_is_warned_of_within_three_reports(form, loss, seeds):
    assert reports_until_warning(FORMATS[form], LOSSES[loss], resumes=False, seeds=seeds) in (1, 2, 3)


def test_a_long_run_whose_curve_has_been_thinned():
    def loss(step, noise):
        return 1 + 9 * math.exp(-step / 300) + noise.gauss(0, 0.1)

    assert reports_until_warning(FORMATS["global"], loss, resumes=False, saved=2000, died=2100) == 3
    assert reports_until_warning(FORMATS["per attempt"], loss, resumes=True, saved=2000, died=2100) is None


def test_a_checkpoint_with_no_step_is_placed_by_its_time():
    for resumes, expected in [(False, 3), (True, None)]:
        found = reports_until_warning(FORMATS["per attempt"], LOSSES["noisy"], resumes=resumes, step_in_name=False)
        assert found == expected


def test_steps_alone_tell_only_if_they_count_all_of_training():
    assert reports_until_warning(lambda step, *_: f"step {step}/200", LOSSES["flat"], resumes=False) == 3
    assert reports_until_warning(FORMATS["global"], LOSSES["flat"], resumes=False) is None


JOB = """
import os, signal, sys, time
resumed = os.environ.get("TRAINSITTER_RESUME_FROM")
start = int(open(resumed).read()) if resumed and sys.argv[1] == "honours" else 0
for step in range(start + 1, 61):
    print(f"step {step} loss {2.3 - step / 100:.4f}", flush=True)
    if step % 20 == 0:
        open(f"checkpoint-{step}", "w").write(str(step))
    if step == 45 and not resumed:
        os.kill(os.getpid(), signal.SIGKILL)
    while resumed and step == 3 and os.path.exists("hold"):
        time.sleep(0.02)
"""
RESUMING = ["--checkpoint=checkpoint-*", "--backoff=0"]


def job(behaviour):
    Path("train.py").write_text(JOB)
    return [sys.executable, "train.py", behaviour]


def start_overs(run):
    return [warning for warning in run["warnings"] if "started over" in warning]


@pytest.mark.slow
def test_the_warning_comes_at_once_and_stays_in_the_verdict(cli, web):
    Path("hold").touch()
    cli("run", "--detach", "--retries=1", f"--notify={web.url}", *RESUMING, "--", *job("ignores"))
    wait_until(lambda: start_overs(cli.last()))
    assert cli.last()["step"] == 3
    wait_until(lambda: "started over" in str(web.requests))
    Path("hold").unlink()
    wait_until(lambda: cli.last()["state"] == "succeeded")
    [warning] = start_overs(cli.last()["verdict"])
    assert "checkpoint-40" in warning and "The script must load" in warning


@pytest.mark.exhaustive
def test_after_a_requeue(cli, slurm):
    run = shlex.join([TRAINSITTER, "run", *RESUMING, "--", *job("ignores")])
    number = slurm.submit(f"{run} || {{ scontrol requeue $SLURM_JOB_ID; sleep 60; }}", "--requeue")
    slurm.wait_for(number)
    assert [len(start_overs(cli.json("show", each["id"]))) for each in cli.json("ls")] == [1, 0]


@pytest.mark.slow
def test_the_first_attempt_of_a_continued_run(cli):
    subprocess.run([TRAINSITTER, "run", *RESUMING, "--", *job("ignores")])
    result = subprocess.run([TRAINSITTER, "rerun", "--resume"], capture_output=True, text=True)
    assert len(start_overs(cli.last())) == 1, result.stderr
    assert "warning: attempt 2 started over" in result.stderr and "Warning: attempt 2 started over" in result.stderr
