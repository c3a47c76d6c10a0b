"""`trainsitter run` in front of srun, mpirun and a Ray driver, on the real things."""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from cluster import loopback_only
from harness import JOBS, TIME_LIMIT, marked_line, torchrun, wait_until
from support import need, script

pytestmark = pytest.mark.slow
IF_STUCK = f"--timeout={TIME_LIMIT}"

JOB = """
import ctypes, os, signal, sys, time
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
fault, culprit = sys.argv[1], int(sys.argv[2])
def all_reduce():
    time.sleep(600)
def load():
    time.sleep(600)
for step in range(1, 6):
    time.sleep(0.1)
    if rank == 0:
        print(f"step {step} loss 0.5")
open(f"ready-{rank}", "w").close()
if fault == "none":
    sys.exit()
if rank != culprit:
    all_reduce()
while not os.path.exists("ready-0"):
    time.sleep(0.05)
if fault == "raise":
    {}["labels"]
if fault == "segfault":
    ctypes.string_at(0)
load()
"""


def job(fault, culprit=0):
    Path("job.py").write_text(JOB)
    return [sys.executable, "job.py", fault, str(culprit)]


def line_of(text):
    return next(number for number, line in enumerate(JOB.splitlines(), 1) if text in line)


def srun(nodes, tasks, *options):
    return ["srun", "-p", "all", f"-N{nodes}", f"--ntasks-per-node={tasks // nodes}", "--kill-on-bad-exit", *options]


def blamed(verdict):
    return verdict["cause"], verdict["culprit"]["rank"], verdict["culprit"]["host"], verdict["location"]["line"]


def agents():
    home = os.environ["TRAINSITTER_HOME"]
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if "agents.agent" in (words := str(each.info["cmdline"])) and home in words]


@pytest.mark.parametrize("options", [[], ["--export=NONE"]])
def test_an_exception_is_named_with_its_rank_and_node(cli, slurm, options):
    verdict = cli.verdict([*srun(3, 6, *options), *job("raise", 5)])
    assert blamed(verdict) == ("user_code", 5, "n3", line_of("labels"))
    assert (verdict["confidence"], verdict["warnings"]) == ("certain", [])
    wait_until(lambda: not agents())
    assert not list(Path("home").rglob("agents"))


def test_the_last_step_of_a_script_is_judged_where_the_site_exports_nothing(cli, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_EXPORT_ENV", "NONE")
    steps = [" ".join([*srun(2, 2), *job(fault, 1)]) for fault in ("none", "segfault")]
    verdict = cli.verdict(["sh", "-c", "; ".join(steps)])
    assert blamed(verdict) == ("native_crash", 1, "n2", line_of("string_at"))


def test_a_task_that_fails_before_its_agent_is_up(cli, slurm):
    code = "import os\nif os.environ['SLURM_PROCID'] == '1':\n    import no_such_module\n"
    verdict = cli.verdict([*srun(2, 2), *script(code)])
    assert blamed(verdict) == ("dependency", 1, "n2", 3)


def test_a_hang_is_placed_and_stopped(cli, slurm):
    verdict = cli.verdict([*srun(2, 4), *job("hang", 2)], "--hang-after=2s", "--on-hang=stop", IF_STUCK)
    assert blamed(verdict) == ("hang", 2, "n2", line_of("def load") + 1)
    assert verdict["exit_code"] == 124


def test_stacks_show_every_rank_and_files_are_one_a_node(cli, slurm):
    run = cli.start("run", "--", *srun(2, 6), *job("hang", 4))
    wait_until(lambda: len(list(Path().glob("ready-*"))) == 6 and len(list(Path("home").rglob("*.node"))) == 2)
    assert [group["ranks"] for group in cli.json("stacks")["groups"]] == [[4], [0, 1, 2, 3, 5]]
    assert len(list(Path("home").rglob("agents/*"))) == 3
    run.kill()
    run.communicate()
    wait_until(lambda: not agents())


def test_progress_and_should_stop_reach_across(cli, slurm):
    code = """
        import time, trainsitter
        while not trainsitter.should_stop():
            trainsitter.progress(step=1, loss=2.0)
            time.sleep(0.1)
        trainsitter.progress(step=7, loss=0.25)
    """
    run = cli.start("run", "--", *srun(1, 1), *script(code))
    wait_until(lambda: any(json.loads(file.read_text()).get("step") for file in Path("home").rglob("run.json")))
    cli("cancel", "last")
    run.communicate()
    assert (cli.last()["step"], cli.last()["metrics"]["loss"]) == (7, 0.25)


def test_a_node_without_the_folder_is_named_once(cli, slurm):
    hide = '[ $SLURMD_NODENAME = n2 ] && TRAINSITTER_PROBE_SHARED=$PWD/not/shared/here; exec "$@"'
    done = cli("run", "--", *srun(2, 4, "-l"), "sh", "-c", hide, "sh", *job("raise", 3))
    assert done.stderr.count("warning: no probe has reported from n2") == 1
    assert "shared file system" in done.stderr
    verdict = cli.last()["verdict"]
    assert (verdict["exception"]["type"], verdict["culprit"]["rank"]) == ("KeyError", 3)


def test_a_failing_card_on_another_node(cli, slurm, gpus):
    code = """
        import os, pathlib, time
        if os.environ["SLURMD_NODENAME"] == "n2":
            state = pathlib.Path(os.environ["NVML_STATE"])
            (state / "0.pid").write_text(str(os.getpid()))
            (state / "draft").write_text("79")
            (state / "draft").rename(state / "0.xid")
            time.sleep(600)
        while not os.path.exists("warned"):
            time.sleep(0.1)
        raise RuntimeError("NCCL error: remote process exited or there was a network error")
    """
    Path("n2").mkdir()
    own_cards = '[ $SLURMD_NODENAME = n2 ] && NVML_STATE=$PWD/n2; exec "$@"'
    run = cli.start("run", IF_STUCK, "--", *srun(2, 2), "sh", "-c", own_cards, "sh", *script(code))
    assert any("n2: GPU 0 reported Xid 79" in line for line in run.stderr)
    Path("warned").touch()
    run.communicate()
    verdict = cli.last()["verdict"]
    assert (verdict["cause"], verdict["culprit"]["host"], verdict["retry"]) == ("gpu_hardware", "n2", "elsewhere")
    (fault,) = json.loads(cli("check", "--json").stdout)["history"]
    assert fault["node"] == "n2" and fault["card"].startswith("GPU-")


@pytest.mark.exhaustive
def test_perf_names_the_slow_rank(cli, slurm):
    code = """
        import os, time
        rank = int(os.environ["SLURM_PROCID"])
        def augment(seconds):
            time.sleep(seconds)
        def all_reduce(seconds):
            time.sleep(seconds)
        for step in range(1, 70):
            augment(0.18 if rank == 3 else 0.04)
            all_reduce(0.02 if rank == 3 else 0.16)
            if rank == 0:
                print(f"step {step} loss 0.5")
    """
    cli("run", "--", *srun(2, 4), *script(code))
    found = cli.json("perf")
    assert (found["bottleneck"], found["rank"], found["location"]["function"]) == ("rank", 3, "augment")


@pytest.mark.exhaustive
def test_a_worker_of_torchrun_under_srun(cli, slurm):
    launcher, *arguments = torchrun(1, JOBS / "ddp.py", "--fault=exception", "--rank=1")
    task = ["sh", "-c", f'exec {launcher} --nnodes=2 --node-rank=$SLURM_PROCID "$@"', "sh", *arguments]
    verdict = cli.verdict([*srun(2, 2), *task])
    assert blamed(verdict) == ("user_code", 1, "n2", marked_line(JOBS / "ddp.py", "exception"))
    assert (verdict["victims"], verdict["warnings"]) == ([0], [])


@pytest.fixture
def mpirun(monkeypatch):
    """Two ranks here, and two on a host that a stand-in for ssh reaches with an empty environment."""
    need("mpirun")
    allowed = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    for name, value in allowed.items():
        monkeypatch.setenv(name, value)
    Path("remote-shell").write_text(
        '#!/bin/sh\nshift\nexec env -i PATH="$PATH" STARTED_BY_TEST="$STARTED_BY_TEST" '
        'unshare --uts sh -c "hostname second; $*"\n'
    )
    Path("remote-shell").chmod(0o755)
    settings = {
        "plm_rsh_agent": os.path.abspath("remote-shell"),
        "oob_tcp_if_include": "lo",
        "if_base_do_not_resolve": "1",
    }
    options = [word for name, value in settings.items() for word in ("--mca", name, value)]
    return [
        *loopback_only(),
        "mpirun",
        *options,
        "--bind-to",
        "none",
        "-x",
        "HOME",
        "-H",
        "localhost:2,127.0.0.3:2",
        "-n",
        "4",
    ]


def test_an_exception_on_mpirun_s_second_host(cli, mpirun):
    verdict = cli.verdict([*mpirun, *job("raise", 3)])
    assert blamed(verdict) == ("user_code", 3, "second", line_of("labels"))


@pytest.mark.exhaustive
def test_a_hang_under_mpirun_compares_both_hosts(cli, mpirun):
    verdict = cli.verdict([*mpirun, *job("hang", 2)], "--hang-after=2s", "--on-hang=stop", IF_STUCK)
    assert blamed(verdict) == ("hang", 2, "second", line_of("def load") + 1)
    assert verdict["victims"] == [0, 1, 3]
    wait_until(lambda: not agents())


DRIVER = """
import os, signal, sys, time, ray
ray.init(num_cpus=0, include_dashboard=False, object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
@ray.remote(num_cpus=0)
class Trainer:
    def step(self, step):
        time.sleep(0.1)
        if step == 1:
            raise OSError("the driver gets over this one")
        if step == 9 and os.environ["RANK"] == "1":
            if FAULT == "raise":
                {}["labels"]
            if FAULT == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
FAULT = sys.argv[1]
trainers = [Trainer.options(runtime_env={"env_vars": {"RANK": str(rank), "WORLD_SIZE": "2"}}).remote() for rank in (0, 1)]
for step in range(1, 12):
    try:
        ray.get([each.step.remote(step) for each in trainers])
    except OSError:
        pass
    print(f"step {step} loss 0.5")
"""


@pytest.mark.parametrize(
    ("fault", "cause", "text"),
    [
        ("raise", "user_code", "labels"),
        pytest.param("hang", "hang", "sleep(600)", marks=pytest.mark.exhaustive),
        pytest.param("kill", "killed", None, marks=pytest.mark.exhaustive),
    ],
)
def test_a_ray_worker_is_named_by_actor_and_rank(cli, monkeypatch, fault, cause, text):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file, Ray asks the clouds' metadata addresses where it is, even with its usage reports off.
    Path("ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", os.getcwd())
    Path("driver.py").write_text(DRIVER)
    # A short --hang-after would also bound Ray's start, which can stand still for ten seconds on a busy machine.
    options = ["--on-hang=stop"] if fault == "hang" else []
    with tempfile.TemporaryDirectory() as folder:  # the paths of its sockets must be short
        monkeypatch.setenv("RAY_TMPDIR", folder)
        verdict = cli.verdict([*loopback_only(), sys.executable, "driver.py", fault], *options, IF_STUCK)
    assert (verdict["cause"], (verdict["culprit"] or {}).get("rank")) == (cause, 1), verdict
    assert "actor Trainer" in verdict["summary"]
    assert text is None or text in DRIVER.splitlines()[verdict["location"]["line"] - 1]
