"""The world changes between a job's submission and its turn."""

import json
import os
import sys
from pathlib import Path

import pytest
from harness import TRAINSITTER, wait_until
from support import script, wait_for_text


def submit(cli, *arguments):
    done = cli("submit", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def held(cli, *arguments):
    cli("pause")
    return submit(cli, *arguments)


def finish(cli, run_id):
    cli("resume")
    cli("wait")
    return cli.json("show", run_id)


@pytest.mark.slow
def test_the_settings_file_is_half_edited(cli):
    Path("trainsitter.toml").write_text('timeout = "1s"')
    (run_id,) = held(cli, "--", "sleep", "100")
    Path("trainsitter.toml").write_text("timeout = ")
    os.chdir("home")
    assert finish(cli, run_id)["cause"] == "time_limit"


@pytest.mark.slow
def test_the_owner_hears_of_jobs_that_never_start(cli, web):
    Path("work").mkdir()
    os.chdir("work")
    (first,) = held(cli, f"--notify={web.url}", "--", "true")
    os.chdir("..")
    (second,) = submit(cli, f"--notify={web.url}", f"--after={first}", "--", "true")
    Path("work").rmdir()
    finish(cli, second)
    wait_until(lambda: len(web.bodies) == 2)
    assert {body["run"]["id"]: body["event"] for body in web.bodies} == {first: "failure", second: "stop"}


@pytest.mark.slow
def test_a_hook_that_has_gone_does_not_silence_the_digest(cli, web):
    Path("hook").touch(mode=0o700)
    ids = held(cli, "--notify=command:./hook", f"--notify={web.url}", "--sweep=n=1,2", "--", "echo", "{n}")
    Path("hook").unlink()
    finish(cli, ids[0])
    assert wait_until(lambda: web.bodies)[0]["event"] == "digest"
    assert "hook was not found" in next(Path("home/queue").glob("*/dispatcher.log")).read_text()


@pytest.mark.slow
def test_a_dependency_that_succeeded_may_be_removed_and_its_id_used_again(cli):
    submit(cli, "--run-id=first", "--", "sh", "-c", "until [ -e go ]; do sleep 0.02; done")
    (second,) = submit(cli, "--after=first", "--", "echo")
    cli("pause", second)
    Path("go").touch()
    cli("wait", "first")
    cli("rm", "first")
    assert finish(cli, second)["state"] == "succeeded"
    assert finish(cli, *submit(cli, "--run-id=first", "--", "false"))["state"] == "failed"


def test_a_job_of_a_host_that_is_gone_can_be_cancelled(cli):
    (run_id,) = held(cli, "--", "true")
    record = Path(f"home/runs/{run_id}/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"host": "old-pod"}))
    next(Path("home/queue").iterdir()).rename("home/queue/old-pod")
    cli("cancel", run_id)
    assert cli.last()["state"] == "stopped" and cli("rm", run_id).returncode == 0


@pytest.mark.slow
def test_unusable_leases_hold_up_no_cpu_job(cli, gpus):
    Path("leases").touch()
    (on_gpu,) = submit(cli, "--gpus=1", "--", "true")
    assert cli("wait", *submit(cli, "--gpus=0", "--", "echo")).returncode == 0
    wait_until(lambda: "TRAINSITTER_LEASES" in cli.json("show", on_gpu)["waiting_for"])


@pytest.mark.slow
def test_rm_keeps_a_snapshot_that_is_needed_and_what_a_job_wrote_in_it(cli):
    job = script("import pathlib; pathlib.Path(__file__).with_name('model.pt').write_text('weights')")
    cli("run", "--run-id=other", "--", "true")
    (run_id,) = held(cli, "--snapshot", "--", *job)
    Path("link").symlink_to("home")
    cli("rm", "other", env=os.environ | {"TRAINSITTER_HOME": "link"})
    assert finish(cli, run_id)["state"] == "succeeded"
    assert "kept what a job wrote" in cli("rm", run_id).stderr
    assert [path.name for path in Path("home/snapshots").glob("*/*")] == ["model.pt"]


@pytest.mark.slow
def test_rm_removes_an_unused_snapshot_whole(cli):
    Path("helper.py").touch()
    run = finish(cli, *submit(cli, "--snapshot", "--", *script("import helper")))
    cli("rm", run["id"])
    assert os.listdir("home/snapshots") == []


def test_a_swept_secret_is_masked(cli):
    held(cli, "--name=n-{k}", "--sweep=k=hunter2-a,hunter2-b", "--", sys.executable, "--api-key", "{k}")
    assert "hunter2" not in cli("ls", "--json").stdout


def test_teardown_may_submit_the_next_job(cli):
    cli("run", f"--teardown={TRAINSITTER} submit -- sh -c 'echo next > next'", "--", "true")
    assert wait_for_text("next") == "next\n"


@pytest.mark.parametrize("value", ["\\u0000", "\\ud800"])
def test_a_value_that_no_command_can_take_is_refused(cli, value):
    Path("jobs.json").write_text(f'[{{"lr": "{value}"}}]')
    done = cli("submit", "--file=jobs.json", "--", "echo", "{lr}")
    assert done.returncode == 2 and "'lr': it holds a NUL" in done.stderr
