"""`diff`, and the line in which a failed run's verdict says what has changed."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import ROOT, script

from trainsitter.model.provenance import Change
from trainsitter.provenance.commands import entry_point
from trainsitter.provenance.compare import _loss_change
from trainsitter.provenance.contents import settings_in
from trainsitter.provenance.machine import describe_machine
from trainsitter.render.changes import since_line
from trainsitter.store.runs import Store

TRAIN = """
    import os, sys
    for step in range(1, 4 if os.path.exists("broken") else 6):
        print(f"step {step} loss {float(os.environ.get('SCALE', 1)) / step}")
    os.makedirs("outputs", exist_ok=True)
    for name in ("results.json", "outputs/config.yaml"):
        open(name, "w").write(str(os.getpid()))
    sys.exit(os.path.exists("broken"))
"""


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def commit():
    git("init")
    git("add", "--all", "--", ".", ":!home", ":!outputs", ":!results.json")
    git("commit", "--message=work")


def install(name, version, environment="env"):
    site = next(Path(environment).glob("lib/python*/site-packages"))
    for old in site.glob(f"{name}-*"):
        shutil.rmtree(old)
    (folder := site / f"{name}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder


def changes(cli, *runs, kinds=None):
    found = cli.json("diff", *runs)["changes"]
    return {
        (each["kind"], each["name"]): (each["a"], each["b"])
        for each in found
        if each["kind"] in (kinds or each["kind"])
    }


def files(cli, *runs):
    return {name for _, name in changes(cli, *runs, kinds=["file"])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "command", "in_git"),
    [
        ([], ["env/bin/python", "train.py", "--config", "run.yaml"], False),
        ([], ["bash", "launch.sh"], True),
        (["--no-probe"], ["env/bin/python", "train.py", "--config=run.yaml"], True),
    ],
)
def test_a_package_a_file_and_a_variable_are_named(cli, monkeypatch, options, command, in_git):
    script(TRAIN, "train.py")
    Path("run.yaml").write_text("optim:\n  lr: 1e-4\n")
    Path("launch.sh").write_text("env/bin/python train.py --config run.yaml\n")
    if in_git:
        commit()
    venv.create("env", symlinks=True)
    install("Fast_Kernels", "2.1.0")
    assert cli("run", *options, "--", *command).returncode == 0
    first = cli.last()["id"]

    install("Fast_Kernels", "1.9.0")
    Path("run.yaml").write_text("optim:\n  lr: 3e-4\n")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    monkeypatch.setenv("SCALE", "3")
    Path("broken").touch()
    said = " ".join(cli("run", *options, "--", *command).stderr.split())

    line = (
        f"Since {first}, which succeeded: fast-kernels 2.1.0 → 1.9.0; 1 file changed (run.yaml); "
        "run.yaml: optim.lr 1e-4 → 3e-4; NCCL_P2P_DISABLE unset → 1; SCALE unset → 3."
    )
    assert line in said and cli.last()["verdict"]["since"] == line
    found = changes(cli)
    found.pop(("speed", "steps a second"), None)
    assert found.pop(("file", "run.yaml"))
    assert found == {
        ("package", "fast-kernels"): ("2.1.0", "1.9.0"),
        ("config", "run.yaml: optim.lr"): ("1e-4", "3e-4"),
        ("environment", "NCCL_P2P_DISABLE"): (None, "1"),
        ("environment", "SCALE"): (None, "3"),
        ("outcome", "state"): ("succeeded", "failed (user_code)"),
        ("outcome", "step"): (5, 3),
        ("loss", "loss at step 3"): (pytest.approx(1 / 3), 1),
    }
    assert "2.1.0 → 1.9.0" in cli("diff", first, "last").stdout


def test_the_packages_are_the_scripts_and_not_its_launchers(cli):
    venv.create("env", symlinks=True)
    install("tiny", "0.1")
    script("pass", "train.py")
    cli("run", "--", *script("import subprocess, sys; subprocess.run(sys.argv[1:])"), "env/bin/python", "train.py")
    stored = json.loads(next(Path("home/runs").glob("*/provenance.json")).read_text())
    assert stored["packages"] == {"tiny": "0.1"}


@pytest.mark.slow
def test_an_edit_counts_once_however_git_holds_it(cli):
    job = script(TRAIN, "train.py")
    for name in ("model.py", "gone.py", "data.py"):
        Path(name).write_text("key = 1\n")
    commit()
    cli("run", "--", *job)
    first = cli.last()["id"]
    Path("model.py").write_text("key = 2\n")
    Path("gone.py").unlink()
    Path("layers").mkdir()
    Path("layers/new.py").touch()
    cli("run", "--", *job)
    assert files(cli) == {"model.py", "gone.py", "layers/new.py"}
    commit()
    cli("run", "--", *job)
    assert set(changes(cli, kinds=["file", "commit"])) == {("commit", ".")}
    assert files(cli, first, "last") == {"model.py", "gone.py", "layers/new.py"}


def test_pythons_own_library_on_the_import_path_is_not_the_jobs_code(cli, tmp_path, monkeypatch):
    for folder, name in [("python3", "os.py"), ("python3/lib-dynload", "native.c"), ("library", "layers.py")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).touch()
    folders = [tmp_path / folder for folder in ("python3", "python3/lib-dynload", "library")]
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, folders)))
    Path("work").mkdir()
    monkeypatch.chdir("work")
    cli("run", "--", *script(TRAIN, "train.py"))
    (stored,) = tmp_path.glob("home/runs/*/provenance.json")
    recorded = [Path(path).resolve() for path in json.loads(stored.read_text())["code"]["files"]]
    # Uncommitted edits in this clone are recorded too, since it is installed as an editable package.
    assert {path.name for path in recorded if not path.is_relative_to(ROOT.resolve())} == {"train.py", "layers.py"}


@pytest.mark.slow
def test_an_edit_in_an_editable_package(cli, tmp_path):
    venv.create("env", symlinks=True)
    (source := tmp_path / "library").mkdir()
    direct_url = {"url": source.as_uri(), "dir_info": {"editable": True}}
    (install("library", "1") / "direct_url.json").write_text(json.dumps(direct_url))
    Path("work").mkdir()
    for size in (1, 2):
        (source / "layers.py").write_text(f"size = {size}")
        cli("run", "--", "../env/bin/python", "-c", "pass", cwd="work")
    assert files(cli) == {"../library/layers.py"}


def test_no_secret_is_stored_and_none_goes_into_a_digest(cli, monkeypatch):
    job = script("import os; os.getenv('DB_PW'), os.getenv('UPSTREAM')")
    for secret in ("opensesame", "letmeinnow"):
        Path("run.yaml").write_text(f"token: {secret}\ndb:\n  pw: {secret}\n  pin: {ord(secret[0])}\nlr: 1\n")
        for name, value in {"HF_TOKEN": secret * 2, "DB_PW": secret, "UPSTREAM": secret * 3}.items():
            monkeypatch.setenv(name, value)
        cli("run", "--", *job, "run.yaml")
    first, second = (path.read_text() for path in Path("home/runs").glob("*/provenance.json"))
    assert first == second and "run.yaml" in first
    assert not changes(cli)


@pytest.mark.slow
def test_the_baseline_is_the_same_job_whatever_its_flags(cli):
    job = script(TRAIN, "train.py")
    cli("run", "--", *job, "--lr", "1")
    first = cli.last()["id"]
    cli("run", "--", *script("pass", "other.py"))
    refused = cli("diff")
    assert refused.returncode == 2 and "is the first of its job" in refused.stderr
    Path("broken").touch()
    assert cli.verdict(job, "--project=another")["since"] is None
    since = cli.verdict([*job, "--lr=2", "--fast"])["since"]
    assert since == f"Since {first}, which succeeded: 1 file changed (other.py); --fast absent → given; --lr 1 → 2."


@pytest.mark.slow
def test_a_failure_that_got_further_is_a_baseline(cli):
    job = script("import sys; print(f'step {open(\"steps\").read()} loss 1'); sys.exit(1)")
    lines = []
    for steps in ("10", "20", "5"):
        Path("steps").write_text(steps)
        lines.append(cli.verdict(job)["since"])
    assert lines[:2] == [None, None]
    assert lines[2].endswith("which reached step 20: code, packages, variables and command are the same.")


@pytest.mark.slow
def test_a_run_without_provenance_compares_by_its_commit(cli, monkeypatch):
    job = script(TRAIN, "train.py")
    Path("model.py").write_text("size = 1")
    commit()
    cli("run", "--", *job)
    first = cli.last()["id"]
    Path(f"home/runs/{first}/provenance.json").unlink()
    Path("model.py").write_text("size = 2")
    commit()
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    cli("run", "--", *job)
    found = changes(cli, kinds=["file", "package", "environment"])
    assert set(found) == {("file", "model.py"), ("environment", "NCCL_ALGO")}
    assert f"run {first} has no record of them: packages" in cli("diff").stderr


def test_runs_of_format_1_compare(cli):
    shutil.copytree(ROOT / "tests/formats/1/home/runs", "home/runs")
    runs = sorted(Store(Path("home")).all(), key=lambda run: run.state)
    assert ("outcome", "state") in changes(cli, runs[0].id, runs[-1].id)


@pytest.mark.slow
def test_the_job_does_not_wait_for_git(cli, monkeypatch):
    Path(".git").mkdir()
    Path("bin").mkdir()
    os.mkfifo("never")
    Path("bin/git").write_text(f"#!/bin/sh\nread line < {Path('never').absolute()}\n")
    Path("bin/git").chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    assert cli("run", "--", *script("print('ran')"), timeout=25).stdout == "ran\n"
    stored = json.loads(next(Path("home/runs").glob("*/provenance.json")).read_text())
    assert stored["python"]["executable"] == sys.executable and stored["code"]["named"]


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("python train.py", "torchrun --nproc-per-node 8 ./train.py --lr 1", True),
        ("uv run train.py", "bash -lc 'conda run -n ml python /w/train.py; echo done'", True),
        ("python -m pkg.train", "python -m torch.distributed.run -m pkg.train a=1", True),
        ("llamafactory-cli train a.yaml", "llamafactory-cli train b.yaml --stage sft", True),
        ("llamafactory-cli train a.yaml", "llamafactory-cli export a.yaml", False),
        ("python a/train.py", "python b/train.py", False),
        ("python -c pass", "python -c 1/0", False),
    ],
)
def test_what_is_the_same_job(a, b, same):
    assert (entry_point(shlex.split(a), "/w") == entry_point(shlex.split(b), "/w")) == same


@pytest.mark.parametrize(
    "text", ['{"zero": {"stage": 3, "name": "x"}}', "zero:\n  stage: 3  # most\n  name: x", "[zero]\nstage = 3"]
)
def test_settings(text):
    assert settings_in(text) == {"zero.stage": "3"}


def test_thinned_curves_are_compared_near_the_last_step_of_the_shorter():
    longer = [(0, step, 1 / step) for step in (1, 40, 80, 160)]
    assert _loss_change("loss", longer, [(0, 1, 1), (0, 77, None)]) == Change("loss", "loss near step 77", 1 / 80, None)
    assert _loss_change("loss", longer, [(0, 200, 1)]) is None


def test_many_packages_do_not_hide_the_likely_one_or_a_variable():
    many = [Change("package", name, "1", "2") for name in [*(f"a{number}" for number in range(80)), "torch", "z-z"]]
    earlier = Store(ROOT / "tests/formats/1/home").all()[0]
    line = since_line(earlier, [*many, Change("environment", "NCCL_ALGO", None, "Tree")], "z_z/x.py", is_complete=True)
    assert len(line) <= 220 and all(part in line for part in ("torch 1", "z-z 1", "NCCL_ALGO", "more in"))


def test_the_driver(tmp_path):
    (card := tmp_path / "proc/driver/nvidia/gpus/0000:04:00.0").mkdir(parents=True)
    (card / "information").write_text("Model: \t\t NVIDIA H200\nIRQ:   \t\t 33\n")
    (card / "../../version").write_text("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release")
    assert describe_machine(tmp_path).items() >= {("NVIDIA driver", "580.82.07"), ("GPUs", "1 NVIDIA H200")}
