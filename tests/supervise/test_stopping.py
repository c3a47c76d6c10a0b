"""A job that is stopped, or whose supervisor is killed, loses no work, and its owner hears of it."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import TRAINSITTER, kill_tree, wait_until
from support import SAVES, is_gone, need, script, wait_for_text


def kill_supervisor(cli, *, with_all):
    pid = cli.last()["supervisor"]["pid"]
    if with_all:
        kill_tree(pid)
    else:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(pid))


def ask_twice(cli, first, second):
    run = cli.start("run", "--", *script(SAVES))
    wait_for_text("ready"), wait_until(lambda: cli.json("ls"))
    requests = {"cancel": lambda: cli("cancel", "--no-wait", "last"), "SIGTERM": run.terminate}
    requests[first]()
    wait_for_text("saving")
    requests[second]()
    cli("stacks")  # it is answered after the request has been handled
    return run


@pytest.mark.slow
@pytest.mark.parametrize("requests", [("cancel", "cancel"), ("cancel", "SIGTERM"), ("SIGTERM", "cancel")], ids="-".join)
def test_a_second_request_to_stop_only_waits(cli, requests):
    run = ask_twice(cli, *requests)
    Path("go").touch()
    run.communicate()
    assert Path("saved").exists() and cli.last()["cause"] == "cancelled"


@pytest.mark.slow
def test_a_grace_period_that_the_user_gave_holds_on_a_platform_too(cli, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_TERMINATION_LOG", "message")
    run = cli.start("run", "--grace=1", "--", *script(SAVES))
    wait_for_text("ready")
    run.terminate()
    run.communicate()
    assert Path("saving").exists() and not Path("saved").exists()


@pytest.mark.slow
def test_the_helpers_of_a_saving_job_are_left_to_it(cli):
    job = script(
        f"import subprocess; open('helper', 'w').write(str(subprocess.Popen(['sleep', '999']).pid))\nif True:{SAVES}"
    )
    run = cli.start("run", "--", "sh", "-c", f"{shlex.join(job)}; true")
    wait_for_text("ready")
    run.terminate()
    wait_for_text("saving"), cli("ls"), cli("ls")
    assert not is_gone(wait_for_text("helper"))
    Path("go").touch()
    run.communicate()
    assert is_gone(wait_for_text("helper"))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "options"), [(100_000, []), (2_000_000, []), (2_000_000, ["--nproc=1"])])
def test_a_paused_reader_costs_none_of_the_stored_log(cli, size, options):
    job = script(f"""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        for _ in range({size} // 100):
            os.write(1, b"x" * 99 + b"\\n")
        signal.sigwait([signal.SIGTERM])
        print("last line")
    """)
    run = cli.start("run", "--timeout=3s", "--grace=15", *options, "--", *job)
    run.wait()  # nobody reads its output
    assert cli("logs").stdout == ("x" * 99 + "\n") * (size // 100) + "last line\n"


def test_detach_refuses_a_home_that_cannot_record_the_run(cli, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TRAINSITTER_HOME", "file/home")
    done = cli("run", "--detach", "--", "touch", "ran")
    assert (done.returncode, done.stdout, Path("ran").exists()) == (125, "", False)
    assert "cannot record a run" in done.stderr


@pytest.mark.slow
def test_detach_starts_the_job_although_the_home_does_not_answer(cli):
    program = "import threading, trainsitter.cli as c, trainsitter.store.runs as r\n"
    program += "r.Store.check_writable = lambda store: threading.Event().wait(); c.main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "run", "--detach", "--", "true"], capture_output=True, text=True
    )
    assert "does not answer" in done.stderr
    assert cli("wait", done.stdout.strip()).returncode == 0


def waits_for_its_turn(cli):
    second = cli("submit", "--", "touch", "second").stdout.strip()
    run = wait_until(lambda: (run := cli.json("show", second))["waiting_for"] != "its turn" and run)
    return run["state"] == "waiting"


@pytest.mark.slow
@pytest.mark.parametrize("resource", ["slot", "gpu"])
def test_room_is_kept_while_the_job_of_a_killed_supervisor_saves(cli, request, monkeypatch, resource):
    monkeypatch.setenv("TRAINSITTER_SLOTS", "1")
    if resource == "gpu":
        request.getfixturevalue("gpus")
        monkeypatch.setenv("TRAINSITTER_DEVICES", "0")
    launcher = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]  # it closes descriptors
    cli("submit", "--", *launcher, *script(SAVES))
    wait_for_text("ready"), wait_until(lambda: cli.last()["supervisor"])
    kill_supervisor(cli, with_all=False)
    wait_for_text("saving")
    assert waits_for_its_turn(cli)
    Path("go").touch()
    wait_until(Path("second").exists)
    assert Path("saved").exists()


@pytest.mark.slow
def test_room_is_kept_for_children_that_outlive_their_run(cli, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_SLOTS", "1")
    child = "while [ ! -e go ]; do sleep 0.05; done"
    cli("submit", "--keep-children", "--", *script(f"import subprocess; subprocess.Popen({child!r}, shell=True)"))
    cli("wait")
    assert waits_for_its_turn(cli)
    Path("go").touch()
    wait_until(Path("second").exists)


@pytest.mark.slow
def test_the_death_of_a_supervisor_does_not_signal_a_saving_job_again(cli, web):
    cli.start("run", f"--notify={web.url}", "--", *script(SAVES))
    wait_for_text("ready"), wait_until(lambda: list(Path("home/running").glob("*.json")))
    cli("cancel", "--no-wait", "last")
    wait_for_text("saving")
    kill_supervisor(cli, with_all=False)
    wait_until(lambda: web.bodies)  # the guardian has done its signalling by then
    Path("go").touch()
    wait_for_text("saved")


@pytest.mark.slow
@pytest.mark.parametrize("noticed_by", ["guardian", "ls", "run -- true", "results"])
def test_a_lost_run_is_told_once(cli, mail, web, noticed_by):
    run = cli.start(
        "run", "--notify=me@lab.example", f"--notify={web.url}", "--", "sh", "-c", "echo at work; sleep 999"
    )
    wait_until(lambda: list(Path("home/running").glob("*.json")) and "at work" in cli("logs").stdout)
    kill_supervisor(cli, with_all=noticed_by != "guardian")
    run.wait()
    if noticed_by != "guardian":
        assert not mail.mails
        for command in [cli.start(*noticed_by.split()) for _ in range(3)]:
            command.communicate()
    wait_until(lambda: mail.mails and web.bodies)
    cli("ls"), cli("notify", "flush")
    (sent,), (body,) = mail.mails, web.bodies
    assert "lost" in sent["Subject"] and (body["event"], body["run"]["state"]) == ("failure", "lost")
    assert "at work" in next(sent.iter_attachments()).get_content()
    assert not list(Path("home/running").iterdir())


@pytest.mark.slow
def test_other_hosts_see_at_once_that_a_run_was_found_lost_and_when_it_last_lived(cli, web):
    run = cli.start("run", f"--notify={web.url}", "--", "sh", "-c", "echo at work; sleep 999")
    wait_until(lambda: list(Path("home/running").glob("*.json")) and "at work" in cli("logs").stdout)
    kill_supervisor(cli, with_all=True)
    run.wait()
    (record,) = Path("home").glob("runs/*/run.json")
    heartbeat = record.stat().st_mtime_ns
    cli("ls")
    assert json.loads(record.read_text())["state"] == "lost"
    assert record.stat().st_mtime_ns == heartbeat


@pytest.mark.slow
def test_a_run_that_ends_leaves_no_destination_behind(cli, web):
    cli("run", f"--notify={web.url}", "--", "false")
    cli("ls")
    assert len(web.bodies) == 1 and not list(Path("home").glob("running/*"))


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Starts commands in PID namespaces of their own, beside the files of a v2 cgroup that is killed as a whole."""
    need("unshare")
    if subprocess.run(["unshare", "--pid", "--fork", "--mount-proc", "true"], capture_output=True).returncode:
        pytest.skip("no namespace can be made here")
    Path("cgroup").mkdir()
    files = {"memory.oom.group": 1, "memory.max": 1 << 30, "memory.current": 1 << 20, "memory.events": "oom_kill 0"}
    for name, value in files.items():
        Path("cgroup", name).write_text(f"{value}\n")
    Path("mountinfo").write_text(f"1 0 0:1 / {tmp_path}/cgroup rw - cgroup2 cgroup2 rw\n")
    Path("membership").write_text("0::/\n")
    monkeypatch.setenv("TRAINSITTER_TERMINATION_LOG", str(tmp_path / "message"))
    enter = 'mount --bind mountinfo /proc/1/mountinfo && mount --bind membership /proc/1/cgroup && exec "$@"'
    return lambda *command: subprocess.Popen(
        ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", enter, "sh", TRAINSITTER, *command],
        start_new_session=True,
    )


def use_memory(share):
    Path("draft").write_text(str(int(share * (1 << 30))))
    Path("draft").replace("cgroup/memory.current")


@pytest.mark.slow
def test_a_container_that_is_killed_whole_leaves_its_verdict_and_the_next_start_tells(cli, container, web):
    first = container("run", f"--notify={web.url}", "--", "sleep", "999")
    use_memory(0.97)
    assert "host_oom" in wait_for_text("message")
    wait_until(lambda: web.bodies and list(Path("home").glob("runs/*/if-killed.json")))
    wait_until(lambda: not list(Path("home").glob("outbox/*.json")))  # or the next start sends the warning again
    (init,) = psutil.Process(first.pid).children()
    init.kill()
    first.wait()
    container("run", "--", "true").wait()
    assert [(body["event"], body["run"]["cause"]) for body in web.bodies] == [
        ("warning", None),
        ("failure", "host_oom"),
    ]
    assert [run["state"] for run in cli.json("ls")] == ["succeeded", "failed"]


@pytest.mark.parametrize("relieved", [True, False])
def test_a_container_that_survives_takes_the_verdict_back(container, relieved):
    run = container("run", "--", "sh", "-c", "while [ ! -e go ]; do sleep 0.05; done; printf own >> message")
    use_memory(0.97)
    wait_for_text("message")
    if relieved:
        use_memory(0.5)
        wait_until(lambda: not Path("message").read_text())
    Path("go").touch()
    assert run.wait() == 0 and Path("message").read_text() == "own"


OOM = 'RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")'
STEPS = "for step in range(1, {}): print(f'step {{step}}/1000 loss 0.5', flush=True)\n"
WRAPPED = {
    "dies": (STEPS.format(4) + f"raise {OOM}", "JOB 2>&1; echo finished", "gpu_oom"),
    "dies, then an upload": (STEPS.format(4) + f"raise {OOM}", "JOB 2>&1; PYTHON -c 'print(1)'", "gpu_oom"),
    "dies in a pipe": (f"print('step 1 loss 2')\nraise {OOM}", "JOB 2>&1 | cat", "gpu_oom"),
    "dies at its start": ("import no_such_module", "JOB || true", "dependency"),
    "swallows it": (STEPS.format(4) + f"import traceback\ntry: raise {OOM}\nexcept Exception: traceback.print_exc()", "JOB 2>&1", "gpu_oom"),
    "goes on": (f"import traceback\ntry: raise {OOM}\nexcept Exception: traceback.print_exc()\n" + STEPS.format(9), "JOB 2>&1", "none"),
    "is run again": (f"import os\nif not os.path.exists('once'):\n open('once', 'w'); raise {OOM}\n" + STEPS.format(1001), "JOB || JOB", "none"),
    "follows an optional check": (STEPS.format(9), "PYTHON -c 'import apex' ; JOB", "none"),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("probe", ["--probe", "--no-probe"])
@pytest.mark.parametrize("case", WRAPPED)
def test_an_exit_code_of_0_does_not_hide_the_end_of_training(cli, web, case, probe):
    code, wrapper, cause = WRAPPED[case]
    wrapper = wrapper.replace("JOB", shlex.join(script(code))).replace("PYTHON", sys.executable)
    done = cli("run", probe, f"--notify={web.url}", "--verdict=verdict.json", "--", "sh", "-c", wrapper)
    verdict = json.loads(Path("verdict.json").read_text())
    assert (done.returncode, verdict["exit_code"], verdict["cause"]) == (0, 0, cause)
    assert [body["event"] for body in web.bodies] == ["success" if cause == "none" else "failure"]
