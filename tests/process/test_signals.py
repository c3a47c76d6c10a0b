import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import TRAINSITTER, signal_each, wait_until
from support import COUNTER, children_of, is_gone, script, wait_for_text

STOPPING = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]
EVERY = [*STOPPING, signal.SIGUSR1, signal.SIGUSR2]

# The wake-up descriptor counts each delivery, where Python's handlers would merge two that come together.


@pytest.mark.slow
@pytest.mark.parametrize("number", EVERY, ids=lambda number: number.name)
@pytest.mark.parametrize("wrapper", [[], ["bash", "-c", '"$@"; true', "bash"]], ids=["bare", "shell"])
def test_a_signal_reaches_the_job_once(cli, number, wrapper):
    job = cli.start("run", "--", *wrapper, *script(COUNTER))
    job.stdout.readline()
    job.send_signal(number)
    assert job.wait() == (128 + number if number in STOPPING else 0)
    assert Path("seen").read_text() == str(int(number))
    run = cli.last()
    assert (run["state"], run["cause"]) == (("stopped", "cancelled") if number in STOPPING else ("succeeded", "none"))


@pytest.mark.slow
def test_a_script_that_forwards_is_left_to_do_so(cli):
    wrapper = """"$@" & child=$!; trap 'sleep .2; kill -TERM $child' TERM; wait; wait"""
    job = cli.start("run", "--", "bash", "-c", wrapper, "bash", *script(COUNTER))
    job.stdout.readline()
    job.terminate()
    job.wait()
    assert Path("seen").read_text() == "15"


def test_a_signal_to_our_group_arrives_once(cli):
    job = cli.start("run", "--", *script(COUNTER))
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGTERM)
    job.wait()
    assert Path("seen").read_text() == "15"


def test_a_signal_to_every_process_as_slurm_sends_it_arrives_once(cli):
    job = cli.start("run", "--", *script(COUNTER))
    job.stdout.readline()
    supervisor = psutil.Process(job.pid)
    supervisor.suspend()  # or a pause of this test between two signals would make them two separate requests
    signal_each([supervisor, *supervisor.children(recursive=True)], signal.SIGTERM)
    supervisor.resume()
    assert job.wait() == 143
    assert Path("seen").read_text() == "15"


def test_a_warning_signal_spares_forked_workers(cli):
    job = cli.start(
        "run",
        "--",
        *script("""
        import multiprocessing, signal, time
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,), daemon=True)
        worker.start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("ready")
        signal.sigwait([signal.SIGUSR1])
        worker.join(0.5)
        print(worker.is_alive())
    """),
    )
    job.stdout.readline()
    job.send_signal(signal.SIGUSR1)
    assert job.communicate()[0] == "True\n"


def test_a_job_that_ignores_sigterm_is_killed_after_the_grace(cli):
    job = cli.start("run", "--grace", "0.5", "--", "sh", "-c", "trap '' TERM; echo $$; sleep 100")
    pid = job.stdout.readline()
    job.terminate()
    assert job.wait(30) == 143
    assert is_gone(pid)


def test_a_suspended_job_is_woken_to_stop(cli):
    job = cli.start("run", "--grace", "100", "--", *script(COUNTER))
    os.kill(int(job.stdout.readline()), signal.SIGSTOP)
    job.terminate()
    job.wait(30)
    assert Path("seen").read_text() == "15"


def test_timeout(cli):
    done = cli("run", "--timeout", "0.5", "--", "sh", "-c", "trap 'exit 0' TERM; sleep 100 & wait")
    verdict = cli.last()["verdict"]
    assert done.returncode == verdict["exit_code"] == 124
    assert (verdict["outcome"], verdict["cause"], verdict["retry"]) == ("stopped", "time_limit", "no")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        (["true"], 0, "none"),
        (["sh", "-c", "exit 7"], 7, "user_code"),
        (["sh", "-c", "kill -9 $$"], 137, "killed"),
        (["sh", "-c", "kill -SEGV $$"], 139, "native_crash"),
        (["sh", "-c", "kill -TERM $$"], 143, "cancelled"),
        (["sh", "-c", "no-such-program"], 127, "config"),
        (["no-such-program"], 127, "config"),
        (["/etc/passwd"], 126, "config"),
        (["/tmp"], 126, "config"),
    ],
)
def test_exit_codes(cli, command, code, cause):
    assert cli("run", "--", *command).returncode == code
    assert (cli.last()["cause"], cli.last()["verdict"]["exit_code"]) == (cause, code)


@pytest.mark.parametrize(
    "flags", [["--grace", "soon"], ["--no-such-flag"], ["--log-limit", "1"], ["--rules", "none.toml"]]
)
def test_our_own_errors_exit_125_before_the_job_starts(cli, flags):
    done = cli("run", *flags, "--", "touch", "started")
    assert done.returncode == 125 and flags[-1] in done.stderr and "Traceback" not in done.stderr
    assert not Path("started").exists()


def test_a_script_without_an_interpreter_line_runs_as_from_a_shell(cli):
    Path("job").write_text('echo "$1"\n')
    Path("job").chmod(0o755)
    assert cli("run", "--", "./job", "a b").stdout == "a b\n"


def test_nohup_is_respected():
    job = subprocess.Popen(
        ["nohup", TRAINSITTER, "run", "--", *script(COUNTER)], stdout=subprocess.PIPE, start_new_session=True
    )
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGHUP)
    job.send_signal(signal.SIGUSR2)
    assert job.wait() == 0
    assert Path("seen").read_text() == "12"


def test_detach_prints_the_id_and_outlives_its_session(cli):
    code = "import os, time; open('pid', 'w').write(str(os.getpid()))\nwhile not os.path.exists('go'): time.sleep(.02)\nprint('later')"
    shell = [
        "bash",
        "-c",
        '"$@" > id; kill -HUP 0',
        "bash",
        TRAINSITTER,
        "run",
        "--detach",
        "--",
        sys.executable,
        "-c",
        code,
    ]
    subprocess.run(shell, start_new_session=True, capture_output=True, timeout=60)
    run_id = Path("id").read_text().strip()
    wait_for_text("pid")
    assert cli.json("show", run_id)["state"] == "running"
    Path("go").touch()
    wait_until(lambda: cli.json("show", run_id)["state"] == "succeeded")
    assert cli("logs", run_id).stdout == "later\n"


def test_detach_reports_a_command_that_cannot_start(cli):
    done = cli("run", "--detach", "--", "no-such-program")
    assert (done.returncode, done.stdout) == (127, "")
    assert "command not found" in done.stderr


@pytest.mark.slow
def test_a_killed_canary_does_not_swallow_the_next_signal(cli):
    job = cli.start("run", "--", *script(COUNTER))
    job.stdout.readline()

    def canaries():
        return [child["pid"] for child in children_of(job.pid) if child["name"] == "cat"]

    (first,) = wait_until(canaries)
    os.kill(first, signal.SIGTERM)
    wait_until(lambda: canaries() not in ([], [first]))
    job.terminate()
    assert job.wait() == 143 and Path("seen").read_text() == "15"
