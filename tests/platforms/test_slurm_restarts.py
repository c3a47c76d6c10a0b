"""Restarts inside one allocation of a real Slurm, and requeues where that cannot help."""

import shlex
import sys
from pathlib import Path

import pytest
from cluster import loopback_only
from harness import JOBS, TRAINSITTER, kill_tree, wait_until
from restarts import RESUME, starts
from support import children_of

from trainsitter.platforms.slurm_steps import _with_new_addresses, _without

pytestmark = pytest.mark.slow
RUN = f"{TRAINSITTER} run --backoff=0 {shlex.join(RESUME)}"
JOB = f"{sys.executable} {JOBS}/lockstep.py"
THREE_NODES = ("-N3", "--partition=all")


def finish(slurm, job):
    slurm.wait_for(job)
    assert not Path("overlaps").exists()
    return Path(f"slurm-{job}.out").read_text()


def finish_after_requeue(slurm, job):
    return finish(slurm, job) + slurm("scontrol", "show", "job", job)


def nodes_of(attempt):
    return [each.node for each in starts() if each.attempt == attempt]


@pytest.mark.parametrize(
    "layout", ["exec {run} -- srun {job}", pytest.param("srun -K {run} -- {job}", marks=pytest.mark.exhaustive)]
)
def test_a_killed_rank_is_restarted_in_the_same_allocation(cli, slurm, layout):
    line = layout.format(run=f"{RUN} --retries=2 --requeue", job=f"{JOB} --fault=1:1:3:kill")
    output = finish(slurm, job := slurm.submit(line, "-N2"))
    assert [each.resume for each in starts()] == ["None", "None", "step-2.pt", "step-2.pt"], output
    assert "Restarts=0" in slurm("scontrol", "show", "job", job)
    assert [(run["state"], run["attempts"]) for run in cli.json("ls")] == [("succeeded", 2)]


@pytest.mark.parametrize("command", ["srun -N2 {job}", "sh job.sh"])
def test_the_next_step_leaves_out_the_bad_node_though_it_was_the_master(cli, slurm, command):
    train = f"{JOB} --fault=*:n1:3:ecc"
    Path("job.sh").write_text(f'srun -N $((SLURM_NNODES - 1)) {train} "$@"\n')
    line = f"MASTER_ADDR=n1 exec {RUN} --retries=2 -- {command.format(job=train)}"
    output = finish(slurm, slurm.submit(line, *THREE_NODES))
    assert (nodes_of(1), nodes_of(2), cli.last()["state"]) == (["n1", "n2"], ["n2", "n3"], "succeeded"), output
    assert (starts()[-1].master, starts()[-1].resume) == ("n2", "step-2.pt") and "without node n1" in output


def test_a_failing_card_on_one_of_three_nodes(cli, slurm, gpus):
    Path("nvml-n2").mkdir()
    Path("node.sh").write_text(
        f'[ $SLURMD_NODENAME != n2 ] || export NVML_STATE=$PWD/nvml-n2\nexec {JOB} --fault=*:n2:3:card "$@"\n'
    )
    output = finish(slurm, slurm.submit(f"exec {RUN} --retries=2 -- srun -N2 sh node.sh", *THREE_NODES))
    assert (nodes_of(1), nodes_of(2), cli.last()["state"]) == (["n1", "n2"], ["n1", "n3"], "succeeded"), output
    assert [past["cause"] for past in cli.last()["history"]] == ["gpu_hardware"]


@pytest.mark.exhaustive
def test_a_node_that_dies_under_no_kill_is_replaced(cli, slurm):
    job = slurm.submit(f"exec {RUN} --retries=2 -- srun -N2 {JOB} --fault=1:1:3:hang", *THREE_NODES, "--no-kill")
    wait_until(Path("faults").exists)
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    output = finish(slurm, job)
    assert (nodes_of(2), cli.last()["state"]) == (["n1", "n3"], "succeeded"), output


@pytest.mark.exhaustive
def test_a_step_that_outlives_its_srun_is_ended_first(cli, slurm):
    job = slurm.submit(f"echo $$ > pid; exec {RUN} --retries=2 -- srun {JOB} --fault=1:1:3:hang", "-N2")
    wait_until(Path("faults").exists)
    supervisor = int(Path("pid").read_text())
    (srun,) = [child["pid"] for child in children_of(supervisor) if child["name"] == "srun"]
    kill_tree(srun)
    output = finish(slurm, job)
    assert (nodes_of(2), cli.last()["state"]) == (["n1", "n2"], "succeeded"), output


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout", ["exec {run} --retries=3 -- srun {job}", "srun {run} --retries=3 -- {job}", "exec {run} -- srun -K {job}"]
)
def test_without_a_spare_it_requeues_and_then_falls_back_from_a_corrupt_checkpoint(cli, slurm, layout):
    line = layout.format(run=f"{RUN} --requeue", job=f"{JOB} --fault=1:n1:3:ecc")
    line = f'[ -z "$SLURM_RESTART_COUNT" ] || echo > step-9.pt\n{line}'
    output = finish_after_requeue(slurm, slurm.submit(line, "-N2", "--partition=all"))
    assert [nodes_of(1), nodes_of(3)] == [["n1", "n2"], ["n2", "n3"]], output
    assert {each.attempt: each.resume for each in starts()} == {1: "None", 2: "step-9.pt", 3: "step-2.pt"}
    assert [(run["cause"], run["attempts"]) for run in cli.json("ls")] == [("none", 3), ("gpu_hardware", 1)]


def test_mpirun_is_restarted(cli):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-np", "2"]
    done = cli("run", "--retries=1", *RESUME, "--", *loopback_only(), *mpirun, *JOB.split(), "--fault=1:1:3:kill")
    assert done.returncode == 0 and [each.resume for each in starts()][2:] == ["step-2.pt"] * 2


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--rdzv-endpoint=n1:29500", "--rdzv-endpoint=n2:29500"),
        ("torchrun --master_addr 10.0.0.1 x", "torchrun --master_addr 10.0.0.2 x"),
        ("--dist-url\0tcp://n1.lab:1", "--dist-url\0tcp://n2.lab:1"),
        ("MASTER_ADDR=n10", None),
        ("MASTER_ADDR=10.0.0.12", None),
        ("REDIS=n1:6379", None),
    ],
)
def test_only_the_rendezvous_address_moves(before, after):
    assert _with_new_addresses(before, {"n1": "n2", "10.0.0.1": "10.0.0.2"}) == (after or before)


def test_counts_by_node_lose_the_bad_node():
    assert _without("8(x2),4", ["a", "b", "c"], {"b"}) == "8,4"
