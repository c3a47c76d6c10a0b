"""Tests that messages outlast dead servers, slow disks and kills."""

import socket
import threading
from pathlib import Path

import delivery
import pytest
from harness import wait_until
from notify_support import ME, waiting

from trainsitter import config
from trainsitter.model.run import now
from trainsitter.notify.message import Message
from trainsitter.notify.outbox import Outbox
from trainsitter.notify.sender import OutboxSender


@pytest.mark.slow
def test_a_dead_servers_mail_goes_out_with_the_next_run(cli, mail):
    mail.stop()
    done = cli("run", ME, "--", "sh", "-c", "exit 3")
    assert done.returncode == 3 and "still unsent" in done.stderr and len(waiting()) == 1
    assert b"horse" not in b"".join(path.read_bytes() for path in Path("home").rglob("*") if path.is_file())
    mail.start()
    cli("run", "--", "true")
    assert len(mail.mails) == 1 and not waiting()


@pytest.mark.slow
def test_a_hanging_server_holds_up_neither_the_exit_nor_the_others(cli, web):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        targets = [f"--notify=http://127.0.0.1:{mute.getsockname()[1]}", f"--notify={web.url}"]
        done = cli("run", *targets, "--", "sh", "-c", "exit 3")
    assert (done.returncode, len(web.bodies), len(waiting())) == (3, 1, 1) and "does not answer" in done.stderr


@pytest.mark.slow
def test_retry_after_is_honoured_and_a_refusal_is_not_repeated(cli, web):
    web.answers = [(503, {}), (429, {"Retry-After": "3600"})]
    cli("run", f"--notify={web.url}/a", "--", "true")
    flushed = cli("notify", "flush")
    assert (len(web.requests), flushed.returncode) == (2, 1) and "asked for another" in flushed.stdout
    assert len({request["headers"]["Idempotency-Key"] for request in web.requests}) == 1
    web.answers = [(404, {})]
    assert "refused: http://127.0.0.1" in cli("run", f"--notify={web.url}/b", "--", "true").stderr
    cli("notify", "flush")
    assert len(web.requests) == 3
    cli("notify", "flush", "--refused")
    assert [request["path"] for request in web.requests[2:]] == ["/b", "/b"]


@pytest.mark.slow
def test_only_recipients_that_were_put_off_get_it_again(cli, mail):
    mail.refuse = {"later@lab.example": ["451 greylisted"], "gone@lab.example": ["550 no such user"] * 9}
    cli("run", "--notify=me@lab.example,later@lab.example,gone@lab.example", "--", "true")
    assert mail.recipients == [["me@lab.example"], ["later@lab.example"]] and not waiting()


def test_an_unwritable_home_does_not_keep_a_mail_back(cli, mail, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_HOME", "/dev/null/home")
    assert (cli("run", ME, "--", "false").returncode, len(mail.mails)) == (1, 1)


def test_a_damaged_or_newer_message_holds_up_no_other(cli):
    Path("home/outbox").mkdir(parents=True)
    Path("home/outbox/1-a-x.json").write_text("{")
    Path("home/outbox/2-a-y.json").write_text('{"format": 2}')
    done = cli("notify", "flush")
    assert "damaged" in done.stdout and "newer trainsitter" in done.stdout and waiting() == ["2-a-y"]


@pytest.mark.slow
def test_kills_and_outages_lose_nothing():
    lost, repeats, with_another_id, kills, _ = delivery.trial(40, seed=1)
    assert (lost, with_another_id) == (0, 0) and repeats <= kills


@pytest.mark.slow
def test_a_message_that_a_slow_disk_takes_late_stays_until_it_is_sent(monkeypatch, mail):

    answers, put, outcomes = threading.Event(), Outbox.put, []
    monkeypatch.setattr(Outbox, "put", lambda *arguments: answers.wait() and put(*arguments))
    mail.stop()
    sender = OutboxSender(config.load(), outcomes.append)
    sender.submit(
        Message(id="a", created=now(), kind="email", to=["me@lab.example"], event="test", subject="s", text="")
    )
    answers.set()
    wait_until(lambda: len(outcomes) > 1)
    assert len(sender.outbox.names()) == 1
    mail.start()
    wait_until(lambda: mail.mails and not sender.outbox.names())


@pytest.mark.swallows_errors
def test_an_error_of_ours_with_one_message_holds_up_no_other(monkeypatch, mail):
    outcomes, tries = [], Outbox.tries
    monkeypatch.setattr(Outbox, "tries", lambda outbox, name: 1 / 0 if name.endswith("-a") else tries(outbox, name))
    sender = OutboxSender(config.load(), outcomes.append)
    for name in "ab":
        sender.submit(
            Message(id=name, created=now(), kind="email", to=["me@lab.example"], event="test", subject=name, text="")
        )
    sender.drain(30)
    assert [(each.state, each.reason) for each in outcomes] == [
        ("waiting", "an error of ours (ZeroDivisionError)"),
        ("sent", None),
    ]
    assert [each["Subject"] for each in mail.mails] == ["b"] and len(sender.outbox.names()) == 1
