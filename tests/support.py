"""Helpers for driving the real command."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from harness import TIME_LIMIT, TRAINSITTER, wait_until

LOGS = Path(__file__).parent / "data/logs"
ROOT = Path(__file__).parents[1]
SAVES = """
    import os, signal, sys, time
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        open("saving", "w").write(str(os.getpid()))
        while not os.path.exists("go"):
            time.sleep(0.02)
        open("saved", "w").write("yes")
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    open("ready", "w").write(str(os.getpid()))
    time.sleep(999)
"""
COUNTER = """
    import os, select, signal
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    for number in (1, 2, 3, 10, 12, 15):
        signal.signal(number, lambda *_: None)
    print(os.getpid(), flush=True)
    seen = []
    while select.select([reader], [], [], 0.7 if seen else None)[0]:
        seen += os.read(reader, 100)
    open("seen", "w").write(" ".join(map(str, seen)))
"""


def wait_for_text(path):
    return wait_until(lambda: Path(path).exists() and Path(path).read_text())


def script(code, name="job.py"):
    """Writes a Python file into the test's folder, and gives the command that runs it."""
    Path(name).write_text(textwrap.dedent(code).lstrip("\n"))
    return [sys.executable, name]


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children_of(pid):
    """The pid, name and command of each child. One that ends while it is being read is left out."""
    found = psutil.process_iter(["pid", "ppid", "name", "cmdline"], ad_value="")
    return [each.info for each in found if each.info["ppid"] == pid]


def labelled(folder):
    rows = (LOGS / folder / "labels.jsonl").read_text().splitlines()
    return [json.loads(row) | {"path": LOGS / folder / json.loads(row)["file"]} for row in rows]


class Cli:
    def __call__(self, *arguments, text=True, **options):
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
        defaults["timeout"] = TIME_LIMIT + 60  # so that a run which reaches its own limit can give its verdict
        defaults |= {} if "input" in options else {"stdin": subprocess.DEVNULL}
        return subprocess.run([TRAINSITTER, *map(str, arguments)], text=text, **defaults | options)

    def start(self, *arguments, **options):
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [TRAINSITTER, *map(str, arguments)], text=True, start_new_session=True, **defaults | options
        )

    def json(self, *arguments):
        done = self(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def last(self):
        """The newest run. A job may show itself before its supervisor has recorded it, so the first run is waited for."""

        def shown():
            done = self("show", "last", "--json")
            found = json.loads(done.stdout)
            assert done.returncode == 0 or found["error"]["code"] == "no_such_run", done.stderr
            return done.returncode == 0 and found

        return wait_until(shown)

    def verdict(self, command, *options):
        self("run", "--verdict", "verdict.json", *options, "--", *command)
        return json.loads(Path("verdict.json").read_text())


def need(program):
    """Services may be missing on a developer's machine, but not in CI."""
    if shutil.which(program) is None:
        assert not os.environ.get("REQUIRE_SERVICES"), f"{program} is missing"
        pytest.skip(f"{program} is not installed; .ci/services installs it")


def fits(page):
    """Whether the page comes to need no sideways scrolling. Its charts are drawn again a frame after a resize."""
    return wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))
