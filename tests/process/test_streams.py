import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import TRAINSITTER, wait_until
from support import script

from trainsitter.process import table


def test_bytes_pass_unchanged_and_separate(cli):
    noise = random.Random(1).randbytes(3_000_000)
    Path("noise").write_bytes(noise)
    done = cli("run", "--", "sh", "-c", r"cat noise; printf 'err\r\n\377\0' >&2", text=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, noise, b"err\r\n\xff\0")


def test_both_streams_are_kept_in_the_log(cli):
    cli("run", "--", "sh", "-c", "echo out; echo err >&2; printf unfinished")
    assert sorted(cli("logs").stdout.split("\n")) == ["err", "out", "unfinished"]


def test_an_error_is_stored_after_the_output_that_was_waiting_to_be_forwarded(cli):
    job = "seq 20000; read go; seq 20001 30000; echo failed >&2; read go"
    run = cli.start("run", "--log-limit=64K", "--", "sh", "-c", job, stdin=subprocess.PIPE)
    wait_until(lambda: cli("logs").stdout)
    print(file=run.stdin, flush=True)
    assert run.stderr.readline() == "failed\n"
    assert run.communicate("\n")[0].split() == [str(n) for n in range(1, 30001)]
    assert cli("logs").stdout.endswith("\n29999\n30000\nfailed\n")


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
def test_the_streams_are_stored_in_the_order_of_writing_however_late_they_are_read(cli, first, second):
    job = f"while read n; do echo a$n >&{first}; echo b$n >&{second}; touch $n; done"
    run = cli.start("run", "--", "sh", "-c", f"echo ready; {job}", stdin=subprocess.PIPE)
    assert run.stdout.readline() == "ready\n"
    for number in "0123456789":
        run.send_signal(signal.SIGSTOP)
        wait_until(lambda: all(table.entry(each.id).state == "T" for each in psutil.Process(run.pid).threads()))
        print(number, file=run.stdin, flush=True)
        wait_until(Path(number).exists)
        run.send_signal(signal.SIGCONT)
        assert run.stdout.readline()[1] == run.stderr.readline()[1] == number
    run.communicate()
    assert cli("logs").stdout.split() == ["ready", *(f"{letter}{n}" for n in range(10) for letter in "ab")]


def test_output_is_forwarded_whole_and_at_once_between_lines_of_stderr(cli):
    job = "while read line; do echo error >&2; echo $line; done"
    run = cli.start("run", "--", "sh", "-c", job, stdin=subprocess.PIPE)
    for number in range(200):
        print(number, file=run.stdin, flush=True)
        assert run.stdout.readline() == f"{number}\n"
    assert run.communicate() == ("", "error\n" * 200)


def test_merged_streams_keep_their_order(cli):
    done = cli(
        "run", "--", "sh", "-c", "for i in $(seq 300); do echo o$i; echo e$i >&2; done", stderr=subprocess.STDOUT
    )
    assert done.stdout.split() == [f"{stream}{i}" for i in range(1, 301) for stream in "oe"]


@pytest.mark.parametrize("probe", ["--probe", "--no-probe"])
def test_output_arrives_at_once_and_input_works(cli, probe):
    job = cli.start(
        "run",
        probe,
        "--",
        *script("import sys; print('name?'); print('hello', sys.stdin.read())"),
        stdin=subprocess.PIPE,
    )
    assert job.stdout.readline() == "name?\n"
    assert job.communicate("you")[0] == "hello you\n"


def test_arguments_never_meet_a_shell(cli):
    arguments = ["a b", "$HOME", "; exit 1", "*", "", "--help", "--", "\udcff"]
    done = cli("run", "--", "printf", "%s|", *arguments, text=False)
    assert done.stdout == os.fsencode("|".join(arguments) + "|")
    assert cli.last()["state"] == "succeeded"


def test_inherited_descriptors_reach_the_job():
    done = subprocess.run(["bash", "-c", f"{TRAINSITTER} run -- cat <(echo through)"], capture_output=True, text=True)
    assert done.stdout == "through\n"


def test_the_job_starts_with_the_signal_state_and_locale_of_a_bare_one(cli):
    show = ["sh", "-c", "exec grep -E '^Sig(Blk|Ign)' /proc/self/status"]
    assert cli("run", "--", *show).stdout == subprocess.run(show, capture_output=True, text=True).stdout
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    assert "LC_CTYPE" not in cli("run", "--", "env", env=plain).stdout


@pytest.mark.slow
def test_a_blocked_stdout_holds_the_job_but_not_its_stderr_or_signals(cli):
    job = cli.start(
        "run",
        "--",
        "sh",
        "-c",
        "head -c 50000000 /dev/zero & while ! [ -e go ]; do sleep .05; done; echo alive >&2; wait; touch finished",
    )
    Path("go").touch()
    assert job.stderr.readline() == "alive\n"
    job.terminate()
    assert job.wait(30) == 143
    assert not Path("finished").exists()


@pytest.mark.slow
def test_the_log_keeps_head_and_tail_within_its_limit(cli):
    done = cli("run", "--log-limit", "64K", "--", "seq", "200000")
    assert len(done.stdout.split()) == 200000
    assert sum(file.stat().st_size for file in Path("home").rglob("output*")) <= 64 << 10
    head, notice, tail = cli("logs").stdout.partition(
        "[trainsitter: output is left out here, because the log reached its size limit]\n"
    )
    assert notice and done.stdout.startswith(head) and done.stdout.endswith("\n" + tail)
    assert len(head) > 10_000 and len(tail) > 30_000


@pytest.mark.slow
def test_evidence_lines_are_numbered_as_the_stored_log_is(cli):
    job = script(
        "for i in range(600000): print('filler', i)\nimport sys; sys.stdout.flush(); raise ValueError('the end')"
    )
    cli("run", "--log-limit", "8M", "--", *job, stderr=subprocess.STDOUT)
    cited = cli.last()["verdict"]["evidence"][0]
    assert cli("logs").stdout.split("\n")[cited["line"] - 1] == cited["text"] == "ValueError: the end"


@pytest.mark.slow
def test_memory_stays_flat_under_one_endless_line(cli):
    code = "import os, sys\nfor _ in range(400): os.write(1, b'x' * (1 << 20))\nopen('written', 'w'); sys.stdin.read()"
    job = cli.start(
        "run", "--log-limit=1M", "--", sys.executable, "-c", code, stdout=subprocess.DEVNULL, stdin=subprocess.PIPE
    )
    wait_until(Path("written").exists)
    assert psutil.Process(job.pid).memory_info().rss < 50e6
    job.communicate("")
