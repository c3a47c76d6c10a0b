import json
import os
import re
import stat
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pexpect
import pytest
from harness import TRAINSITTER, wait_until
from support import LOGS, script

import trainsitter
from trainsitter.cli import _COMMANDS

RUN_FIELDS = "id name project state cause command cwd host created started ended attempts params step metrics verdict"
VERDICT_FIELDS = "schema outcome cause confidence summary culprit victims phase frameworks exception location evidence advice retry warnings exit_code"


def edit_run(run_id, **fields):
    path = Path("home/runs", run_id, "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.slow
def test_a_run_has_one_shape_everywhere(cli):
    verdict = cli.verdict(script("print('step 7 loss 0.25'); 1 / 0"), "--project", "p")
    run = cli.last()
    assert cli.json("ls") == [run] and run["verdict"] == verdict
    assert set(RUN_FIELDS.split()) <= run.keys() and set(VERDICT_FIELDS.split()) <= verdict.keys()
    assert (run["name"], run["project"], run["cwd"], run["attempts"]) == ("job.py", "p", os.getcwd(), 1)
    assert (run["step"], run["metrics"], verdict["culprit"]["rank"]) == (7, {"loss": 0.25}, None)
    assert datetime.strptime(run["ended"], "%Y-%m-%dT%H:%M:%S.%f%z").utcoffset().total_seconds() == 0
    assert stat.S_IMODE(os.stat("home").st_mode) == 0o700
    assert cli.json("diagnose", f"home/runs/{run['id']}")["location"] == verdict["location"]


@pytest.mark.slow
def test_a_run_records_its_origin_and_no_secret(cli, monkeypatch):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    monkeypatch.setenv("HF_TOKEN", "first-secret")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    job = script(
        "import os, sys\nsys.excepthook = lambda *_: None\nraise ValueError(os.environ['HF_TOKEN'] + ' ' + sys.argv[2])"
    )
    cli("run", "--", *job, "--api-key", "second-secret", "--max-tokens", "512")
    run = cli.last()
    assert run["git"]["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert run["command"][2:] == ["--api-key", "***", "--max-tokens", "512"]
    assert (run["environment"]["NCCL_DEBUG"], run["environment"]["HF_TOKEN"]) == ("WARN", "***")
    assert not [path for path in Path("home").rglob("*") if path.is_file() and b"-secret" in path.read_bytes()]
    refused = cli("rerun")
    assert refused.returncode == 125 and "secret" in refused.stderr


@pytest.mark.slow
def test_naming_runs(cli):
    assert "no runs yet" in cli("show").stderr
    cli("run", "--name", "first", "--", "true")
    first = cli.last()["id"]
    cli("run", "--", "false")
    assert cli.json("show", first[:6])["id"] == cli.json("show", "first")["id"] == first != cli.last()["id"]
    assert [run["id"] for run in cli.json("ls", "--state", "succeeded")] == [first]
    assert re.search(rf"{first} +first +✓ succeeded", cli("ls").stdout)
    assert "exit with code 1" in cli("show").stdout
    missing = cli("show", "../..")
    assert missing.returncode == 2 and len(missing.stderr.splitlines()) == 1


@pytest.mark.slow
def test_unreadable_and_newer_runs_do_not_break_ls(cli):
    for _ in range(3):
        cli("run", "--", "true")
    good, newer, corrupt = (run["id"] for run in cli.json("ls"))
    edit_run(newer, format=99, state={"new": "shape"})
    Path("home/runs", corrupt, "run.json").write_text("{")
    listed = cli("ls")
    assert (
        good in listed.stdout and "newer trainsitter" in listed.stderr and f"{corrupt} is unreadable" in listed.stderr
    )
    assert cli("rm", corrupt).returncode == 0


@pytest.mark.slow
def test_logs_filters(cli):
    cli("run", "--", "printf", r"[rank0]: a\n[default1]:b\n[rank1]: c\n[rank10]: d\nplain\n")
    assert cli("logs", "--rank", "1").stdout == "[default1]:b\n[rank1]: c\n"
    assert cli("logs", "--rank", "1", "--tail", "1").stdout == "[rank1]: c\n"
    assert cli("logs", "--tail", "2").stdout == "[rank10]: d\nplain\n"
    assert cli("logs", "--tail", "0").stdout == ""
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z plain\n", cli("logs", "--timestamps", "--tail", "1").stdout)
    assert [json.loads(row)["rank"] for row in cli("logs", "--json").stdout.splitlines()] == [0, 1, 1, 10, None]


def test_logs_follow_until_the_run_ends(cli):
    job = cli.start("run", "--", "sh", "-c", "echo one; read x; echo two", stdin=subprocess.PIPE)
    wait_until(lambda: cli.json("ls"))
    follower = cli.start("logs", "-f")
    assert follower.stdout.readline() == "one\n"
    job.communicate("\n")
    assert follower.communicate(timeout=30)[0] == "two\n"


@pytest.mark.slow
def test_logs_follow_says_where_and_why_the_job_was_restarted(cli):
    program = "test -e began && exec echo two; touch began; echo one; read x; echo 1 > 1.pt; kill -9 $$"
    options = ["--retries=1", "--backoff=0s", "--checkpoint=*.pt"]
    job = cli.start("run", *options, "--", "sh", "-c", program, stdin=subprocess.PIPE)
    wait_until(lambda: cli.json("ls"))
    follower = cli.start("logs", "-f")
    assert follower.stdout.readline() == "one\n"
    job.communicate("\n")
    output, said = follower.communicate(timeout=30)
    assert output == "two\n" and said.splitlines() == [
        "trainsitter: the job was restarted from 1.pt (killed by SIGKILL); attempt 2 follows",
        f"trainsitter: the run's state is succeeded; `trainsitter show {cli.last()['id']}` says more",
    ]
    assert cli("logs").stderr == "trainsitter: this is attempt 2; `--attempt 1` prints the one before\n"
    assert cli("logs", "--attempt=2").stderr == cli("logs", "-f", "--json").stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [False, True], ids=["this host", "another host"])
def test_cancel(cli, elsewhere):
    job = cli.start("run", "--", "sleep", "100")
    run_id = wait_until(lambda: cli.json("ls"))[0]["id"]
    assert "still running" in cli("rm", run_id).stderr
    if elsewhere:
        edit_run(run_id, host="elsewhere", supervisor={"pid": 2**22 + 1, "started": 0, "machine": "elsewhere"})
    assert cli("cancel", run_id).returncode == 0
    assert (cli.last()["state"], job.wait()) == ("stopped", 143)


def test_a_run_on_another_host_is_lost_once_it_falls_silent(cli):
    cli("run", "--", "true")
    run_id = cli.last()["id"]
    edit_run(
        run_id,
        state="running",
        verdict=None,
        host="elsewhere",
        supervisor={"pid": 1, "started": 0, "machine": "elsewhere"},
    )
    assert cli.last()["state"] == "running"
    os.utime(f"home/runs/{run_id}/run.json", (0, 0))
    assert cli.last()["state"] == "lost"


@pytest.mark.slow
def test_rerun_restores_folder_options_and_tuning(cli):
    Path("work").mkdir()
    job = ["sh", "-c", "pwd; echo $NCCL_DEBUG; exit 3"]
    first = cli("run", "--name", "again", "--", *job, cwd="work", env=os.environ | {"NCCL_DEBUG": "INFO"})
    second = cli("rerun", "last")
    assert (second.returncode, second.stdout) == (3, first.stdout)
    assert [run["name"] for run in cli.json("ls")] == ["again", "again"]


@pytest.mark.slow
def test_rm_by_age(cli):
    cli("run", "--", "true")
    old = cli.last()["id"]
    edit_run(old, ended="2020-01-01T00:00:00Z")
    cli("run", "--", "true")
    assert cli("rm").returncode == 2
    assert cli("rm", "--older-than", "30d", "--dry-run").stdout == f"{old}\n" and len(cli.json("ls")) == 2
    cli("rm", "--older-than", "30d")
    assert os.listdir("home/runs") == [cli.last()["id"]] != [old]


def on_a_terminal(*arguments, answer=None):
    terminal = pexpect.spawn(TRAINSITTER, list(arguments), encoding="utf-8", timeout=60)
    asked = ""
    if answer is not None:
        terminal.expect_exact("[y/N]")
        asked = terminal.before
        terminal.send(answer)
    shown = asked + terminal.read()
    terminal.close()
    return terminal.exitstatus, shown


@pytest.fixture
def one_old_run(cli):
    cli("run", "--run-id=old", "--name=baseline", "--", "true")
    cli("run", "--run-id=new", "--", "true")
    edit_run("old", ended="2020-01-01T00:00:00Z")


@pytest.mark.slow
def test_rm_by_age_asks_on_a_terminal(one_old_run):
    for refusal in ("\n", "n\n", "\x04"):
        code, shown = on_a_terminal("rm", "--older-than=3000", answer=refusal)
        assert code != 0 and "Remove 1 run of 2 that ended more than 50 minutes ago?" in shown
        assert len(os.listdir("home/runs")) == 2
    code, shown = on_a_terminal("rm", "--older-than=1.5d", answer="y\n")
    assert (code, os.listdir("home/runs")) == (0, ["new"]) and "1 day 12 hours" in shown


@pytest.mark.slow
def test_rm_does_not_ask_with_yes_or_for_named_runs(one_old_run):
    assert on_a_terminal("rm", "--older-than=30d", "--yes")[0] == 0 and os.listdir("home/runs") == ["new"]
    assert on_a_terminal("rm", "--older-than=30d")[0] == 0
    assert on_a_terminal("rm", "new")[0] == 0 and os.listdir("home/runs") == []


@pytest.mark.slow
def test_a_dry_run_shows_names_and_ages_on_a_terminal(one_old_run):
    code, shown = on_a_terminal("rm", "--older-than=30d", "--dry-run")
    assert code == 0 and re.search(r"old +baseline +succeeded +\d+ d ago", shown) and len(os.listdir("home/runs")) == 2


def test_demo(cli):
    done = cli("demo")
    assert done.returncode == 0 and "KeyError on rank 2" in done.stderr and "Ranks 0-1, 3 failed only" in done.stderr


def test_doctor(cli, monkeypatch):
    assert {check["name"]: check["status"] for check in cli.json("doctor")["checks"]}["probe"] == "ok"
    monkeypatch.setenv("TRAINSITTER_HOME", "/dev/null/home")
    done = cli("doctor")
    assert done.returncode == 1 and "set TRAINSITTER_HOME" in done.stdout


@pytest.mark.slow
def test_version_and_help(cli):
    assert cli("--version").stdout == f"trainsitter {trainsitter.__version__}\n"
    for command in _COMMANDS:
        assert "Example" in cli(command, "--help").stdout


def test_completion_in_bash(cli):
    cli("run", "--", "true")
    complete = 'eval "$(trainsitter completion bash)"; COMP_WORDS=(trainsitter show ""); COMP_CWORD=2; _trainsitter_completion trainsitter; echo ${COMPREPLY[@]}'
    path = {"PATH": f"{Path(TRAINSITTER).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", complete], env=os.environ | path, text=True).split() == [
        "last",
        "true",
        cli.last()["id"],
    ]


@pytest.mark.slow
def test_python_run():
    verdict = trainsitter.run(script("raise KeyError('lr')"))
    assert isinstance(verdict, trainsitter.Verdict)
    assert (verdict.exception.type, verdict.location.line, verdict.exit_code) == ("KeyError", 1, 1)
    assert trainsitter.run(["sleep", "100"], timeout=0.2, probe=False).cause == "time_limit"
    assert trainsitter.run(["no-such-program"]).exit_code == 127
    for bad in ({"timeot": 1}, {"timeout": "soon"}):
        with pytest.raises(trainsitter.TrainsitterError, match="timeout"):
            trainsitter.run(["true"], **bad)


def test_python_diagnose():
    assert trainsitter.diagnose(LOGS / "captured/nccl-oom.log").culprit.rank == 2
    with pytest.raises(trainsitter.TrainsitterError, match="does not exist"):
        trainsitter.diagnose("missing.log")


def test_importing_the_package_loads_nothing_else():
    code = (
        "import sys, trainsitter; print([m for m in sys.modules if m.startswith(('trainsitter.', 'msgspec', 'click'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_our_clock_alone_does_not_make_a_run_elsewhere_lost(cli, monkeypatch):
    from trainsitter.store.runs import Store

    cli("run", "--", "true")
    edit_run(
        run_id := cli.last()["id"],
        state="running",
        verdict=None,
        host="far",
        supervisor={"pid": 1, "started": 0, "machine": "far"},
    )
    monkeypatch.setattr("time.time", lambda: 4e9)
    assert Store(Path("home")).get(run_id).state == "running"


@pytest.mark.slow
def test_a_name_outranks_the_start_of_an_id(cli):
    cli("run", "--run-id=7bq4k2ma", "--", "true")
    cli("run", "--name=7b", "--", "true")
    cli("rm", "7b")
    assert [run["id"] for run in cli.json("ls")] == ["7bq4k2ma"]


def test_rm_spares_a_run_that_the_disk_will_not_show(cli):
    Path("home/runs/dark").mkdir(parents=True)
    Path("home/runs/dark/run.json").symlink_to("run.json")
    assert cli("rm", "dark").returncode == 2 and Path("home/runs/dark").exists()
