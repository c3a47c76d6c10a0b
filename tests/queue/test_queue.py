"""The queue, with real dispatchers and jobs."""

import csv
import io
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import queueing as benchmark
from harness import TRAINSITTER, kill_tree, wait_until
from support import script

GATED = ["sh", "-c", 'echo "$0" >> started; until [ -e "go-$0" ] || [ -e go ]; do sleep 0.02; done']


@pytest.fixture(autouse=True)
def one_slot(isolated, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_SLOTS", "1")


def submit(cli, *arguments, **options):
    done = cli("submit", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def started():
    return Path("started").read_text().split() if Path("started").exists() else []


def reason(cli, run_id):
    return cli.json("show", run_id)["waiting_for"] or ""


@pytest.mark.slow
def test_a_job_keeps_its_folder_and_environment_and_the_dispatcher_leaves(cli, monkeypatch):
    first = submit(cli, "--", *GATED, "a")
    Path("elsewhere").mkdir()
    monkeypatch.setenv("MY_TOKEN", "kept-in-private")
    job = ["sh", "-c", 'echo "$PWD $MY_TOKEN $MORE" > seen']
    (second,) = submit(cli, "--env=MORE=a=b", "--project=p", "--", *job, cwd="elsewhere")
    wait_until(lambda: "CPU slot" in reason(cli, second))
    assert "for a CPU slot" in cli("ls").stdout
    (private,) = [
        path for path in Path("home").rglob("*") if path.is_file() and b"kept-in-private" in path.read_bytes()
    ]
    assert private.stat().st_mode & 0o077 == 0
    Path("go").touch()
    assert cli("wait", *first, second).returncode == 0 and not private.exists()
    assert Path("elsewhere/seen").read_text() == f"{Path('elsewhere').absolute()} kept-in-private a=b\n"
    wait_until(lambda: benchmark.dispatcher() is None)


@pytest.mark.slow
def test_priority_after_pause_and_cancel(cli):
    cli("pause")
    names = {"low": [], "gone": [], "high": ["--priority=5"]}
    ids = {name: submit(cli, *options, "--", *GATED, name)[0] for name, options in names.items()}
    submit(cli, "--priority=9", f"--after={ids['low']}", "--", *GATED, "after")
    (orphan,) = submit(cli, f"--after={ids['gone']}", "--", *GATED, "orphan")
    assert "paused" in reason(cli, ids["low"]) and not started()
    cli("cancel", ids["gone"])
    Path("go").touch()
    cli("resume")
    assert cli("wait").returncode == 1 and started() == ["high", "low", "after"]
    assert "did not succeed" in cli.json("show", orphan)["verdict"]["summary"] and cli("wait").returncode == 0


@pytest.mark.slow
def test_values_stay_single_arguments_and_other_braces_survive(cli):
    job = [*script("import json, sys\nprint(json.dumps(sys.argv[1:]))"), "{a}", '{"k": {b}}', "${a}{c}"]
    ids = submit(cli, "--sweep=a=x y;z,'1,2'", "--sweep=b=[1,2],{a}", "--", *job)
    assert cli("wait").returncode == 0
    seen = [json.loads(cli("logs", run_id).stdout) for run_id in ids]
    assert seen == [[a, f'{{"k": {b}}}', "${a}{c}"] for a in ("x y;z", "1,2") for b in ("[1,2]", "{a}")]


@pytest.mark.slow
def test_each_job_gets_its_own_config(cli):
    Path("base.json").write_text('{"optim": {"lr": 1, "beta": 0.9}, "tag": "x"}')
    ids = submit(cli, "--config=base.json", "--sweep=optim.lr=1e-3,.5", "--sweep=tag=7", "--", "cat", "{config}")
    cli("wait")
    assert [json.loads(cli("logs", run_id).stdout) for run_id in ids] == [
        {"optim": {"lr": lr, "beta": 0.9}, "tag": "7"} for lr in (0.001, 0.5)
    ]
    Path("base.json").write_text('{"tag": "x", "optim": {"beta": 0.9, "lr": 1}}')
    assert not submit(cli, "--config=base.json", "--sweep=optim.lr=1e-3", "--sweep=tag=7", "--", "cat", "{config}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("jobs.csv", "lr,tag\n0.1,é a\n\n0.2,b\n".encode()),
        ("jobs.csv", "sep=;\r\nlr;tag;\r\n0,1;é a;\r\n0,2;b;\r\n;;\r\n".encode("utf-8-sig")),
        ("jobs.txt", '"lr"\t"tag"\r\n0.1\té a\r\n0.2\tb'.encode("utf-16")),
        ("jobs.json", '[{"lr": 0.1, "tag": "é a"}, {"lr": 0.2, "tag": "b"}]'.encode("utf-8-sig")),
        ("jobs.jsonl", '{"lr": 0.1, "tag": "é a"}\n{"lr": 0.2, "tag": "b"}'.encode()),
        ("jobs.toml", 'tag = "b"\n[[job]]\nlr = 0.1\ntag = "é a"\n[[job]]\nlr = 0.2\n'.encode()),
    ],
)
def test_files_of_parameters(cli, name, data):
    cli("pause")
    Path(name).write_bytes(data)
    runs = json.loads(cli("submit", "--json", f"--file={name}", "--", "echo", "{lr}", "{tag}").stdout)
    assert [run["command"][1:] for run in runs] == [["0.1", "é a"], ["0.2", "b"]]


@pytest.mark.slow
def test_a_file_of_commands(cli):
    Path("jobs").write_bytes(b"\xef\xbb\xbf# tonight\r\necho 'a; b' c#d # why\r\n\r\nX=1 printenv \\\r\n X\r\n")
    ids = submit(cli, "--file=jobs")
    cli("wait")
    assert [cli("logs", run_id).stdout for run_id in ids] == ["a; b c#d\n", "1\n"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep=lr=1,2", "--", "true"], "does not use {lr}"),
        (["--sweep=lr", "--", "true"], "NAME=VALUE"),
        (["--gpus=1", "--", "true"], "NVML sees none"),
        (["--memory=999T", "--", "true"], "more RAM"),
        (["--after=nosuch", "--", "true"], "no run matches"),
        (["--env=X", "--", "true"], "NAME=VALUE"),
        (["--notify=nobody", "--", "true"], "not an email address"),
        (["--", "nosuch"], "command not found"),
        (["--file=piped"], "line 2: no shell will read '|'"),
    ],
)
def test_what_cannot_work_is_refused_at_once(cli, arguments, message):
    Path("piped").write_text("true\necho a | cat\n")
    done = cli("submit", *arguments)
    assert (done.returncode, done.stdout, cli.json("ls")) == (2, "", []) and message in done.stderr


@pytest.mark.slow
def test_work_is_not_repeated_unless_something_differs(cli, monkeypatch):
    job = ["--", *script("import sys\nopen('result.json', 'a').write('1')"), "--out", "result.json"]
    assert submit(cli, *job) and not submit(cli, *job)
    cli("wait")
    monkeypatch.setenv("SSH_TTY", "/dev/pts/9")
    assert "has done the same" in cli("submit", *job).stderr and submit(cli, "--force", *job)
    assert submit(cli, "--env=A=1", *job)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert submit(cli, *job)
    cli("wait")
    script("raise SystemExit(1)")
    for _ in range(2):
        assert submit(cli, *job) and cli("wait").returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("start", [["job.py"], ["-m", "job"]])
def test_a_snapshot_freezes_the_code_but_not_the_folder(cli, start):
    if "-m" in start and sys.version_info < (3, 11):
        pytest.skip("PYTHONSAFEPATH is new in Python 3.11")
    cli("pause")
    script("import helper, os\nprint('old', helper.word, os.getcwd())")
    Path("helper.py").write_text("word = 'old'")
    ids = submit(cli, "--snapshot", "--", sys.executable, *start) + submit(cli, "--force", "--", sys.executable, *start)
    script("import helper\nprint('new', helper.word)")
    Path("helper.py").write_text("word = 'newer'")
    cli("resume")
    cli("wait")
    assert [cli("logs", run_id).stdout for run_id in ids] == [f"old old {os.getcwd()}\n", "new newer\n"]


@pytest.mark.slow
def test_a_snapshot_goes_with_its_last_run(cli):
    first, last = submit(cli, "--snapshot", "--sweep=n=1,2", "--", *script("pass"), "{n}")
    cli("wait")
    Path("home/runs/damaged").mkdir()
    Path("home/runs/damaged/run.json").touch()
    cli("rm", first)
    assert len(list(Path("home/snapshots").glob("*/job.py"))) == 1
    cli("rm", last)
    assert os.listdir("home/snapshots") == []


@pytest.mark.slow
def test_a_snapshot_stays_while_a_queued_job_is_unreadable(cli):
    cli("run", "--run-id=other", "--", "true")
    cli("pause")
    (run_id,) = submit(cli, "--snapshot", "--", *script("pass"))
    Path("home/runs", run_id, "run.json").write_text("")
    assert cli("rm", "other").returncode == 0 and list(Path("home/snapshots").glob("*/job.py"))


def test_a_failed_submission_leaves_no_snapshot(cli):
    Path("home").mkdir()
    Path("home/runs").touch()
    assert cli("submit", "--snapshot", "--", *script("pass")).returncode == 2
    assert os.listdir("home/snapshots") == []


@pytest.mark.slow
def test_a_sweep_that_keeps_failing_is_paused_and_says_so_once(cli, web):
    ids = submit(cli, f"--notify={web.url}", "--sweep=n=1,2,3,4,5,6,7", "--", *script("prnt(1)"), "{n}")
    waited = cli("wait")
    assert waited.returncode == 1 and "3 jobs in a row failed: NameError" in waited.stderr
    assert [run["state"] for run in cli.json("results")] == ["failed"] * 3 + ["waiting"] * 4
    wait_until(lambda: web.bodies)
    script("pass")
    cli("resume", cli.json("show", ids[0])["sweep"])
    cli("wait")
    wait_until(lambda: benchmark.dispatcher() is None)
    assert [body["event"] for body in web.bodies] == ["warning", "digest"] and "4 of 7 succeeded" in web.bodies[1][
        "subject"
    ]


@pytest.mark.slow
def test_results_and_one_digest(cli, mail):
    job = script(
        "import sys\nlr = float(sys.argv[1])\nprint(f'step 1 val_loss {lr / 10}\\nstep 2 val_loss {1 / lr} acc {lr}')"
    )
    submit(cli, "--notify=me@lab.example", "--sweep=lr=2,0,4", "--sweep=tag==cmd()", "--", *job, "{lr}", "{tag}")
    cli("wait")
    assert [run["params"]["lr"] for run in cli.json("results", "--sort=val_loss")] == ["4", "2", "0"]
    assert [run["params"]["lr"] for run in cli.json("results", "--sort=val_loss", "--best")] == ["2", "4", "0"]
    rows = list(csv.DictReader(io.StringIO(cli("results", "--sweep=last", "--sort=acc", "--csv").stdout)))
    assert [(row["tag"], row["val_loss"], row["cause"]) for row in rows][::2] == [
        ("'=cmd()", "0.25", "none"),
        ("'=cmd()", "", "user_code"),
    ]
    assert "did you mean val_loss" in cli("results", "--sort=val_los").stderr
    wait_until(lambda: benchmark.dispatcher() is None)
    (sent,) = mail.mails
    assert sent["Subject"] == "✗ job.py sweep: 2 of 3 succeeded, best val_loss=0.25"
    assert "1 × user_code: ZeroDivisionError (lr=0" in sent.get_body(("plain",)).get_content()
    assert [part.get_filename() for part in sent.iter_attachments()] == ["results.csv"] and not list(
        Path("home").rglob("private/*")
    )
    assert cli("results", "--notify", "me@lab.example").returncode == 0 and len(mail.mails) == 2


@pytest.mark.slow
def test_after_a_reboot_waiting_jobs_run_and_interrupted_ones_are_lost(cli):
    ids = submit(cli, "--sweep=n=a,b", "--", *GATED, "{n}")
    wait_until(lambda: started() and cli.json("show", ids[0])["state"] == "running")
    kill_tree(benchmark.dispatcher().ppid())
    Path("go").touch()
    assert cli("wait").returncode == 1
    assert ([run["state"] for run in cli.json("results")], started()) == (["lost", "succeeded"], ["a", "b"])


@pytest.mark.slow
def test_killing_the_dispatcher_disturbs_nothing():
    wrong, most, killed, succeeded = benchmark.chaos_trial(120, 8, 6)
    assert (wrong, succeeded) == (0, True) and most <= 3 and killed > 0


@pytest.mark.slow
def test_a_supervised_job_can_submit_work_that_outlives_it(cli):
    assert cli.verdict([TRAINSITTER, "submit", "--", *GATED, "a"])["warnings"] == []
    Path("go").touch()
    assert cli("wait").returncode == 0 and started() == ["a"]


def test_a_newer_queue_is_left_alone(cli):
    cli("pause")
    with sqlite3.connect(next(Path("home").rglob("queue.db"))) as db:
        db.execute("PRAGMA user_version = 99")
    assert "newer trainsitter" in cli("submit", "--", "true").stderr and cli("ls").returncode == 0


@pytest.mark.slow
def test_declared_memory_gates_starts(cli, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_SLOTS", "2")
    from trainsitter.hardware import memory

    ids = submit(
        cli, f"--memory={int(memory.available()[0] * 0.6)}", "--min-free-memory=0", "--sweep=n=a,b", "--", *GATED, "{n}"
    )
    wait_until(lambda: started() and "free RAM" in reason(cli, ids[1]))
    Path("go").touch()
    assert cli("wait").returncode == 0


@pytest.mark.slow
def test_on_slurm(cli, slurm, mail):
    job = script(
        "import os, sys\nprint('step 1 loss', 1 / int(sys.argv[1]), os.environ['SLURM_JOB_ID'], os.environ['X'])"
    )
    ids = submit(cli, "--on=slurm", "--notify=me@lab.example", "--env=X=y", "--sweep=n=1,0", "--", *job, "{n}")
    (held,) = submit(cli, "--on=slurm", "--slurm-option=--begin=now+1hour", "--", "true")
    wait_until(lambda: "BeginTime" in reason(cli, held))
    cli("cancel", held)
    assert cli("wait").returncode == 1 and cli("logs", ids[0]).stdout.endswith(" y\n")
    assert [(run["state"], run["cause"]) for run in cli.json("results")] == [
        ("succeeded", "none"),
        ("failed", "user_code"),
        ("stopped", "cancelled"),
    ]
    assert "1 of 2 succeeded" in wait_until(lambda: mail.mails)[0]["Subject"] and not slurm("squeue", "-h")
    refused = subprocess.run(
        [TRAINSITTER, "submit", "--on=slurm", "--gpus=9", "--", "true"], capture_output=True, text=True
    )
    assert "Slurm refused" in refused.stderr and len(cli.json("ls")) == 3
