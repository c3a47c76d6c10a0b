"""What a job prints of its secrets stays in its own log, whoever reads the run."""

import json
import os
import subprocess
import urllib.request
from pathlib import Path

import pytest
from harness import TRAINSITTER
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import script

from trainsitter import redact
from trainsitter.store.output import OutputReader, OutputWriter

OF_ENVIRONMENT, OF_COMMAND, OF_URL = "plum-orchard-4711", "quartz<lantern>0815", "walnut7meadow"
TRACES = ("orchard", "lantern", "meadow")
LEAKS = """
    import os, sys, time
    from urllib.parse import urlsplit
    words = f"{os.environ['LAB_TOKEN']} and {sys.argv[2]} and {urlsplit(os.environ['DATABASE_URL']).password}"
    print(f"step 1 loss 2.0 {urlsplit(os.environ['DATABASE_URL']).password}=3", flush=True)
    print("using", words[:9], end="", flush=True)
    time.sleep(0.5)  # longer than an unfinished line is held back
    os.write(2, b"the other stream\\n")
    time.sleep(0.5)
    print(words[9:], flush=True)
    raise RuntimeError(f"refused {words}")
"""


def leak(cli, monkeypatch, *options):
    with monkeypatch.context() as scope:
        scope.setenv("LAB_TOKEN", OF_ENVIRONMENT)
        scope.setenv("DATABASE_URL", f"postgres://lab:{OF_URL}@db.example/runs")
        cli("run", *options, "--", *script(LEAKS), "--api-key", OF_COMMAND)
    return cli.last()["id"]


def with_empty_environment(*arguments, **variables):
    environment = {name: os.environ[name] for name in ("TRAINSITTER_HOME", "TRAINSITTER_LOCAL_SMTP")} | variables
    command = [TRAINSITTER, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def dashboard(cli, run):
    server = cli.start(
        "web", "--port=0", env={name: os.environ[name] for name in ("TRAINSITTER_HOME", "STARTED_BY_TEST")}
    )
    base, _, token = server.stdout.readline().strip().partition("?")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    pages = ["?", f"run?id={run}&", f"log?id={run}&", f"log?id={run}&rank=0&"]
    return [opener.open(base + page + token).read().decode() for page in pages]


@pytest.mark.slow
@pytest.mark.parametrize("launch", [[], ["--nproc=1"], ["--no-probe"]], ids=["plain", "nproc", "no-probe"])
def test_no_output_holds_a_secret(cli, monkeypatch, mail, web, launch):
    run = leak(cli, monkeypatch, *launch, "--notify=me@lab.example", f"--notify={web.url}/hook", "--mirror=mirror")
    folder = Path("home/runs", run)
    commands = [
        "ls",
        "ls --json",
        "show",
        "show --json",
        "results",
        "results --csv",
        "report -o -",
        "report --markdown",
    ]
    commands += [
        f"diagnose --json {run}",
        f"diagnose --json {folder}/attempt-1",
        f"report -o - {folder}/attempt-1/output.log",
    ]
    outputs = {command: with_empty_environment(*command.split()) for command in commands}
    outputs |= dict(enumerate(dashboard(cli, run)))
    outputs["webhook"] = json.dumps(web.bodies)
    outputs["mail"] = "".join(str(part.get_content()) for part in mail.mails[0].walk() if not part.is_multipart())
    stored = [*Path("mirror").rglob("*"), *(file for file in Path("home").rglob("*") if file.name != "output.log")]
    outputs |= {file: file.read_text() for file in stored if file.is_file()}

    assert [name for name, text in outputs.items() if any(trace in text for trace in TRACES)] == []
    outputs["mirror"] = "".join(outputs[piece] for piece in sorted(Path("mirror", run).glob("attempt-1/output.*.log")))
    for name in ("report -o -", 2, "mail", "mirror"):
        assert "using *** and *** and ***" in outputs[name]
    assert f"using {OF_ENVIRONMENT} and {OF_COMMAND} and {OF_URL}" in with_empty_environment("logs")


@pytest.mark.slow
def test_the_readers_own_secrets_change_nothing(cli, monkeypatch):
    leak(cli, monkeypatch)
    report = with_empty_environment("report", "--markdown", MY_TOKEN="refused")
    assert "refused" in report and report == with_empty_environment("report", "--markdown")


@pytest.mark.slow
def test_a_run_without_marks_is_masked_with_what_the_reader_knows(cli, monkeypatch):
    run = leak(cli, monkeypatch)
    Path("home/runs", run, "attempt-1/output.secrets").unlink()
    assert "orchard" not in with_empty_environment("report", "-o", "-", LAB_TOKEN=OF_ENVIRONMENT)


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(padding=st.integers(4000, 4100), size=st.integers(1, 5000), start=st.integers(0, 40))
def test_a_secret_is_masked_wherever_writes_files_and_reads_cut_it(tmp_path_factory, monkeypatch, padding, size, start):
    monkeypatch.setattr(redact, "known_values", lambda: [OF_ENVIRONMENT])
    folder, data = tmp_path_factory.mktemp("log"), (("x" * padding + OF_ENVIRONMENT) * 2 + "y" * 20).encode()
    writer = OutputWriter(folder, 16 << 10)
    for at in range(0, len(data), size):
        writer.write(data[at : at + size], 0)
    writer.close()
    assert b"".join(piece for piece, _ in OutputReader(folder, exact=True).read()) == data
    (reader := OutputReader(folder)).skip_to_last(len(data) - padding - start)
    masked = data.replace(OF_ENVIRONMENT.encode(), b"***".ljust(len(OF_ENVIRONMENT), b"\0"))
    assert b"".join(piece for piece, _ in reader.read()) == masked[padding + start :]
