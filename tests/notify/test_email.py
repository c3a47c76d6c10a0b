"""Tests mail against real SMTP servers."""

import os
import socket
import threading
from pathlib import Path

import pytest
from notify_support import ME, OOM, attached, text_of, waiting
from servers import MailServer
from support import script

import trainsitter
from trainsitter import config
from trainsitter.config import Settings
from trainsitter.model.run import now
from trainsitter.notify import attachments, notifier
from trainsitter.notify.channels import email
from trainsitter.notify.message import Message, Undelivered

without_sendmail = pytest.mark.skipif(email._sendmail() is not None, reason="this machine has sendmail")


@pytest.mark.slow
def test_one_mail_with_the_answer_in_its_subject(cli, mail):
    Path("results.csv").write_text("a,b\n")
    Path("huge.bin").write_bytes(bytes(200_000))
    job = ["env", "RANK=5", *script(OOM)]
    options = ["--attach=*.csv", "--attach=*.bin", "--attach=*.png", "--attach-limit=100K", "--notify=you@lab.example"]
    assert cli("run", ME, "--name=llama-sft", *options, "--", *job).returncode == 1
    (sent,) = mail.mails
    assert sent["Subject"] == "✗ llama-sft failed: GPU out of memory on rank 5 (step 41,200)"
    assert mail.recipients == [["me@lab.example", "you@lab.example"]]
    for part in (text_of(sent), text_of(sent, "html")):
        facts = ["job.py:4", email.user_name(), os.uname().nodename, "Duration", "loss=0.25", cli.last()["id"]]
        assert all(fact in part for fact in [*facts, "huge.bin (195 KiB, over the limit)", "*.png (no such file)"])
    assert (
        attached(sent).keys() == {"log-tail.txt", "report.html", "results.csv"}
        and b"Traceback" in attached(sent)["log-tail.txt"]
    )
    assert not waiting()


def test_a_runs_mails_form_one_thread(cli, mail):
    cli("run", ME, "--notify-on=start,success", "--", "true")
    first, second = mail.mails
    assert "started" in first["Subject"] and "succeeded" in second["Subject"]
    assert second["In-Reply-To"] == first["Message-ID"] != second["Message-ID"]


def test_mail_through_sendmail(cli, monkeypatch, tmp_path):
    Path("sendmail").write_text('#!/bin/sh\necho "$@" > arguments; cat > mail.txt\n')
    Path("sendmail").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    cli("run", ME, "--", "false")
    assert (
        Path("arguments").read_text() == "-oi -- me@lab.example\n"
        and "To: me@lab.example" in Path("mail.txt").read_text()
    )


def test_smtps(cli, tmp_path):
    server = MailServer(tmp_path, "smtps").start()
    done = cli("notify", "test", "me@lab.example", env=os.environ | server.environment)
    server.stop()
    assert (done.returncode, len(server.mails)) == (0, 1)


@pytest.mark.parametrize(
    ("variable", "change", "explanation"),
    [
        ("SSL_CERT_FILE", lambda value: os.devnull, "is not trusted"),
        ("TRAINSITTER_SMTP", lambda value: value.replace("horse", "mule"), "check the user and password"),
    ],
)
def test_notify_test_explains(cli, mail, web, monkeypatch, variable, change, explanation):
    monkeypatch.setenv(variable, change(os.environ[variable]))
    done = cli("notify", "test", "me@lab.example", web.url)
    assert done.returncode == 1 and explanation in done.stdout and "✓ http://" in done.stdout and not mail.mails


def test_no_password_in_clear_beyond_loopback(mail, monkeypatch):
    monkeypatch.setattr(email, "is_loopback", lambda host: False)
    monkeypatch.setattr("smtplib.SMTP.has_extn", lambda self, name: False)
    with pytest.raises(Undelivered, match="no password in clear"):
        email._connect(mail.environment["TRAINSITTER_SMTP"])


@pytest.fixture
def local_mail(tmp_path):
    server = MailServer(tmp_path, local=True).start()
    yield server
    server.stop()


@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
def test_a_local_server_may_have_a_self_signed_certificate(cli, tmp_path, scheme):
    server = MailServer(tmp_path, scheme, local=True).start()
    done = cli("notify", "test", "me@lab.example", env=os.environ | {"TRAINSITTER_SMTP": server.url})
    server.stop()
    assert (done.returncode, server.recipients) == (0, [["me@lab.example"]]), done.stdout


def test_beyond_loopback_a_certificate_is_verified_unless_that_is_declined(local_mail, monkeypatch):
    monkeypatch.setattr(email, "is_loopback", lambda host: False)
    message = Message(id="a", created=now(), kind="email", to=["me@lab.example"], event="test", subject="s", text="t")
    with pytest.raises(Undelivered, match="is not trusted"):
        email.send(message, Settings(smtp=local_mail.url))
    assert not local_mail.mails
    email.send(message, Settings(smtp=f"{local_mail.url}?verify=no"))
    assert len(local_mail.mails) == 1


@pytest.mark.slow
@without_sendmail
def test_a_local_mail_server_needs_no_setting(cli, local_mail, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_LOCAL_SMTP", local_mail.url)
    done = cli("run", ME, "--", "false")
    assert [mail["Subject"][:14] for mail in local_mail.mails] == ["✗ false failed"]
    assert "NO MAIL" not in done.stderr and not waiting()
    assert f"mail by {local_mail.url}" in cli("doctor").stdout


@without_sendmail
@pytest.mark.parametrize("listening", [True, False])
def test_the_relay_warns_only_without_a_local_mail_server(cli, local_mail, monkeypatch, listening):
    if listening:
        monkeypatch.setenv("TRAINSITTER_LOCAL_SMTP", local_mail.url)
    relay = cli.start("relay", "--listen=127.0.0.1:0")
    url = relay.stderr.readline().split()[-1]
    cli("notify", "test", "me@lab.example", env=os.environ | {"TRAINSITTER_ENDPOINT": url})
    assert ("✓ me@lab.example: sent" if listening else "NO MAIL WILL GO OUT") in relay.stderr.readline()
    relay.kill()


@without_sendmail
def test_a_local_mail_server_is_found_without_waiting_for_its_greeting():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"smtp://127.0.0.1:{silent.getsockname()[1]}"
        assert email.route(Settings(local_smtp=url)) == url


@without_sendmail
def test_a_malformed_local_address_is_refused_and_is_no_route(cli, local_mail, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_LOCAL_SMTP", f"smtp://:{local_mail.port}")
    assert email.route(config.load()) is None
    done = cli("run", ME, "--", "true")
    assert done.returncode == 125 and "TRAINSITTER_LOCAL_SMTP must read" in done.stderr


@without_sendmail
def test_an_address_with_no_route_is_a_loud_warning(cli):
    run = cli.start("run", ME, "--", "sleep", "999")
    assert "NO MAIL WILL REACH me@lab.example" in run.stderr.readline()
    run.kill()


def test_attachments_that_hang_are_left_out(monkeypatch, mail):
    monkeypatch.setattr(notifier, "_ATTACHMENT_TIMEOUT", 0.1)
    monkeypatch.setattr(attachments, "gather", lambda *_: threading.Event().wait())
    with trainsitter.watch(notify="me@lab.example", attach="/hung/*.png"):
        pass
    assert "/hung/*.png (not read in time)" in mail.mails[0].get_body(("plain",)).get_content()
