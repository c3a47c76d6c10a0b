"""One odd record is named and skipped, and every command goes on with the other runs."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from harness import wait_until
from support import ROOT

RECORD = json.loads((ROOT / "tests/formats/1/home/runs/08w99mpa/run.json").read_text())
LATER = "2021-01-01T00:00:00Z"
ODD_FIELDS = {
    "zoneless-created": {"created": "2021-01-01T00:00:00"},
    "zoneless-started": {"started": "2021-01-01T00:00:00"},
    "zoneless-ended": {"ended": "2021-01-01T00:00:00"},
    "zoneless-history": {"history": [{"number": 1, "ended": "2021-01-01T00:00:00", "cause": "x", "summary": "x"}]},
    "future-created": {"created": "2099-01-01T00:00:00Z"},
    "future-ended": {"ended": "2099-01-01T00:00:00Z"},
    "year-one": {"started": "0001-01-01T00:00:00+14:00"},
    "wrong-metrics": {"metrics": [1]},
    "wrong-state": {"state": "dancing"},
    "wrong-running": {"state": "running", "step": "seven"},
    "newer-format": {"format": 99},
}
ODD_BYTES = {
    "empty-file": b"",
    "only-zeros": bytes(100),
    "only-a-list": b"[]",
    "not-utf-8": b'{"id": "\xff", "name": "\xff"}',
    "deeply-nested": b'{"x": ' + b"[" * 100_000,
}
ODD = [*ODD_FIELDS, *ODD_BYTES, "named-pipe"]
GATED = ["sh", "-c", 'touch "started-$0"; until [ -e go ]; do sleep 0.02; done']


def record(run_id):
    Path("home/runs", run_id).mkdir(parents=True, exist_ok=True)
    return Path("home/runs", run_id, "run.json")


def store(run_id, **fields):
    times = dict.fromkeys(["created", "started", "ended"], "2020-01-01T00:00:00Z")
    usual = {"id": run_id, "name": "job", "sweep": "sweep1", "command": ["true"], "cwd": os.getcwd(), "options": {}}
    record(run_id).write_text(json.dumps(RECORD | times | usual | fields))


@pytest.fixture
def odd_home():
    store("sound")
    for run_id, fields in ODD_FIELDS.items():
        store(run_id, **{"created": LATER} | fields)
    for run_id, data in ODD_BYTES.items():
        record(run_id).write_bytes(data)
    os.mkfifo(record("named-pipe"))


@pytest.mark.parametrize("command", ["ls", "ls -n 1", "show last", "show job", "results"])
def test_odd_records_are_named_once_and_skipped(cli, odd_home, command):
    done = cli(*command.split(), "--json", timeout=30)
    assert done.returncode == 0, done.stderr
    shown = json.loads(done.stdout)
    assert [run["id"] for run in (shown if isinstance(shown, list) else [shown])] == ["sound"]
    assert {run_id: done.stderr.count(f"run {run_id} ") for run_id in ODD} == dict.fromkeys(ODD, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["ls", "wait", "results sweep1", "report", "rerun", "pause sweep1", "cancel sweep1", "submit --after=last true"],
)
def test_other_commands_go_on(cli, odd_home, command):
    done = cli(*command.split(), timeout=30)
    assert done.returncode == 0 and "run zoneless-created " in done.stderr, done.stderr
    assert "not shown" not in done.stderr


def test_rm_by_age_spares_odd_records_and_rm_by_id_removes_them(cli, odd_home):
    done = cli("rm", "--older-than=1d", timeout=30)
    assert done.stdout == "sound\n" and all(f"run {run_id} " in done.stderr for run_id in ODD)
    assert cli("rm", *set(ODD) - {"newer-format"}).returncode == 0
    assert os.listdir("home/runs") == ["newer-format"]


def test_a_run_from_the_future_still_opens_by_its_id(cli):
    store("ahead", created="2099-01-01T00:00:00Z")
    store("sound")
    assert cli.last()["id"] == "sound" and cli.json("show", "ahead")["id"] == "ahead"


def test_a_copied_folder_is_not_taken_for_its_original(cli):
    store("original")
    shutil.copytree("home/runs/original", "home/runs/copy")
    store("original", ended=None, state="waiting")
    assert cli("rm", "--older-than=1d").stdout == "copy\n" and os.listdir("home/runs") == ["original"]


def test_the_dashboard_names_odd_records(cli, odd_home):
    url = cli.start("web", "--port=0").stdout.readline().strip()
    page = urllib.request.urlopen(url, timeout=30).read().decode()
    assert "id=sound" in page and all(f"run {run_id} " in page for run_id in ODD)
    page = urllib.request.urlopen(url.replace("/?", "/sweep?"), timeout=30).read().decode()
    assert "id=sound" in page and "run wrong-metrics " in page


@pytest.mark.slow
@pytest.mark.parametrize("damaged_first", [True, False], ids=["before wait", "during wait"])
def test_wait_and_the_dispatcher_go_on_past_an_empty_record(cli, monkeypatch, damaged_first):
    monkeypatch.setenv("TRAINSITTER_SLOTS", "1")
    first, damaged, last = cli("submit", "--sweep=n=a,b,c", "--", *GATED, "{n}").stdout.split()
    wait_until(Path("started-a").exists)
    if damaged_first:
        record(damaged).write_text("")
    else:
        record("marker").write_text("")
    waiting = cli.start("wait", "--json", "--timeout=1m")
    named = waiting.stderr.readline()  # by now it has scanned the home
    record(damaged).write_text("")
    Path("go").touch()
    output, errors = waiting.communicate()
    assert waiting.returncode == 1 and f"run {damaged} is unreadable" in named + errors
    assert [(run["id"], run["state"]) for run in json.loads(output)] == [(first, "succeeded"), (last, "succeeded")]
    assert f"run {damaged} is unreadable" in next(Path("home/queue").glob("*/dispatcher.log")).read_text()
    assert cli("wait").returncode == 0


COUNT_READS = """
import atexit, sys
from trainsitter.cli import main
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and arguments[1] and opened.append(str(arguments[0])))
atexit.register(lambda: print(sum(name.endswith("/run.json") for name in opened), file=sys.stderr))
main()
"""


@pytest.mark.parametrize("command", ["results {}", "wait {}", "rm --dry-run {}", "submit --after={} true"])
def test_many_names_take_one_scan(command):
    for number in range(300):
        store(f"id{number:03}x", name=f"name{number}", sweep=f"sweep{number:03}")
    forms = ["name{}", "id{:03}"] if "submit" in command else ["name{}", "id{:03}", "sweep{:03}"]
    references = [forms[number % len(forms)].format(number) for number in range(20)]
    arguments = []
    for word in command.split():
        arguments += [word.format(reference) for reference in references] if "{}" in word else [word]
    done = subprocess.run([sys.executable, "-c", COUNT_READS, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 300 <= int(done.stderr.split()[-1]) < 400
