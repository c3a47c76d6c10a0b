"""On a real pseudo-terminal, with a real shell where job control matters."""

import os
import shlex
import sys
from pathlib import Path

import pexpect
import psutil
import pytest
from harness import TRAINSITTER, wait_until
from support import COUNTER, children_of, script


def on_terminal(command, *options):
    return pexpect.spawn(
        TRAINSITTER, ["run", *options, "--", *command], dimensions=(30, 100), encoding="utf-8", timeout=60
    )


@pytest.fixture
def shell():
    bash = pexpect.spawn(
        "bash", ["--norc", "-i"], env=os.environ | {"PS1": "prompt> ", "HISTFILE": ""}, encoding="utf-8", timeout=60
    )
    bash.expect("prompt> ")
    yield bash
    bash.close(force=True)


def test_the_job_prints_what_it_would_print_bare():
    command = script(r"""
        import os, sys, tqdm
        print([os.isatty(n) for n in (0, 1, 2)], os.get_terminal_size(1), "\x1b[31mred\x1b[0m\r\n\tend")
        for _ in tqdm.tqdm(range(3), bar_format="{bar}", mininterval=0): pass
    """)
    bare = pexpect.spawn(command[0], command[1:], dimensions=(30, 100), encoding="utf-8").read()
    assert "[True, True, True]" in bare and "█" * 99 in bare
    assert on_terminal(command).read().startswith(bare)


def test_redirected_stdout_is_no_terminal_while_stderr_is(shell):
    shell.sendline(
        shlex.join([TRAINSITTER, "run", "--", *script("import os; print(os.isatty(1), os.isatty(2))")]) + " > out"
    )
    shell.expect("succeeded")
    assert Path("out").read_text() == "False True\n"


def test_resizing():
    job = on_terminal(
        script("""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print("ready")
        while os.get_terminal_size(2).columns == 100:
            signal.sigwait([signal.SIGWINCH])
        print(tuple(os.get_terminal_size(2)))
    """)
    )
    job.expect("ready")
    job.setwinsize(40, 132)
    job.expect_exact("(132, 40)")


def test_breakpoint_and_a_ctrl_c_that_the_debugger_takes():
    job = on_terminal(script("answer = 42\nbreakpoint()\nprint('went', 'on')"), "--grace", "0.1")
    job.expect_exact("(Pdb)")
    # Python does not act on a signal that comes between its prompt and its read.
    (debugger,) = [child["pid"] for child in children_of(job.pid) if child["cmdline"] == [sys.executable, "job.py"]]
    wait_until(lambda: psutil.Process(debugger).status() == psutil.STATUS_SLEEPING)
    job.sendintr()
    job.expect_exact("(Pdb)")
    job.sendline("import time; time.sleep(0.5); print(answer + 1)")
    job.expect("43")
    job.sendline("c")
    job.expect("went on")


@pytest.mark.slow
def test_ctrl_c_arrives_once_and_stops_the_run(cli):
    job = on_terminal(script(COUNTER))
    job.expect(r"\d+\r\n")
    job.sendintr()
    job.expect("interrupted with Ctrl-C")
    assert job.wait() == 130
    assert Path("seen").read_text() == "2"
    assert cli.last()["state"] == "stopped"


def test_ctrl_c_ends_the_shell_loop_around_us(shell):
    command = shlex.join([TRAINSITTER, "run", "--", *script("import time; print('ready'); time.sleep(100)")])
    Path("loop.sh").write_text(f"for i in 1 2; do {command}; done\ntouch went-on\n")
    shell.sendline("bash loop.sh")
    shell.expect("ready")
    shell.sendintr()
    shell.expect("prompt> ")
    assert not Path("went-on").exists()


def test_ctrl_z_and_fg(shell):
    shell.sendline(
        shlex.join([TRAINSITTER, "run", "--", *script("import os; print('pid', os.getpid()); print(input() * 2)")])
    )
    shell.expect(r"pid (\d+)\r")
    job = psutil.Process(int(shell.match[1]))
    shell.sendcontrol("z")
    shell.expect("Stopped")
    wait_until(lambda: job.status() == psutil.STATUS_STOPPED)
    shell.sendline("fg")
    wait_until(lambda: job.status() != psutil.STATUS_STOPPED)
    shell.sendline("ab")
    shell.expect("abab")
    shell.expect("succeeded")


@pytest.mark.slow
def test_closing_the_terminal_hangs_the_job_up(cli):
    job = on_terminal(script(COUNTER))
    job.expect(r"\d+\r\n")
    job.ptyproc.fileobj.close()
    wait_until(lambda: cli.last()["state"] == "stopped")
    assert Path("seen").read_text() == "1"


@pytest.mark.slow
def test_colour_follows_no_color(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[" in on_terminal(["false"]).read()
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in on_terminal(["false"]).read()
