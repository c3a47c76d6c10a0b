"""Tests that no secret and no markup of a job leaves in a message."""

import json
from pathlib import Path

import pytest
from notify_support import ME, attached, text_of
from servers import PASSWORD
from support import script

from trainsitter import redact

TOKEN = "hf_" + "a1" * 16


@pytest.mark.slow
def test_secrets_never_leave_and_a_jobs_text_stays_text(cli, mail, web, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "plain-value-123")
    Path("config.txt").write_text(f"token: {TOKEN}\n")
    Path("blob.bin").write_bytes(b"\0" + TOKEN.encode())
    job = script(f"""
        import os, sys
        print(dict(os.environ), sys.argv, "{TOKEN}", "{PASSWORD}")
        raise ValueError("<script>x</script> @channel <!here> {TOKEN}\\r\\nBcc: evil@example.com")
    """)
    targets = [ME, f"--notify={web.url}/hook-s3cr3t", f"--notify={web.url.replace('http', 'json')}/chat"]
    name = "--name=a\r\nBcc: evil@example.com =?utf-8?q?=0ABcc:_x@y.z?="
    cli("run", *targets, name, "--attach=config.txt", "--attach=blob.bin", "--", *job, "--password", "hunter2hunter2")
    (sent,) = mail.mails
    everything = json.dumps(web.bodies) + text_of(sent) + text_of(sent, "html") + str(attached(sent))
    assert not [s for s in (TOKEN, "plain-value-123", "hunter2", "horse", "s3cr3t") if s in everything]
    assert attached(sent).keys() == {"log-tail.txt", "report.html", "config.txt"} and "s3cr3t" not in json.dumps(
        cli.last()
    )
    assert sent["Bcc"] is None and mail.recipients == [["me@lab.example"]] and "<script>" not in text_of(sent, "html")
    chat = next(request["json"]["message"] for request in web.requests if request["path"] == "/chat")
    assert "channel" in chat and not [word for word in ("@channel", "<!here>", "<script>") if word in chat]


@pytest.mark.parametrize(
    "text",
    ["DB_PASS={}", "OPENAI_KEY={}", "Authorization: Token {}", "X-Api-Key: {}", "API key: {}", 'wandb.login(key="{}")', "https://a.example/?key={}", "curl -s -u bob:{} x", "\x1b[1mtoken\x1b[0m={}"],
)  # fmt: skip
def test_secrets_in_their_usual_forms(text):
    assert "abcdef1234567" not in redact.mask(text.format("abcdef1234567"))
    assert redact.mask(harmless := "sort_key=name max_tokens=512 KeyError: 'x' bypass=1") == harmless


@pytest.mark.slow
def test_the_mailed_report_masks_what_html_escapes_and_whole_keys(cli, mail):
    key = "-----BEGIN PRIVATE KEY-----\\n" + "MIIEvQIBADANBg\\n" * 30 + "-----END PRIVATE KEY-----"
    job = script(f"import sys; print('{key}', sys.argv[2], sep='\\n', flush=True); raise KeyError(1)")
    cli("run", ME, "--", *job, "--password", "s3cr&t-Pass")
    (report,) = [
        each.get_content() for each in mail.mails[0].iter_attachments() if each.get_filename() == "report.html"
    ]
    assert "KeyError" in report and "s3cr" not in report and "MIIEv" not in report
