"""What newcomers type, and what a real Transformers job prints."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import wait_until
from support import script

TRANSFORMERS_NAN = """
    import time
    for step in range(1, 11):
        print(f" {step}0%|#| {step}/10 [00:01<00:01, 1.0it/s]")
        print(({"loss": "1.4", "grad_norm": "3.0"} if step < 5 else {"loss": "0", "grad_norm": "nan"}) | {"epoch": step})
        time.sleep(0.1)
    print({"train_runtime": "14.39", "train_loss": "99"})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("status", "did you mean ls?"),
        ("kill last", "did you mean cancel?"),
        ("run -- FOO=1 true", "before `trainsitter`, or after `env`"),
        ("submit -- FOO=1 true", "--env FOO=1"),
        ("run true --notify me@lab.example", "--notify follows the command"),
        ("run --sweep lr=1,2 -- true", "an option of `trainsitter submit`"),
        ("submit --sweep lr=1, 2 -- echo {lr}", "leave out the spaces"),
        ("submit -- sh trian.py", "there is no trian.py here"),
        ("report -o r.pdf", "name it r.html"),
        ("notify me@lab.example", "notify test TARGET"),
    ],
)
def test_a_slip_gets_the_right_advice(cli, typed, advice):
    assert advice in cli(*typed.split()).stderr


@pytest.mark.slow
def test_a_sweeps_id_is_known_as_one_and_ls_tells_its_runs_apart(cli):
    cli("pause")
    cli("submit", "--sweep=lr=0.1,0.2", "--", "echo", "{lr}")
    assert "is a sweep; `trainsitter results" in cli("show", cli.last()["sweep"]).stderr
    assert "echo lr=0.2" in cli("ls").stdout


@pytest.mark.slow
def test_diagnose_takes_a_run(cli):
    cli("run", "--", *script("open('/data/shard-7')"))
    assert cli.json("diagnose", "last")["summary"] == "/data/shard-7 is missing"


@pytest.mark.slow
def test_a_nan_that_transformers_prints_as_zero_does_not_look_like_convergence(cli):
    done = cli("run", "--", *script(TRANSFORMERS_NAN))
    assert "first seen at step 5" in done.stderr and cli.last()["metrics"]["loss"] is None
    assert re.search(r"Loss +\S*!! +1.4 → nan", cli("show", "last").stdout)
    assert "ended at NaN; it was NaN at step 5" in cli("report", "-o", "-").stdout


def test_a_refusal_that_the_hub_client_calls_a_failure_to_connect(cli):
    job = script("""
        try:
            raise RuntimeError("Client error '403 Forbidden' for url 'https://hub.example/a/config.json'")
        except RuntimeError as error:
            raise OSError("We couldn't connect to 'https://hub.example' to load the files") from error
    """)
    verdict = cli.verdict(job)
    assert (verdict["summary"], verdict["retry"]) == ("a server refused the request (HTTP 403)", "no")


def test_a_saved_console_shows_the_hang_that_we_stopped(cli):
    Path("console.log").write_text(
        "step 10 loss 1\n"
        "trainsitter: no progress for 41 s at step 10: hang: rank 1 is stuck in collate, t.py:28; stopping the job\n"
        "W1225 14:33:58.177000 77 torch/distributed/elastic/agent/server/api.py:753] Received 15 death signal, shutting down workers\n"
    )
    verdict = cli.json("diagnose", "console.log")
    assert (verdict["cause"], verdict["culprit"]["rank"]) == ("hang", 1)


@pytest.mark.slow
def test_wait_names_a_hung_run_and_cancel_says_who_ended_it(cli):
    run_id = cli("run", "--detach", "--hang-after=1s", "--", *script("import time; time.sleep(999)")).stdout.strip()
    waiting = cli.start("wait")
    assert f"trainsitter cancel {run_id}" in waiting.stderr.readline()
    cli("cancel", run_id)
    assert waiting.wait() == 1 and cli.last()["verdict"]["summary"] == "cancelled on request"


@pytest.mark.slow
def test_an_ended_run_keeps_its_peak_memory(cli):
    job = script("import time; held = b'x' * (200 << 20); input(); del held; input()")
    run = cli.start("run", "--", *job, stdin=subprocess.PIPE)
    for holds in (lambda ram: ram > 200 << 20, lambda ram: ram < 100 << 20):
        wait_until(
            lambda holds=holds: (runs := cli.json("ls")) and holds(runs[0]["resources"].get("ram", 0)), pause=0.5
        )
        print(file=run.stdin, flush=True)
    assert run.wait() == 0 and cli.last()["resources"]["ram"] > 200 << 20
