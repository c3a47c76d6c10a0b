"""Restarts."""

import json
import os
from pathlib import Path

import hangs as benchmark
import pytest
from harness import wait_until
from support import script

from trainsitter.supervise.restarts.checkpoints import Checkpoints, newest_in_common

NETWORK = 'raise RuntimeError("NCCL WARN NET/IB : Got completion from peer 10.0.0.2<1> with error 12")'
HEAD = """
import os, pickle, sys, time
attempt = int(os.environ["TRAINSITTER_ATTEMPT"])
with open("calls", "a") as calls:
    print(attempt, os.environ.get("TRAINSITTER_LAST_CAUSE"), *sys.argv[1:], file=calls)
def die(): os.kill(os.getpid(), 9)
"""
RESUME = ("--checkpoint=*.pt", "--resume-args=--resume {checkpoint}")


def calls(cli, code, *options):
    done = cli("run", "--backoff=0", *options, "--", *script(HEAD + code))
    return Path("calls").read_text().splitlines(), done


def test_a_network_fault_is_retried_and_every_attempt_is_kept(cli):
    made, done = calls(cli, f"print('attempt', attempt)\nif attempt == 1: {NETWORK}", "--retries=3")
    assert made == ["1 None", "2 network"] and done.returncode == 0
    assert done.stderr.startswith("trainsitter: a retry runs the same command again")
    run = cli.last()
    assert (run["state"], run["attempts"], [past["cause"] for past in run["history"]]) == ("succeeded", 2, ["network"])
    verdicts = sorted(Path("home").rglob("verdict.json"))
    assert [json.loads(path.read_text())["cause"] for path in verdicts] == ["network", "none"]
    assert "attempt 1" in cli("logs", "--attempt=1").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "options", "count", "note"),
    [
        ("prnt(1)", [], 1, "--retry-on user_code would"),
        ("print('step', attempt, 'loss 1'); prnt(1)", ["--retry-on=config,user_code"], 4, "Gave up after 4"),
        ("die()", ["--no-retry-on=killed"], 1, "--no-retry-on killed"),
        ("print('loss=0.5\\nloss=0.4'); die()", [], 2, "no progress in between"),
        ("open('0.pt', 'w').write('x'); die()", RESUME, 2, "no progress in between"),
        ("die()", [], 2, "no progress in between"),
        ("print('step 1 loss 1\\nstep 2 loss 1'); die()", [], 2, "no progress in between"),
        ("print('step', attempt, 'loss 1'); die()", [], 4, "Gave up after 4"),
        (f"if attempt % 2: die()\n{NETWORK}", [], 4, "Gave up after 4"),
        ("open(f'{attempt}.pt', 'w').write('x'); die()", RESUME, 4, "Gave up after 4"),
    ],
)
def test_when_to_give_up(cli, code, options, count, note):
    made, done = calls(cli, code, "--retries=3", *options)
    assert len(made) == cli.last()["attempts"] == count and note in cli.last()["verdict"]["notes"][-1]
    assert done.returncode == cli.last()["verdict"]["exit_code"] != 0


@pytest.mark.slow
def test_it_resumes_from_its_own_newest_checkpoint_then_from_the_one_before(cli):
    Path("foreign-99.pt").write_text("another run's")
    os.utime("foreign-99.pt", (2e9, 2e9))
    code = """
if attempt == 1:
    for step in (9, 10): open(f"step {step}.pt", "wb").write(pickle.dumps(step))
    open("step 11.pt", "wb").write(pickle.dumps(list(range(99)))[:20])
    die()
print("step=0", file=sys.stderr)
print(pickle.load(open(sys.argv[2], "rb")))
"""
    made, done = calls(cli, code, "--retries=2", *RESUME)
    assert [call.split(" ", 2)[2:] for call in made] == [[], ["--resume step 11.pt"], ["--resume step 10.pt"]]
    assert (done.returncode, done.stdout, len(list(Path().glob("*.pt")))) == (0, "10\n", 4)


@pytest.mark.slow
def test_resume_args_reach_into_a_shells_script(cli):
    job = script(HEAD + "if attempt == 1: open('a b.pt', 'w').write('x'); die()")
    cli("run", "--retries=1", "--backoff=0", *RESUME, "--", "bash", "-c", " ".join(job))
    assert Path("calls").read_text().splitlines()[1] == "2 killed --resume a b.pt"


def test_without_a_checkpoint_it_starts_afresh(cli):
    assert calls(cli, "if attempt == 1: die()", "--retries=1", *RESUME)[0] == ["1 None", "2 killed"]


def test_the_old_attempts_processes_and_ports_are_gone_first(cli):
    code = """
import socket
server = socket.create_server(("127.0.0.1", int(open("port").read()) if attempt > 1 else 0))
if attempt == 1:
    open("port", "w").write(str(server.getsockname()[1]))
    time.sleep(999) if os.fork() == 0 else die()
"""
    made, done = calls(cli, code, "--retries=1", "--keep-children")
    assert (len(made), done.returncode) == (2, 0)


@pytest.mark.slow
def test_a_hang_is_retried(cli):
    made, done = calls(cli, "time.sleep(999 * (attempt == 1))", "--retries=1", "--hang-after=1s", "--on-hang=stop")
    assert (made, done.returncode) == (["1 None", "2 hang"], 0)


@pytest.mark.slow
def test_a_stop_during_the_back_off_ends_the_run(cli):
    run = cli.start("run", "--retries=5", "--backoff=1h", "--", *script(HEAD + "die()"))
    wait_until(lambda: "restarting in 1 h" in run.stderr.readline())
    run.terminate()
    run.communicate()
    assert (run.returncode, cli.last()["state"], cli.last()["attempts"]) == (143, "stopped", 1)


@pytest.mark.slow
def test_the_time_limit_spans_attempts(cli):
    done = cli("run", "--retries=5", "--backoff=1h", "--timeout=3", "--", *script(HEAD + "die()"))
    assert (done.returncode, cli.last()["cause"]) == (124, "time_limit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--retry-on=netwrok"], "did you mean network"),
        (["--retries=-1"], "whole number"),
        (["--resume-args={checkpoint}"], "--checkpoint GLOB"),
        (["--resume-args='open"], "No closing quotation"),
        (["--retry-on=hang", "--no-retry-on=hang"], "in both"),
        (["--hang-after=soon"], "auto, off or a duration"),
        (["--on-hang=kill"], "warn, stop"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(cli, options, message):
    done = cli("run", *options, "--", "touch", "started")
    assert done.returncode == 125 and message in done.stderr and not Path("started").exists()


@pytest.mark.slow
def test_a_ddp_job_killed_twice_ends_with_the_same_weights():
    assert benchmark.kills_trial(2, seed=1) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "python t.py | tee log",
        "python t.py && rm -f x",
        "python t.py # go",
        "python t.py &",
        "a\nb",
        "(a)",
        "srun sh -c x",
    ],
)
@pytest.mark.parametrize("verb", ["run", "submit"])
def test_resume_args_never_go_to_another_command_of_a_script(cli, verb, text):
    done = cli(verb, "--retries=1", *RESUME, "--", "bash", "-c", text)
    assert done.returncode in (2, 125) and 'write "$@"' in done.stderr and cli.json("ls") == []


@pytest.mark.parametrize("text", ["cd . && export A='|'; {} > log 2>&1", 'set -o pipefail; {} "$@" | tee log'])
def test_resume_args_reach_the_job_of_a_longer_script(cli, text):
    job = script(HEAD + "if attempt == 1: open('a.pt', 'w').write('x'); die()")
    cli("run", "--retries=1", "--backoff=0", *RESUME, "--", "bash", "-c", text.format(" ".join(job)))
    assert Path("calls").read_text().splitlines()[1] == "2 killed --resume a.pt"


@pytest.mark.parametrize(
    "newest_first",
    [
        ["step-1000.pt", "step-900.pt", "step-20.pt"],
        ["checkpoint-1000/model.bin", "checkpoint-500/model.bin"],
        ["epoch=2-step=10-val_loss=0.1.ckpt", "epoch=1-step=90-val_loss=0.9.ckpt"],
        ["run1/iter_0000200", "run7/iter_0000030"],
        ["llama3-global_step2k.pt", "llama3-global_step500.pt"],
        ["100.pt", "99.pt"],
    ],
)
def test_checkpoints_are_ordered_by_step_whatever_their_times(newest_first):
    checkpoints = Checkpoints("out/**/*[0-9tn]")
    for moment, name in enumerate(newest_first, 1):
        (path := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
        os.utime(path, (moment, moment))
    checkpoints.rescan(trained=True)
    files = [path for path in checkpoints.usable() if os.path.isfile(path)]
    assert files == [f"out/{name}" for name in newest_first]


def test_a_checkpoint_without_a_step_finds_its_place_by_time():
    checkpoints = Checkpoints("*.pt")
    for moment, name in enumerate(["resnet50.pt", "step-9.pt", "step-5.pt", "last.pt"], 1):
        Path(name).write_text("x")
        os.utime(name, (moment, moment))
    checkpoints.rescan(trained=True)
    assert checkpoints.usable() == ["last.pt", "step-9.pt", "step-5.pt", "resnet50.pt"]


def test_nodes_choose_a_step_that_all_of_them_have():
    own_disks = [["a/step-3.pt", "a/step-2.pt", "a/step-1.pt"], ["b/step-2.pt", "b/step-1.pt"], []]
    assert newest_in_common(own_disks, set()) == "a/step-2.pt"
    assert newest_in_common(own_disks, {"b/step-2.pt"}) == "a/step-1.pt"


@pytest.mark.slow
def test_a_script_that_drops_the_resume_args_is_pointed_out(cli):
    for text, is_warned in [("true", True), ('true "$@"', False)]:
        Path("job.sh").write_text(text)
        assert ('write "$@"' in cli("run", "--retries=1", *RESUME, "--", "sh", "job.sh").stderr) == is_warned


def test_a_stop_while_leftovers_are_being_ended_prevents_the_restart(cli):
    code = """
import signal
signal.signal(signal.SIGTERM, lambda *_: print("asked", flush=True))
if os.fork(): die()
while not os.path.exists("go"): time.sleep(0.02)
"""
    run = cli.start("run", "--retries=1", "--backoff=0", "--", *script(HEAD + code))
    assert run.stdout.readline() == "asked\n"
    run.terminate()
    Path("go").touch()
    assert (run.wait(), len(Path("calls").read_text().splitlines())) == (143, 1)
