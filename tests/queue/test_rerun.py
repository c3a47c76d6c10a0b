"""Mending sweeps with `rerun`, which code it runs, and the selection that it shares with `ls` and `rm`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import wait_until

# It takes NAME=VALUE arguments, as a Hydra application does, and fails for the values that `broken` lists.
TRAIN = """
options=" $* "
for word; do case $word in lr=*) lr=${word#lr=};; esac; done
echo "$*" >> "$CALLS"
case $options in *" fixed=1 "*) ;; *) if grep -qx "$lr" "$BROKEN"; then echo "KeyError: 'lr'" >&2; exit 3; fi;; esac
echo "step 1 loss=0.$lr"
"""


@pytest.fixture(autouse=True)
def project(isolated, tmp_path, monkeypatch):
    """Work in a folder that holds only the code."""
    monkeypatch.setenv("TRAINSITTER_SLOTS", "1")
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("BROKEN", str(tmp_path / "broken"))
    (tmp_path / "broken").write_text("2\n5\n")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("train.sh").write_text(TRAIN)


def mend():
    Path("../broken").write_text("")


def calls():
    return Path("../calls").read_text().splitlines()


def sweep_of(cli, values, *options):
    cli("submit", *options, f"--sweep=lr={values}", "--", "sh", "train.sh", "lr={lr}")
    cli("wait")
    return cli.last()["sweep"]


def outcomes(cli, *arguments):
    return [(run["params"]["lr"], run["state"]) for run in cli.json("results", *arguments)]


def commit():
    identity = ["-c", "user.name=test", "-c", "user.email=test@lab.example"]
    for arguments in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "change"]):
        subprocess.run(["git", *arguments], check=True)


@pytest.mark.slow
def test_a_sweep_of_six_with_two_failures_is_finished_with_one_command(cli):
    sweep = sweep_of(cli, "6,5,4,3,2,1")
    Path("train.sh").write_text(TRAIN.replace("exit 3", ":").replace("KeyError: 'lr'", ""))
    done = cli("rerun", sweep, "--failed", cwd="..")
    assert done.returncode == 0 and len(done.stdout.split()) == 2 and "1 file changed (train.sh)" in done.stderr
    assert " RERUN_ID` will have the details" in done.stderr
    assert cli("rerun", sweep, "--failed").stdout == ""
    assert cli("wait", sweep).returncode == 0 and sorted(calls()[6:]) == ["lr=2", "lr=5"]
    ranking = [(str(lr), "succeeded") for lr in range(1, 7)]
    assert outcomes(cli, sweep, "--sort=loss") == outcomes(cli, "--sort=loss") == ranking
    assert len(cli.json("ls", "--sweep", sweep)) == 8


@pytest.mark.exhaustive
def test_only_the_latest_try_counts_and_a_try_in_the_foreground_stays_in_its_sweep(cli):
    sweep = sweep_of(cli, "2,5", "--env=NOTE=kept", "--name=lr{lr}")
    assert cli("rerun", "lr2").returncode == 3
    assert cli("rerun", "lr5", "--", "fixed=1").returncode == 0 and cli.last()["name"] == "lr5"
    assert "origin" not in cli.last()["options"]
    assert outcomes(cli, sweep) == [("2", "failed"), ("5", "succeeded")]
    assert cli("rerun", sweep, "--cause=gpu_oom").stdout == ""
    Path("train.sh").write_text(f'test "$NOTE" = kept || exit 9\n{TRAIN}')
    assert len(cli("rerun", "--failed", "--", "fixed=1", "out={lr}").stdout.split()) == 1
    assert cli("wait", sweep).returncode == 0 and calls()[-1] == "lr=2 fixed=1 out=2"


@pytest.mark.slow
def test_a_sweep_that_is_submitted_again_shows_the_jobs_that_it_skipped(cli):
    first = sweep_of(cli, "1,2,3")
    second = sweep_of(cli, "1,4,3")
    assert second != first and calls()[3:] == ["lr=4"]
    assert outcomes(cli, "--sweep=last", "--sort=lr") == [(lr, "succeeded") for lr in "134"]
    sweep_of(cli, "1,4")
    assert [lr for lr, _ in outcomes(cli, "--sweep=last")] == ["1", "4"]
    assert len(cli("rm", "--sweep", second).stdout.split()) == 1 and len(outcomes(cli, first)) == 3


@pytest.mark.exhaustive
def test_a_paused_sweep_goes_on_and_sends_a_new_digest(cli, mail):
    Path("../broken").write_text("1\n2\n3\n")
    Path("base.json").write_text('{"lr": 0}')
    command = ["sh", "train.sh", "lr={lr}", "{config}"]
    cli("submit", "--notify=me@lab.example", "--config=base.json", "--sweep=lr=1,2,3,4", "--", *command)
    assert "paused" in cli("wait").stderr
    wait_until(lambda: len(mail.mails) == 1)
    mend()
    ids = cli("rerun", "--sweep=last", "--failed").stdout.split()
    assert cli("wait").returncode == 0
    assert ids[-1] in calls()[-1] and json.loads(Path(calls()[-1].split()[1]).read_text()) == {"lr": 3}
    wait_until(lambda: len(mail.mails) == 2)
    assert "4 of 4 succeeded" in mail.mails[1]["Subject"]


@pytest.mark.exhaustive
def test_a_sweep_goes_back_to_slurm_with_its_options(cli, slurm):
    sweep = sweep_of(cli, "1,2", "--snapshot", "--on=slurm", "--slurm-option=--job-name=kept")
    Path("train.sh").write_text('test "$SLURM_JOB_NAME" = kept')
    assert len(cli("rerun", sweep, "--failed").stdout.split()) == 1
    assert cli("wait", sweep).returncode == 0 and outcomes(cli, sweep) == [("1", "succeeded"), ("2", "succeeded")]
    alone = cli("rerun", "last", "--same-code").stdout.strip()
    assert cli.json("wait", alone)[0]["platforms"][0]["platform"] == "slurm"


@pytest.mark.slow
def test_same_code_runs_the_snapshot_and_a_plain_rerun_says_that_it_does_not(cli):
    Path("lib").mkdir()
    Path("lib/helper.py").write_text("VERSION = 'old'\n")
    Path("keys.py").write_text("api_key = 'unchanged'\n")
    Path("job.py").write_text("import helper\nprint(helper.VERSION)\n")
    commit()
    first = cli("submit", "--snapshot", "--", sys.executable, "job.py", env=os.environ | {"PYTHONPATH": "lib"})
    first = first.stdout.strip()
    cli("wait")
    Path("lib/helper.py").write_text("VERSION = 'newer'\n")
    commit()
    today = cli("rerun", first)
    assert today.stdout == "newer\n" and "1 file changed (lib/helper.py)" in today.stderr
    assert " last` will have the details" in today.stderr
    assert "--same-code" in today.stderr
    files = [each["name"] for each in cli.json("diff", first, "last")["changes"] if each["kind"] == "file"]
    assert files == ["lib/helper.py"]
    refused = cli("rerun", "last", "--same-code")
    assert refused.returncode == 125 and "has no snapshot" in refused.stderr
    Path("job.py").unlink()
    assert cli("rerun", first, "--same-code").stdout == "old\n"
    assert cli.last()["command"][1] == "job.py" and cli.last()["git"] == cli.json("show", first)["git"]
    queued = cli("rerun", first, "--same-code", "--on=local").stdout.strip()
    assert cli("wait", queued).returncode == 0 and cli("logs", queued).stdout == "old\n"
    shutil.rmtree(cli.last()["snapshot"])
    assert "is gone" in cli("rerun", first, "--same-code").stderr


@pytest.mark.slow
def test_a_job_records_that_its_code_changed_while_it_waited(cli):
    cli("pause")
    edited = cli("submit", "--", "sh", "train.sh", "lr=1").stdout.strip()
    Path("train.sh").write_text(f"{TRAIN}\necho more\n")
    unchanged = cli("submit", "--", "sh", "train.sh", "lr=3").stdout.strip()
    Path("written.yaml").write_text("lr: 1\n")
    cli("resume")
    runs = {run["id"]: run for run in cli.json("wait")}
    assert runs[edited]["changed_since_submit"] == ["train.sh"] and "train.sh" in runs[edited]["warnings"][0]
    assert runs[unchanged]["changed_since_submit"] == runs[unchanged]["warnings"] == []
    assert "the code is the same" in cli("rerun", unchanged).stderr


@pytest.mark.slow
def test_runs_from_the_foreground_run_in_turn_and_one_with_a_secret_is_left_out(cli):
    cli("run", "--name=shell", "--", "sh", "-c", "sh train.sh lr=2")
    cli("run", "--name=several", "--", "sh", "-c", "sh train.sh lr=5 && true")
    cli("run", "--name=secret", "--", "sh", "train.sh", "lr=2", "--api-key=abcdefgh")
    done = cli("rerun", "shell", "several", "secret", "--", "fixed=1")
    assert done.returncode == 125 and calls()[3:] == ["lr=2 fixed=1"]
    assert "held a secret" in done.stderr and "several commands" in done.stderr
    assert cli("rerun", "several", "shell").returncode == 3 and calls()[4:] == ["lr=5", "lr=2 fixed=1"]
    assert cli("rerun", "--", "several").returncode == 3 and calls()[6:] == ["lr=5"]


@pytest.mark.slow
def test_resume_continues_a_run_and_a_plain_rerun_says_that_it_starts_over(cli):
    Path("job.sh").write_text('echo "from [$2]"; echo weights > step-5.pt; exit 1\n')
    cli("run", "--", "sh", "job.sh")
    refused = cli("rerun", "--resume")
    assert refused.returncode == 125 and "no checkpoint" in refused.stderr
    cli("run", "--checkpoint=step-*.pt", "--resume-args=--from {checkpoint}", "--", "sh", "job.sh")
    first = cli.last()["id"]
    assert cli("rerun", "--resume", first).stdout == "from [step-5.pt]\n" and cli.last()["continues"] == first
    queued = cli("rerun", "--resume", "--on=local").stdout.strip()
    cli("wait")
    assert cli.last()["attempts"] == 3 and "from [step-5.pt]" in cli("logs", queued, "--attempt=3").stdout
    plain = cli("rerun")
    assert plain.stdout == "from []\n" and "starts over" in plain.stderr and "rerun --resume" in plain.stderr


@pytest.mark.slow
def test_a_queued_run_does_not_start_over_if_its_checkpoint_has_gone(cli):
    Path("job.sh").write_text('echo "from [$2]" >> "$CALLS"; echo weights > step-5.pt; exit 1\n')
    cli("run", "--checkpoint=step-*.pt", "--resume-args=--from {checkpoint}", "--", "sh", "job.sh")
    first = cli.last()["id"]
    cli("submit", "--", "sh", "-c", "until [ -e ../go ]; do sleep 0.05; done; rm step-5.pt")
    queued = cli("rerun", "--resume", "--on=local", first).stdout.strip()
    Path("../go").touch()
    cli("wait")
    assert calls() == ["from []"] and "no longer has a complete checkpoint" in cli("show", queued).stdout


@pytest.mark.slow
def test_detached_runs_in_turn_print_their_ids_as_one_reply(cli):
    for name in ("one", "two"):
        cli("run", f"--name={name}", "--", "sh", "train.sh", "lr=1")
    ids = json.loads(cli("rerun", "--detach", "--json", "one", "two").stdout)["ids"]
    cli("wait", *ids)
    assert [cli.json("show", each)["name"] for each in ids] == ["one", "two"]


@pytest.mark.slow
def test_ls_and_rm_select_alike(cli):
    cli("run", "--name=good", "--project=a", "--", "true")
    cli("run", "--name=bad", "--project=a", "--", "false")
    cli(
        "run",
        "--name=full",
        "--project=b",
        "--",
        "sh",
        "-c",
        "echo 'OSError: [Errno 28] No space left on device'; false",
    )
    for selection, names in [
        (["--state=failed", "--project=a"], ["bad"]),
        (["--cause=disk_full,hang"], ["full"]),
        (["--newer-than=1h", "--state=succeeded"], ["good"]),
        (["--older-than=1h"], []),
    ]:
        listed = cli.json("ls", *selection)
        assert [run["name"] for run in listed] == names
        assert cli("rm", "--dry-run", *selection).stdout.split() == [run["id"] for run in listed]
    for mistake in ("--cause=gpu_om", "--sweep=", "--newer-than=soon"):
        assert cli("rm", mistake).returncode == 2
