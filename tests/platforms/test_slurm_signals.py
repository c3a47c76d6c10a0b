"""The job keeps what Slurm gives it. Real Slurm tracks by cgroup here, so it signals only the processes that it started."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from cluster import Slurm, freezer_cgroup
from harness import TRAINSITTER, wait_until
from support import SAVES, is_gone, need, script, wait_for_text

RUN = f"{TRAINSITTER} run --notify me@lab.example"


@pytest.fixture(scope="module")
def cgroup_cluster():
    need("slurmctld")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, freezer_cgroup() as freezer:
        if freezer is None:
            pytest.skip("no freezer cgroup can be made here")
        cluster = Slurm(folder, freezer)
        yield cluster
        cluster.stop()


@pytest.fixture
def slurm(cgroup_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cgroup_cluster.conf))
    yield cgroup_cluster
    Path("go").touch()
    cgroup_cluster("scancel", "--user=root")
    cgroup_cluster.wait_until_idle()


@pytest.fixture
def no_slurm_commands(monkeypatch):
    """As in a container inside a job."""
    Path("bin").mkdir()
    for name in ("squeue", "scontrol"):
        Path("bin", name).symlink_to("/bin/false")
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "4711")


def ends_in(seconds):
    return f"scontrol update job=$SLURM_JOB_ID EndTime=now+{seconds}"


@pytest.mark.slow
def test_a_script_without_exec_saves_and_is_requeued_ahead_of_the_time_limit(cli, slurm, mail):
    Path("go").touch()
    job = slurm.submit(f"{ends_in(16)}\n{RUN} --requeue -- {shlex.join(script(SAVES))}\ntrue")
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-O", "restartcnt") == "1")
    assert Path("saved").exists() and cli.last()["cause"] == "time_limit"
    assert "time limit" in mail.mails[0]["Subject"] and "write `exec`" in Path(f"slurm-{job}.out").read_text()


@pytest.mark.slow
def test_a_job_that_cannot_save_keeps_all_its_time_and_its_owner_hears_of_the_limit(cli, slurm, mail):
    command = script("import os, time; open('ready', 'w').write(str(os.getpid())); time.sleep(999)")
    job = slurm.submit(f"{ends_in(16)}\n{RUN} -- {shlex.join(command)}\ntrue")
    assert "time limit" in wait_until(lambda: mail.mails)[0]["Subject"]
    assert not is_gone(wait_for_text("ready"))
    slurm.wait_for(job)
    assert (cli.last()["state"], cli.last()["cause"]) == ("stopped", "time_limit")
    assert ["stopped" in sent["Subject"] for sent in mail.mails] == [False, True]


@pytest.mark.slow
def test_scancel_of_a_script_without_exec_is_told_by_the_next_command(cli, slurm, mail):
    job = slurm.submit(f"{RUN} -- {shlex.join(script(SAVES))}\ntrue")
    wait_until(lambda: Path("ready").exists() and list(Path("home/running").glob("*.json")))
    slurm("scancel", job)
    slurm.wait_for(job)
    assert cli.last()["state"] != "running" and len(mail.mails) == 1


def test_the_end_of_the_batch_shell_is_a_request_to_stop(cli, mail, no_slurm_commands):
    Path("go").touch()
    shell = subprocess.Popen(["sh", "-c", f"{RUN} -- {shlex.join(script(SAVES))}; true"], start_new_session=True)
    wait_for_text("ready")
    shell.terminate()
    shell.wait()
    assert "batch script" in wait_until(lambda: mail.mails)[0]["Subject"] and Path("saved").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("limit_in", "cause"), [(0, "time_limit"), (3600, "cancelled")])
def test_the_time_limit_is_known_without_slurms_commands(cli, no_slurm_commands, monkeypatch, limit_in, cause):
    Path("go").touch()
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + limit_in))
    run = cli.start("run", "--", *script(SAVES))
    wait_for_text("ready")
    run.send_signal(signal.SIGTERM)
    run.communicate()
    assert cli.last()["cause"] == cause


@pytest.mark.slow
def test_requeue_in_an_array_task_leaves_its_siblings_alone(slurm):
    task = script("""
        import os, time
        task = os.environ["SLURM_ARRAY_TASK_ID"]
        open(f"started-{task}", "a").write("x")
        has_the_arrays_id = os.environ["SLURM_JOB_ID"] == os.environ["SLURM_ARRAY_JOB_ID"]
        while not os.path.exists("started-0" if has_the_arrays_id else "go"):
            time.sleep(0.02)
        if has_the_arrays_id:
            raise RuntimeError("CUDA error: unspecified launch failure")
    """)
    job = slurm.submit(f"exec {TRAINSITTER} run --requeue -- {shlex.join(task)}", "--array=0-1")

    def restarts():
        return dict(
            row.split() for row in slurm("squeue", "-hr", "-j", job, "-O", "arraytaskid,restartcnt").splitlines()
        )

    wait_until(lambda: restarts().get("1") == "1")
    assert restarts() == {"0": "0", "1": "1"}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["", "sh -c '\"$@\"; true' sh"], ids=["alone", "in-a-script"])
def test_cancel_lets_the_tasks_of_an_srun_save_and_spares_other_steps(cli, slurm, wrapper):
    Path("go").touch()
    sibling = "srun --overlap sh -c 'echo $$ > sibling; exec sleep 999' &"
    slurm.submit(f"{sibling}\n{TRAINSITTER} run -- {wrapper} srun --overlap {shlex.join(script(SAVES))}\nwait")
    wait_for_text("ready"), wait_for_text("sibling")
    cli("cancel", "last")
    assert Path("saved").exists() and not is_gone(wait_for_text("sibling"))


@pytest.mark.slow
def test_the_tasks_of_an_srun_are_killed_after_the_grace_period(cli, slurm):
    slurm.submit(f"{TRAINSITTER} run --grace=2 -- srun {shlex.join(script(SAVES))}\nsleep 999")
    wait_for_text("ready")
    cli("cancel", "last")
    wait_until(lambda: is_gone(wait_for_text("saving")))


@pytest.mark.slow
def test_a_preempted_job_has_its_whole_grace_time_although_it_is_to_be_requeued(cli, slurm, mail):
    command = f"srun {RUN} --requeue -- {shlex.join(script(SAVES))}"
    job = slurm.submit(command, "-N1", "--exclusive", "--partition=graceful", "--nodelist=n1")
    wait_for_text("ready")
    slurm.submit("true", "-N2", "--exclusive", "--partition=high")
    saver = wait_for_text("saving")
    wait_until(lambda: mail.mails)
    # A save that outlasts both KillWait and our own default of 40 s.
    wait_until(lambda: is_gone(saver) or time.time() - Path("saving").stat().st_mtime > 43)
    assert not is_gone(saver) and slurm("squeue", "-h", "-j", job, "-O", "restartcnt") == "0"
    Path("go").touch()
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-O", "restartcnt") == "1")
    assert Path("saved").exists() and cli.last()["cause"] == "preempted"
