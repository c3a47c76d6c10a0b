"""Several supervisors, one run."""

import json
import os
import socket
import subprocess
from pathlib import Path

import nodes as benchmark
import psutil
import pytest
from harness import kill_tree, wait_until
from support import script

from trainsitter.model.job_snapshot import JobSnapshot, ProcessSnapshot
from trainsitter.model.run import Placement
from trainsitter.store.buckets import Folder
from trainsitter.supervise.nodes.coordinator import join_run

HEAD = """
import os, sys, time
rank = int(os.environ["RANK"])
def barrier():
    while not os.path.exists("go"): time.sleep(0.05)
def lose_peer():
    barrier()
    raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1")
print(f"step 7 loss 0.5\\nready {rank}")
"""


def start(cli, web, code, count=2, options=(), environments=None):
    job, nodes = script(HEAD + code), []
    for node in range(count):
        place = {
            "SLURM_JOB_ID": "9",
            "SLURM_STEP_ID": "0",
            "SLURM_NTASKS": str(count),
            "SLURM_PROCID": str(node),
            "SLURMD_NODENAME": f"n{node}",
        }
        environment = os.environ | place | (environments[node] if environments else {})
        nodes.append(
            cli.start(
                "run",
                f"--notify={web.url}",
                f"--verdict={node}.json",
                *options,
                "--",
                "env",
                f"RANK={node}",
                f"WORLD_SIZE={count}",
                *job,
                env=environment,
            )
        )
    for node in nodes:
        wait_until(lambda node=node: "ready" in node.stdout.readline())
    return nodes


def finish(nodes):
    Path("go").touch()
    return [node.wait() for node in nodes]


def gist(verdict):
    culprit = verdict["culprit"] or {}
    return verdict["cause"], culprit.get("rank"), culprit.get("host")


@pytest.mark.slow
def test_the_culprit_is_found_though_its_victims_fail_first(cli, web):
    nodes = start(cli, web, "if rank != 1: lose_peer()\nbarrier(); time.sleep(1); {}['label']", 3, ["--retries=2"])
    assert [run["state"] for run in cli.json("ls")] == ["running"]
    assert finish(nodes) == [1, 1, 1]
    (run,), (told,) = cli.json("ls"), web.bodies
    assert gist(run["verdict"]) == gist(told["verdict"]) == ("user_code", 1, "n1") and run["verdict"]["victims"] == [
        0,
        2,
    ]
    assert {json.loads(Path(f"{node}.json").read_text())["summary"] for node in range(3)} == {"KeyError on rank 1 (n1)"}
    assert (run["attempts"], run["step"], cli("logs").stdout.count("ready")) == (1, 7, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("barrier()", ("none", None, None)),
        ("barrier(); 1 / 0", ("user_code", None, None)),
        ("barrier() if rank else lose_peer()", ("desync", 1, "n1")),
    ],
)
def test_other_endings(cli, web, code, expected):
    finish(start(cli, web, code))
    assert [gist(body["verdict"]) for body in web.bodies] == [gist(cli.last()["verdict"])] == [expected]


@pytest.mark.slow
def test_a_node_that_finishes_early_leaves_the_telling_to_the_last(cli, web):
    first, last = start(cli, web, "if rank: barrier()")
    assert (first.wait(), cli.last()["state"], web.bodies) == (0, "running", [])
    finish([last])
    assert (cli.last()["state"], [body["event"] for body in web.bodies]) == ("succeeded", ["success"])


@pytest.mark.slow
def test_a_failure_is_told_while_the_other_nodes_still_wait(cli, web):
    waiting, failing = start(cli, web, "if rank: 1 / 0\nbarrier()")
    assert failing.wait() == 1 and [gist(body["verdict"]) for body in web.bodies] == [("user_code", 1, "n1")]
    finish([waiting])
    assert len(web.bodies) == 1 and cli.last()["state"] == "failed"


@pytest.mark.slow
def test_when_node_0_is_gone_a_survivor_reports(cli, web):
    gone, *survivors = start(cli, web, "lose_peer()", 3)
    wait_until(lambda: json.loads(next(Path("home").rglob("seats/0")).read_text())["ranks"])
    kill_tree(gone.pid)
    finish(survivors)
    assert (
        [gist(body["verdict"]) for body in web.bodies] == [gist(cli.last()["verdict"])] == [("node_failure", 0, "n0")]
    )


@pytest.mark.slow
def test_if_the_sender_dies_another_node_repeats_the_message(cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        web = type("Hook", (), {"url": f"http://127.0.0.1:{server.getsockname()[1]}"})
        nodes, keys = {node.pid for node in start(cli, web, "barrier(); 1 / 0")}, []
        Path("go").touch()
        for _ in range(2):
            connection, client = server.accept()
            keys += [row for row in connection.recv(1000).split(b"\r\n") if row.startswith(b"Idempotency-Key")]
            (sender,) = nodes & {each.pid for each in psutil.net_connections() if each.laddr == client}
            kill_tree(sender)
    assert len(keys) == 2 and keys[0] == keys[1]


@pytest.mark.slow
def test_a_hang_is_judged_across_nodes_and_only_when_all_stand_still(cli, web):
    code = """
def a(): sum(x for x in range(999))
if rank == 0: barrier()
while not os.path.exists("stall"):
    a()
    a()
time.sleep(999)
"""
    nodes = start(cli, web, code, options=["--hang-after=2s", "--on-hang=stop"])
    wait_until(lambda: list(Path("home").rglob("still/0.*")))
    assert "rank 0 waits at job.py" in cli("stacks").stdout
    with pytest.raises(subprocess.TimeoutExpired):
        nodes[0].wait(3)
    Path("stall").touch()
    assert [node.wait() for node in nodes] == [124, 124]
    assert [gist(body["verdict"]) for body in web.bodies if body["verdict"]] == [("hang", 1, "n1")]


def test_a_node_that_stalls_while_the_stalls_are_listed_is_not_left_out(tmp_path, monkeypatch):
    places = [Placement(platform="", node=node, nodes=2) for node in (0, 1)]
    first, second = (join_run([Folder(tmp_path)], place, "run", f"n{place.node}").attempt for place in places)
    list_names = first.files.names_in

    def stall(rank):
        process = ProcessSnapshot(pid=9, parent=1, host=f"n{rank}", name="python", role="main", rank=rank, state="S")
        return JobSnapshot(time=1, processes=[process])

    def list_and_let_the_second_stall(folder):
        names = list_names(folder)
        second.stalls.share(stall(1))
        return names

    monkeypatch.setattr(first.files, "names_in", list_and_let_the_second_stall)
    whole = wait_until(lambda: first.stalls.share(stall(0)))
    assert [process.rank for process in whole.processes] == [0, 1]


@pytest.mark.slow
def test_cancel_reaches_every_node(cli, web):
    nodes = start(cli, web, "barrier()")
    wait_until(lambda: len(list(Path("home").rglob("run.json"))) == 3)
    cli("cancel", "last")
    assert [node.wait() for node in nodes] == [143, 143] and [body["event"] for body in web.bodies] == ["stop"]


@pytest.mark.slow
def test_nodes_with_homes_of_their_own_meet_in_the_mirror(cli, web, minio):
    homes = [{"TRAINSITTER_HOME": f"home{node}"} for node in range(2)]
    finish(
        start(
            cli,
            web,
            "barrier() if rank else lose_peer()\n1 / 0",
            options=["--mirror=s3://bkt/runs"],
            environments=homes,
        )
    )
    assert (
        [gist(body["verdict"]) for body in web.bodies]
        == [gist(cli.json("show", "s3://bkt/runs")["verdict"])]
        == [("user_code", 1, "n1")]
    )
    assert "ZeroDivisionError" in cli("logs", "s3://bkt/runs", "--node=1").stdout


@pytest.mark.slow
def test_nodes_that_share_nothing_call_nobody_lost(cli, web):
    homes = [{"TRAINSITTER_HOME": f"home{node}"} for node in range(3)]
    finish(start(cli, web, "barrier() if rank == 2 else lose_peer()\n1 / 0", 3, environments=homes))
    assert sorted(body["verdict"]["cause"] for body in web.bodies) == ["network", "user_code"]


@pytest.mark.slow
def test_a_run_id_joins_supervisors_and_its_reuse_is_a_new_run(cli):
    for _ in range(2):
        nodes = [cli.start("run", "--run-id=sft", "--nodes=2", "--", "sh", "-c", f"exit {code}") for code in (0, 3)]
        assert [node.wait() for node in nodes] == [0, 3]
    assert [(run["id"], run["verdict"]["exit_code"]) for run in cli.json("ls")] == [("sft-2", 3), ("sft", 3)]


@pytest.mark.parametrize("skew", [-5, 5])
def test_clocks_do_not_decide(skew):
    verdict = benchmark.trial(8, culprit=5, skew=skew)[0]
    assert (verdict.cause, verdict.culprit.rank, verdict.culprit.host, len(verdict.victims)) == (
        "gpu_oom",
        43,
        "node5",
        63,
    )


@pytest.mark.slow
def test_a_node_that_starts_late_is_waited_for(cli, web):
    options = ["--run-id=late", "--nodes=2", f"--notify={web.url}", "--"]
    early = cli.start("run", *options, "true")
    with pytest.raises(subprocess.TimeoutExpired):
        early.wait(8)
    assert (cli("run", *options, "false").returncode, early.wait()) == (1, 0)
    assert ([run["id"] for run in cli.json("ls")], [body["event"] for body in web.bodies]) == (["late"], ["failure"])


@pytest.mark.slow
def test_a_loss_that_the_job_does_not_notice_is_told(cli, web):
    gone, _ = start(cli, web, "barrier()")
    kill_tree(gone.pid)
    assert "node n0 seems to be lost" in wait_until(lambda: web.bodies)[0]["subject"]


@pytest.mark.slow
def test_a_slow_rank_on_one_node_is_found_from_the_steps_of_another(cli, web):
    code = """
def all_reduce():
    time.sleep(0.1)
def augment():
    time.sleep(0.1)
step = 7
while not os.path.exists("go"):
    all_reduce() if rank == 0 else augment()
    step += 1
    if rank == 0: print(f"step {step} loss 0.5")
"""
    nodes = start(cli, web, code)
    wait_until(lambda: cli.json("perf")["bottleneck"] == "rank", pause=2)
    assert finish(nodes) == [0, 0]
    run = cli.last()
    assert run["performance"]["summary"].startswith("Rank 1 (n1) holds the others up")
    assert run["goodput"]["seconds"]["useful"] > 5
