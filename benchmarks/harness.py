"""What the benchmarks share with each other and with the tests."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import psutil

JOBS = Path(__file__).with_name("jobs")
TRAINSITTER = os.environ.get("TRAINSITTER_BIN") or str(Path(sys.executable).with_name("trainsitter"))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
# Seconds after which a wait is taken to be stuck. On a busy machine, starting Ray or Lightning alone can take a minute.
TIME_LIMIT = 240
_RESERVED_PORTS = []


def wait_until(condition, timeout=TIME_LIMIT, pause=None):
    """Without `pause`, a costly condition is checked less often, which leaves the CPU to what is waited for."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert began < deadline, "the condition never came true"
        time.sleep(pause or min(0.02 + 2 * (time.monotonic() - began), 1))


def build_library(source, target):
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-o", target, Path(__file__).parent / source], check=True)
    return target


def free_port():
    """A port that the kernel will give to nobody else. A server that sets SO_REUSEADDR may listen on it."""
    _RESERVED_PORTS.append(reserved := socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved.getsockname()[1]


def signal_each(processes, number):
    """Helpers such as git come and go, so one that has ended since it was listed is passed over."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def suspend_tree(pid):
    """Stops a process and all below it, each before its children are listed, and gives them with the deepest first."""
    with suppress(psutil.NoSuchProcess):
        (process := psutil.Process(pid)).suspend()
        return [*chain.from_iterable(suspend_tree(child.pid) for child in process.children()), process]
    return []


def kill_tree(pid):
    """Kills a process and all below it as a power cut would: none of them sees another die."""
    signal_each(suspend_tree(pid), signal.SIGKILL)


def torchrun(ranks, *arguments):
    launcher = str(Path(sys.executable).with_name("torchrun"))
    return [
        launcher,
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        *map(str, arguments),
    ]


@contextmanager
def slurm_cluster(nodes):
    """The tests' cluster on loopback, if any `nodes` are asked for. It tracks processes by cgroup where it can."""
    if not nodes:
        yield
        return
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from cluster import Slurm, freezer_cgroup

    with tempfile.TemporaryDirectory() as folder, freezer_cgroup() as freezer:
        cluster = Slurm(folder, freezer)
        os.environ["SLURM_CONF"] = str(cluster.conf)
        try:
            yield
        finally:
            cluster.stop()


def srun(nodes, ranks, *arguments):
    """One Python for each rank, as a task of its own. Each says where it is."""
    options = [
        "--partition=all",
        f"--nodes={nodes}",
        f"--ntasks={ranks}",
        "--kill-on-bad-exit",
    ]
    task = 'echo "task $SLURM_PROCID is on $SLURMD_NODENAME"; '
    task += f'RANK=$SLURM_PROCID WORLD_SIZE={ranks} MASTER_PORT={free_port()} OMP_NUM_THREADS=1 exec "$@"'
    return ["srun", *options, "sh", "-c", task, "sh", sys.executable, *map(str, arguments)]


def is_on_its_node(verdict, output, rank):
    return f"task {rank} is on {(verdict['culprit'] or {}).get('host')}\n" in output


def marked_line(script, name):
    """The number of the line that ends in `# at: … NAME …`, if there is one."""
    for number, text in enumerate(script.read_text().splitlines(), 1):
        if (mark := re.search(r"  # at: (.*)$", text)) and name in mark[1].split():
            return number
    return None


def supervised(command, *options, timeout=200):
    """The finished process, and its verdict."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {"TRAINSITTER_HOME": folder} | os.environ | LOOPBACK
        arguments = [TRAINSITTER, "run", "--verdict", f"{folder}/verdict.json", *options, "--", *command]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=timeout)
        return done, json.loads(Path(folder, "verdict.json").read_text())


def diagnosed(log):
    """The verdict on a log's bytes. They go to standard input, since a file's name can hint at the cause."""
    done = subprocess.run([TRAINSITTER, "diagnose", "--json", "-"], input=log, capture_output=True, check=True)
    return json.loads(done.stdout)


def store_runs(count):
    """Copies of one real run's record."""
    subprocess.run([TRAINSITTER, "run", "--", "sh", "-c", "echo step 1 loss 2; exit 1"], capture_output=True)
    run = json.loads(subprocess.check_output([TRAINSITTER, "show", "--json"]))
    for number in range(count):
        (folder := Path(os.environ["TRAINSITTER_HOME"], "runs", f"r{number}")).mkdir()
        (folder / "run.json").write_text(json.dumps(run | {"id": folder.name}, indent=2))


def launcher_blames(output):
    """The rank under torchrun's "Root Cause"."""
    match = re.search(r"Root Cause.*?rank +: (\d+)", output, re.DOTALL)
    return int(match[1]) if match else None


@contextmanager
def memory_cgroup(limit):
    """A new memory cgroup below our own, or None where we may not make one."""
    rows = dict(row.split(":", 2)[1:] for row in Path("/proc/self/cgroup").read_text().splitlines())
    base, limit_file = (
        ("memory" + rows["memory"], "memory.limit_in_bytes") if "memory" in rows else (rows[""], "memory.max")
    )
    folder = Path("/sys/fs/cgroup", base.lstrip("/"), f"test-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir()
        with open(folder / limit_file, "r+") as file:
            file.write(str(limit))
    except OSError:
        usable = None
    else:
        usable = folder
    try:
        yield usable
    finally:
        deadline = time.monotonic() + 5
        while folder.exists() and time.monotonic() < deadline:
            try:
                folder.rmdir()
            except OSError:  # its last process is still being torn down
                time.sleep(0.05)


def print_table(headings, rows):
    for row in chain([headings, ["---"] * len(headings)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
