"""Tests which events are sent, and to which destinations."""

import os
from pathlib import Path

import pexpect
import pytest
from harness import TRAINSITTER, wait_until
from notify_support import ME
from support import script


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    ["--notify=nobody", "--notify=a@b\nBcc: c@d", "--notify=http://", "--notify=nosuch://x", "--notify=command:nosuch", "--heartbeat=x", "--notify-on=sucess"],
)  # fmt: skip
def test_a_malformed_target_is_refused_before_the_job_starts(cli, option):
    done = cli("run", option, "--", "touch", "started")
    assert (done.returncode, len(done.stderr.splitlines()), Path("started").exists()) == (125, 1, False)


def test_a_cloned_repository_names_no_destination(cli, web):
    Path("trainsitter.toml").write_text(f'notify = ["{web.url}"]\nattach = ["/etc/passwd"]\n')
    assert cli("run", "--", "true").stderr.count("may not set") == 2 and not web.requests


def test_destinations_from_the_environment(cli, mail, web, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_NOTIFY", f"a@lab.example, b@lab.example {web.url}/x?to=1,2")
    cli("run", "--", "true")
    assert (mail.recipients, web.requests[0]["path"]) == ([["a@lab.example", "b@lab.example"]], "/x?to=1,2")


@pytest.mark.slow
def test_a_crash_loop_is_a_few_messages(cli, web):
    job = ["sh", "-c", 'echo "step $TRAINSITTER_ATTEMPT loss 1"; kill -9 $$']
    cli("run", f"--notify={web.url}", "--retries=10", "--backoff=0", "--", *job)
    assert [body["event"] for body in web.bodies] == ["retry"] * 3 + ["failure"]


@pytest.mark.slow
def test_a_hang_and_its_end(cli, web):
    os.mkfifo("gate")
    run = cli.start("run", f"--notify={web.url}", "--hang-after=1s", "--", *script("open('gate').read()"))
    wait_until(lambda: web.bodies)
    Path("gate").write_text("")
    run.communicate()
    assert [body["event"] for body in web.bodies] == ["hang", "recovered", "success"]
    assert web.bodies[0]["subject"] == "⚠ job.py hangs: the job is stuck at job.py:1"


@pytest.mark.parametrize(("options", "events"), [([], []), (["--notify-on=stop"], ["stop"])])
def test_ctrl_c_at_the_terminal_is_not_notified(web, options, events):
    job = script("import time\nprint('ready')\ntime.sleep(999)")
    terminal = pexpect.spawn(TRAINSITTER, ["run", f"--notify={web.url}", *options, "--", *job], timeout=60)
    terminal.expect("ready")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert [body["event"] for body in web.bodies] == events


@pytest.mark.slow
def test_an_argument_that_is_not_utf8_loses_no_message(cli, mail, web):
    cli("run", ME, f"--notify={web.url}", "--", "false", os.fsdecode(b"caf\xe9"))
    assert len(mail.mails) == 1 and web.bodies[0]["run"]["command"] == ["false", "caf?"]
