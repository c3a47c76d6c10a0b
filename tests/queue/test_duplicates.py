"""`submit` skips only work that is known to be the same."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import wait_until
from support import script

GIT = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
WRITES_OUTPUTS = """
import pathlib, sys
folder = pathlib.Path("outputs", sys.argv[1], ".hydra")
folder.mkdir(parents=True, exist_ok=True)
for name in (folder / "config.yaml", "metrics.json", "scores.csv", sys.argv[2]):
    open(name, "a").write(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def project(isolated):
    Path("project").mkdir()
    os.chdir("project")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def commit(folder):
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "first"]):
        subprocess.run([*GIT, "-C", folder, *arguments], check=True)


def queued(cli, *arguments):
    done = cli("submit", *arguments)
    assert done.returncode == 0, done.stderr
    return len(done.stdout.split())


@pytest.mark.slow
def test_every_kind_of_input_counts_in_git(cli, monkeypatch):
    write("../library/layer.py", "")
    commit("../library")
    write(".gitignore", "local.yaml")
    commit(".")
    subprocess.run([*GIT, "submodule", "-q", "add", os.path.abspath("../library")], check=True)
    names = ["conf/exp/big.yaml", "local.yaml", "library/layer.py", "../path/a.py", "../linked/a.txt", "../data/a.csv"]
    for name in names:
        write(name, "1")
    Path("link").symlink_to("../linked")
    monkeypatch.setenv("PYTHONPATH", "../path")
    job = ["--", *script("pass"), "+exp=big", "--data=../data"]
    cli("pause")
    assert (queued(cli, *job), queued(cli, *job)) == (1, 0)
    for name in names:
        write(name, "2")
        assert queued(cli, *job) == 1, name
    write(names[0], "2")
    assert queued(cli, *job) == 0


@pytest.mark.slow
def test_inputs_count_outside_git(cli):
    names = [
        "conf/config.yaml",
        "model.py",
        "../tools/sibling.py",
        "env/lib/python3/site-packages/a-1.dist-info/RECORD",
    ]
    for name in [*names, "env/pyvenv.cfg"]:
        write(name, "1")
    job = ["--", *script("pass", "../tools/train.py")]
    cli("pause")
    assert (queued(cli, *job), queued(cli, *job)) == (1, 0)
    for name in names:
        write(name, "2")
        assert queued(cli, *job) == 1, name


@pytest.mark.slow
def test_a_sweep_is_skipped_in_spite_of_its_outputs(cli):
    sweep = ["--file=jobs.csv", "--", *script(WRITES_OUTPUTS), "{n}", "model-{n}.bin"]
    write("jobs.csv", "n\n1\n")
    assert queued(cli, *sweep) == 1 and cli("wait").returncode == 0
    write("jobs.csv", "n\n1\n2\n")
    assert queued(cli, *sweep) == 1 and cli("wait").returncode == 0
    assert queued(cli, *sweep) == 0
    write("scores.csv", "edited by hand")
    assert queued(cli, *sweep) == 2


@pytest.mark.slow
def test_edits_while_a_job_runs_are_not_taken_for_its_outputs(cli):
    write("prompts.txt", "1")
    write("conf/config.yaml", "1")
    job = ["--", "sh", "-c", "touch started; sleep 100"]
    queued(cli, *job)
    wait_until(Path("started").exists)
    assert queued(cli, *job) == 0
    for name, text in [("prompts.txt", "2"), ("conf/exp/new.yaml", "1"), ("conf/exp/new.yaml", "2")]:
        write(name, text)
        assert queued(cli, *job) == 1, name


@pytest.mark.slow
def test_a_job_that_ran_edited_code_has_not_done_the_original(cli):
    write("model.py", "1")
    job = ["--", *script("import model")]
    cli("pause")
    queued(cli, *job)
    write("model.py", "2")
    queued(cli, *job)
    cli("resume")
    cli("wait")
    write("model.py", "1")
    assert queued(cli, *job) == 1


def test_with_too_many_files_the_work_runs_again():
    for number in range(10):
        write(f"data/{number}", "")
    code = "import trainsitter.queue.inputs as i, trainsitter.cli as c; i.MAX_FILES = 5; c.main()"
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", code, "submit", "true"], capture_output=True, text=True)
        assert len(done.stdout.split()) == 1 and "duplicates are not skipped" in done.stderr
