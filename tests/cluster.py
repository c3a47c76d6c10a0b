"""A real Slurm cluster, on loopback."""

import os
import subprocess
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from harness import free_port, kill_tree, wait_until
from support import need

SLURM_CONF = """
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/{tracking}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/completed.txt
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=8
ReturnToService=2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=4000
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=4000
NodeName=n3 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[3]} CPUs=8 RealMemory=4000
PartitionName=low Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=graceful Nodes=n1,n2 PriorityTier=1 GraceTime=60 PreemptMode=CANCEL
PartitionName=high Nodes=n1,n2 PriorityTier=2 PreemptMode=OFF
PartitionName=all Nodes=ALL PriorityTier=1
"""
NODES = ("n1", "n2", "n3")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Slurm:
    """Two nodes, and a third in the partition `all`.

    With `freezer`, a cgroup of ours, it tracks processes by cgroup, as most clusters do.
    """

    def __init__(self, folder, freezer=None):
        if freezer is not None:
            Path(folder, "cgroup").mkdir()
            Path(folder, "cgroup/freezer").symlink_to(freezer)
            Path(folder, "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\n")
        self.conf = Path(folder, "slurm.conf")
        tracking, ports = "linuxproc" if freezer is None else "cgroup", [free_port() for _ in range(4)]
        self.conf.write_text(SLURM_CONF.format(folder=folder, ports=ports, tracking=tracking))
        for name in ("state", *NODES):
            Path(folder, name).mkdir()
        self("mungekey", "-c", "-k", f"{folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemons = [self._start("munged", "-F", "--force", "-S", f"{folder}/munge.sock", *files)]
        wait_until(Path(folder, "munge.sock").exists)
        self._daemons += [self._start("slurmctld", "-D"), *(self._start("slurmd", "-D", "-N", n) for n in NODES)]
        self.wait_until_idle()

    def _start(self, *command):
        return psutil.Popen(command, env=os.environ | {"SLURM_CONF": str(self.conf)}, **QUIET)

    def __call__(self, *command, **options):
        environment = os.environ | {"SLURM_CONF": str(self.conf)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, **options).stdout.strip()

    def wait_until_idle(self):
        wait_until(
            lambda: self("sinfo", "-h", "-p", "all", "-t", "idle", "-o", "%D") == "3" and not self("squeue", "-h")
        )

    def wait_for(self, job):
        wait_until(lambda: not self("squeue", "-h", "-j", job), pause=0.2)

    def submit(self, script, *options):
        return self("sbatch", "--parsable", "--open-mode=append", *options, input=f"#!/bin/sh\n{script}\n")

    def stop(self):
        for daemon in reversed(self._daemons):
            kill_tree(daemon.pid)
            daemon.wait()


@contextmanager
def freezer_cgroup():
    """A new freezer cgroup below our own, or None where this machine has no cgroup v1 or we may not make one."""
    own = dict(row.split(":", 2)[1:] for row in Path("/proc/self/cgroup").read_text().splitlines()).get("freezer")
    folder = Path("/sys/fs/cgroup/freezer", (own or "").lstrip("/"), f"test-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir()
    except OSError:
        yield None
        return
    try:
        yield folder
    finally:
        for parent, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):
                os.rmdir(parent)


def loopback_only():
    """The words that run a command in a network namespace with only loopback, for programs that listen everywhere."""
    # Without a second address, getaddrinfo takes the machine to have no IPv4.
    words = ["unshare", "--net", "sh", "-c", 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"', "sh"]
    need("unshare")
    need("ip")
    if subprocess.run([*words, "true"], **QUIET).returncode:
        pytest.skip("we may not make a network namespace")
    return words
