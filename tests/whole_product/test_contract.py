"""The two promises: what is public stays, and what was stored opens."""

import json
import os
import selectors
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pin_surface
import pytest
from support import ROOT

from trainsitter.process.probes import Probes

VERSIONS = sorted(path for path in (ROOT / "tests/formats").iterdir() if path.is_dir())


def test_the_public_surface():
    pinned, present = set(pin_surface.FILE.read_text().splitlines()), set(pin_surface.surface())
    assert not pinned - present, "these have been released, and must keep working"
    assert not present - pinned, "if these are meant to be public, run scripts/pin_surface.py"


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def home(request):
    shutil.copytree(request.param / "home", "home")
    Path("home/queue/node07").rename(f"home/queue/{os.uname().nodename}")
    return Path("home")


def holds(new, old):
    """All that `old` does, and perhaps more fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items() if name != "format")
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.slow
def test_stored_runs_open_whole(cli, home):
    stored = [json.loads(file.read_text()) for file in home.glob("runs/*/run.json")]
    assert len(cli.json("ls")) == len(stored) >= 6
    for run in [run for run in stored if run["ended"]]:
        assert holds(cli.json("show", run["id"]), run)
        assert cli("report", run["id"]).returncode == 0 and "loss" in cli("logs", run["id"], "--timestamps").stdout
        assert cli.json("diagnose", home / "runs" / run["id"])["cause"] == run["cause"]
    assert "job.py:" in cli("stacks", "hung").stdout and "█" in cli("show", "retried").stdout


def test_a_stored_queue_goes_on(cli, home):
    cli("resume")
    assert [run["metrics"] for run in cli.json("wait", "--timeout=2m")][-2:] == [{"loss": 1}, {"loss": 2}]


def test_a_stored_outbox_is_sent(cli, home, mail):
    assert [outcome["state"] for outcome in cli.json("notify", "flush")] == ["sent"]
    assert "KeyError on rank 1" in mail.mails[0]["Subject"]
    assert "report.html" in [part.get_filename() for part in mail.mails[0].iter_attachments()]


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_stored_events_are_read(version):
    shutil.copytree(version / "events", "events")
    with selectors.DefaultSelector() as selector:
        [process] = Probes(Path("events"), selector).close()
    assert (process.rank, process.exit_call.code) == (1, 1) and "KeyError" in process.raised[0].traceback


@pytest.mark.slow
def test_what_a_newer_version_stored_is_named_and_left_alone(cli, home, mail):
    for file in [*home.glob("runs/*/run.json"), *home.glob("outbox/*.json")]:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99, "state": {}, "to": 1}))
    with closing(sqlite3.connect(next(home.glob("queue/*/queue.db")))) as db:
        db.execute("PRAGMA user_version = 99")
    before = {file: file.read_bytes() for file in home.rglob("*") if file.is_file()}
    run = next(home.glob("runs/*")).name
    for command in ["ls", f"show {run}", f"rm {run}", f"cancel {run}", "resume", "submit true", "notify flush"]:
        done = cli(*command.split())
        assert "newer trainsitter" in done.stdout + done.stderr and "Traceback" not in done.stderr, command
    cli("rm", "--older-than=0")
    assert before == {file: file.read_bytes() for file in home.rglob("*") if file.is_file()}
