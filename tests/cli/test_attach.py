"""`stacks --pid` on real jobs that were started without trainsitter."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import TRAINSITTER, free_port, marked_line, wait_until
from support import need, script, wait_for_text

from trainsitter.process import read_permission
from trainsitter.process.attached import AttachedJob

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.getuid() != 0, reason="reading other processes may need root, and Linux"
)

GLOO = """
    import os, time, torch, torch.distributed as dist
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, index):
            if rank == 1 and os.path.exists("hang"):
                open("worker", "w").write(str(os.getpid()))
                time.sleep(999)  # at: stuck
            return index
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    batches = iter(torch.utils.data.DataLoader(Data(), num_workers=1))
    dist.barrier()
    open(f"rank{rank}", "w").write(str(os.getpid()))
    go = torch.zeros(1)
    while not go:
        time.sleep(0.3 if rank == 1 else 0)
        go += os.path.exists("hang")
        dist.all_reduce(go)
    for batch in batches:
        dist.all_reduce(batch)
"""
SLEEPS = """
    import os, sys, time
    open(sys.argv[1] + os.environ.get(sys.argv[2], ""), "w").write(str(os.getpid()))
    time.sleep(999)  # at: stuck
"""


def start(command, **options):
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)


def pid_in(file):
    return int(wait_for_text(file))


def ranks_found_from(pid):
    return {main.pid: main.rank for main in AttachedJob(pid).take(refresh=()).mains}


@pytest.mark.slow
def test_a_torchrun_job_moves_and_then_hangs_in_a_loader_worker(cli):
    job = script(GLOO)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    shell = start(["bash", "-c", shlex.join([*torchrun, f"--master-port={free_port()}", job[1]]) + "; true"])
    ranks = {pid_in(f"rank{rank}"): rank for rank in range(3)}
    # Nearly every sample of this silent job looks as if rank 1 were stuck.
    verdict = cli.json("stacks", "--pid", shell.pid, "--watch=3s")["verdict"]
    assert (verdict["cause"], verdict["culprits"]) == ("none", [])

    Path("hang").touch()
    worker = pid_in("worker")
    for pid in (shell.pid, psutil.Process(min(ranks)).ppid(), max(ranks), worker):
        assert ranks_found_from(pid) == ranks
    found = wait_until(
        lambda: (now := cli.json("stacks", "--pid", worker, "--watch=2s"))["verdict"]["cause"] == "hang" and now
    )
    assert [group["ranks"] for group in found["groups"][:2]] == [[1], [0, 2]]
    verdict = found["verdict"]
    assert ([each["rank"] for each in verdict["culprits"]], verdict["victims"]) == ([1], [0, 2])
    assert verdict["location"]["line"] == marked_line(Path("job.py"), "stuck")
    assert "DataLoader worker" in verdict["summary"] and shell.poll() is None


@pytest.mark.slow
def test_ranks_of_mp_spawn_are_read_from_its_argument():
    code = """
        import os, time, torch.multiprocessing as mp
        def work(index):
            if os.fork():
                open(f"rank{index}", "w").write(str(os.getpid()))
            time.sleep(999)
        mp.start_processes(work, nprocs=2, start_method="fork")
    """
    start(script(code))
    ranks = {pid_in(f"rank{rank}"): rank for rank in range(2)}
    assert ranks_found_from(max(ranks)) == ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "world"),
    [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")],
)
def test_a_rank_leads_to_its_peers_and_to_nothing_else_of_the_shell(cli, rank, world):
    python = shlex.join(script(SLEEPS))
    lines = [
        f"{rank}={number} {world}=2 MASTER_PORT={port} sh -c '{python} {name} {rank}; true' &"
        for name, port in (("ours", 1), ("other", 2))
        for number in range(2)
    ]
    shell = start(["bash", "-c", "\n".join([*lines, f"{python} alone NONE &", "wait"])])
    ours = {pid_in(f"ours{number}"): number for number in range(2)}
    alone, _, _ = map(pid_in, ["alone", "other0", "other1"])
    assert ranks_found_from(min(ours)) == ours
    assert [process.pid for process in AttachedJob(alone).take().processes] == [alone]
    refused = cli("stacks", "--pid", shell.pid)
    assert refused.returncode == 2 and "has started 2 jobs" in refused.stderr


def test_a_rank_that_the_whole_shell_inherited_joins_no_jobs():
    python = shlex.join(script(SLEEPS))
    start(["bash", "-c", f"{python} a NONE & {python} b NONE & wait"], env=os.environ | {"RANK": "0"})
    first, _ = pid_in("a"), pid_in("b")
    assert ranks_found_from(first) == {first: 0}


def test_a_first_rank_that_starts_the_others_is_a_rank():
    script(SLEEPS, "peer.py")
    code = """
        import os, subprocess, sys, time
        os.environ.update(NODE_RANK="1", WORLD_SIZE="4", LOCAL_RANK="0")
        subprocess.Popen([sys.executable, "peer.py", "tracker", "NONE"])
        subprocess.Popen([sys.executable, "peer.py", "rank", "LOCAL_RANK"], env=os.environ | {"LOCAL_RANK": "1"})
        time.sleep(999)
    """
    first = start(script(code))
    second, _ = pid_in("rank1"), pid_in("tracker")
    assert ranks_found_from(second) == ranks_found_from(first.pid) == {first.pid: 2, second: 3}


@pytest.mark.slow
def test_srun_leads_to_its_own_tasks(slurm):
    job = script(SLEEPS)
    srun, _ = (start(["srun", "-N1", "-n2", *job, name, "SLURM_PROCID"]) for name in ("ours", "other"))
    ours = {pid_in(f"ours{number}"): number for number in range(2)}
    pid_in("other1")
    assert ranks_found_from(srun.pid) == ranks_found_from(max(ours)) == ours


def test_a_silent_loop_on_one_line_is_moving(cli):
    code = """
        import os, time
        def train():
            open("pid", "w").write(str(os.getpid()))
            for step in range(10**6):
                time.sleep(0.3)
        train()
    """
    start(script(code))
    assert "No hang: the job is moving" in cli("stacks", "--pid", pid_in("pid"), "--watch=1s").stdout


@pytest.mark.slow
def test_a_parent_that_only_polls_its_working_child_is_moving(cli):
    script(
        "import os\nopen('pid', 'w').write('1')\nwhile True:\n    sum(range(9999))\n    sum(range(9999))\n", "child.py"
    )
    code = """
        import subprocess, sys, time
        child = subprocess.Popen([sys.executable, "child.py"])
        while child.poll() is None:
            time.sleep(999)
    """
    parent = start(script(code))
    pid_in("pid")
    assert cli.json("stacks", "--pid", parent.pid)["verdict"]["cause"] == "none"


@pytest.mark.slow
def test_a_rank_that_waits_for_another_host_is_not_called_hung(cli):
    code = SLEEPS.replace("time.sleep(999)", "def all_reduce(): time.sleep(999)\n    all_reduce()")
    start([*script(code), "pid", "NONE"], env=os.environ | {"RANK": "1", "WORLD_SIZE": "2"})
    verdict = cli.json("stacks", "--pid", pid_in("pid"), "--watch=1s")["verdict"]
    assert verdict["cause"] == "unknown" and "Only 1 of 2 ranks" in verdict["warnings"][0]


@pytest.mark.slow
def test_a_stuck_job_is_placed_with_its_secrets_masked_and_is_never_woken(cli):
    secret = "hf_" + "aB3d" * 9
    start([*script(SLEEPS.replace("999)", f"999 or '{secret}')")), "pid", "NONE"])
    job = psutil.Process(pid_in("pid"))
    wait_until(lambda: job.status() == psutil.STATUS_SLEEPING)
    switches = job.num_ctx_switches()  # a stop, an attach or a signal would add to these
    shown = cli("stacks", "--pid", job.pid, "--watch=1s").stdout
    assert "Verdict (likely): hang" in shown and f"job.py:{marked_line(Path('job.py'), 'stuck')}" in shown
    assert "time.sleep(999" in shown and secret not in shown
    for number in (signal.SIGINT, signal.SIGKILL):
        watcher = cli.start("stacks", "--pid", job.pid, "--watch=1h")
        wait_until(psutil.Process(watcher.pid).children)
        os.killpg(watcher.pid, number)
        assert "Traceback" not in watcher.communicate()[1]
    assert job.num_ctx_switches() == switches


@pytest.mark.slow
def test_bad_input_is_explained(cli):
    ended, sleep = start(["true"]), start(["sleep", "999"])
    ended.wait()
    for arguments, words in [
        ([ended.pid], "no running process"),
        ([sleep.pid], "(sleep) is no Python job"),
        ([0], "--pid"),
        ([sleep.pid, "last"], "either RUN or --pid"),
        ([sleep.pid, "--watch=soon"], "--watch"),
    ]:
        done = cli("stacks", "--pid", *arguments)
        assert (done.returncode, done.stdout) == (2, "") and words in done.stderr


def test_a_missing_capability_is_named():
    need("setpriv")
    start([*script(SLEEPS), "pid", "NONE"])
    without = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    done = subprocess.run([*without, TRAINSITTER, "stacks", f"--pid={pid_in('pid')}"], capture_output=True, text=True)
    assert done.returncode == 2 and "--cap-add SYS_PTRACE" in done.stderr


@pytest.mark.parametrize(
    ("scope", "owner", "capable", "words"),
    [
        (1, 1000, False, "sysctl kernel.yama.ptrace_scope=0"),
        (2, 1000, False, "sudo"),
        (3, 1000, True, "reboot"),
        (0, 1001, False, "another user (uid 1001)"),
        (1, 1000, True, "AppArmor"),
    ],
)
def test_each_refusal_has_its_remedy(scope, owner, capable, words):
    assert words in read_permission.explain(7, scope=scope, owner=owner, user=1000, capable=capable)
