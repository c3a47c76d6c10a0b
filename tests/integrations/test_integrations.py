"""The callbacks in their real trainers."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import free_port, torchrun, wait_until
from support import ROOT

TRAINERS = ["lightning", "transformers", "keras"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))


def job(trainer, steps, failing=-1, ranks=1):
    arguments = [ROOT / f"tests/data/trainers/with_{trainer}.py", *map(str, (steps, failing, ranks))]
    return torchrun(ranks, *arguments) if ranks > 1 and trainer == "transformers" else [sys.executable, *arguments]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "ranks", "number"),
    [("lightning", 2, signal.SIGTERM), ("transformers", 2, signal.SIGUSR1), ("keras", 1, signal.SIGUSR2)],
)
def test_on_a_warning_all_ranks_save_and_stop_at_one_step(cli, web, monkeypatch, trainer, ranks, number):
    monkeypatch.setenv("TRAINSITTER_NOTIFY", web.url)
    with open("output", "w") as output:
        run = cli.start("run", "--", *job(trainer, 10**6, ranks=ranks), stdout=output, stderr=output)
    wait_until(lambda: any("loss" in shown["metrics"] for shown in cli.json("ls")))
    run.send_signal(number)
    assert run.wait() == (143 if number == signal.SIGTERM else 0)
    shown, ends = cli.last(), re.findall(r"ended at (\d+)", Path("output").read_text())
    assert ends == [str(shown["step"])] * ranks and shown["total"] == 10**6
    assert Path(shown["checkpoint"]).exists() and ends[0] in shown["checkpoint"]
    assert (shown["state"], [body["event"] for body in web.bodies]) == ("stopped", ["stop"])


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "failing"), [*((name, 12) for name in TRAINERS), ("keras", -1)])
def test_unsupervised_it_notifies_by_itself(web, trainer, failing):
    done = subprocess.run(
        job(trainer, 20, failing), env=os.environ | {"TRAINSITTER_NOTIFY": web.url}, capture_output=True
    )
    (body,) = web.bodies
    assert (done.returncode, body["event"], body["run"]["step"]) == (
        (1, "failure", 12) if failing > 0 else (0, "success", 20)
    )
    assert failing < 0 or body["verdict"]["exception"]["type"] == "KeyError"
    assert "loss" in body["run"]["metrics"]


@pytest.mark.slow
def test_in_a_notebook_a_failure_is_told_when_its_cell_ends(web):
    shell = "import IPython, os, sys; IPython.InteractiveShell.instance().run_cell(open(sys.argv.pop(1)).read()); os._exit(0)"
    environment = os.environ | {"TRAINSITTER_NOTIFY": web.url, "IPYTHONDIR": "ipython"}
    subprocess.run(
        [sys.executable, "-c", shell, *job("keras", 20, 3)[1:]], env=environment, capture_output=True, check=True
    )
    assert [body["verdict"]["exception"]["type"] for body in web.bodies] == ["KeyError"]
