"""Each platform's own report, on faithful folders and variables; and `--nproc`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import JOBS, TRAINSITTER, torchrun, wait_until
from support import script

import trainsitter
from trainsitter.platforms.slurm import expand_hosts

FAILS = "raise ValueError('é' * 5000)"
PRINTS = "import json, os\nos.write(1, (json.dumps(dict(os.environ)) + '\\n').encode())"
STUBBORN = "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nprint('ready')\ntime.sleep(999)"


@pytest.fixture
def setenv(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


def environments(cli, *options):
    done = cli("run", *options, "--", *script(PRINTS))
    assert done.returncode == 0, done.stderr
    return sorted(map(json.loads, done.stdout.splitlines()), key=lambda each: each.get("RANK", ""))


def test_the_error_file_holds_the_root_cause_and_what_it_replaces_is_logged(cli, setenv):
    setenv(TORCHELASTIC_ERROR_FILE="deep/error.json")
    Path("deep").mkdir()
    Path("deep/error.json").write_text("an older error")
    done = cli("run", "--", *script("import sys\ntry: 1 / 0\nexcept Exception: sys.exit(7)"))
    message = json.loads(Path("deep/error.json").read_text())["message"]
    assert (message["errorCode"], message["message"]) == (7, "ZeroDivisionError: division by zero")
    assert message["extraInfo"]["timestamp"].isdecimal() and "an older error" in done.stderr


@pytest.mark.slow
def test_torchruns_summary_shows_the_traceback_with_no_record(cli):
    job = script("import subprocess, sys\nsubprocess.run([sys.executable, '-c', '1 / 0'])\nraise KeyError('label')")
    summary = cli("run", "--", *torchrun(1, job[1])).stderr.partition("Root Cause")[2].partition("=====")[0]
    assert "KeyError: 'label'" in summary and "ZeroDivision" not in summary


@pytest.mark.slow
def test_as_workers_of_torchrun(cli):
    job = script("import os\nif os.environ['RANK'] == '1': raise KeyError('label')")
    done = subprocess.run(torchrun(2, "--no-python", TRAINSITTER, "run", "--", *job), capture_output=True, text=True)
    assert "KeyError on rank 1" in done.stderr.partition("Root Cause")[2]
    assert [(run["nodes"], run["verdict"]["culprit"]["rank"]) for run in cli.json("ls")] == [(2, 1)]


@pytest.mark.slow
def test_real_torch_accepts_our_handler_and_reads_its_files(setenv):
    from torch.distributed.elastic.multiprocessing import errors

    def fail():
        raise KeyError("label")

    def lose_a_child():
        raise errors.ChildFailedError("job", {0: errors.ProcessFailure(0, 1, 7, "child.json")})

    for file, function in (("child.json", fail), ("torchs.json", lose_a_child)):
        setenv(TORCHELASTIC_ERROR_FILE=file)
        with pytest.raises((KeyError, errors.ChildFailedError)):
            errors.record(function, trainsitter.ErrorHandler())()
    setenv(TORCHELASTIC_ERROR_FILE="ours.json")
    with pytest.raises(errors.ChildFailedError):
        trainsitter.record(lose_a_child)()
    for file in ("torchs.json", "ours.json"):
        message = errors.ProcessFailure(0, 1, 7, file).message
        assert (message["message"], message["errorCode"]) == ("KeyError: 'label'", 7)


def test_the_error_handler(setenv, caplog):
    handler = trainsitter.ErrorHandler()
    try:
        {}["first"]
    except KeyError as error:
        earlier = error
    try:
        raise ValueError("second")
    except ValueError:
        handler.record_exception(earlier)
    assert "KeyError" in caplog.text and "second" not in caplog.text
    setenv(TORCHELASTIC_ERROR_FILE="error.json")
    Path("error.json").write_text("what was there")
    Path("flat.json").write_text('{"message": "flat", "timestamp": 1}')
    handler.dump_error_file("flat.json", 3)
    assert (
        json.loads(Path("error.json").read_text()) == {"message": "flat", "timestamp": 1}
        and "what was there" in caplog.text
    )
    assert trainsitter.record(lambda: sys.exit(0))() is None
    check = "import sys, trainsitter; trainsitter.record(print)(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.fixture
def sagemaker(setenv):
    Path("ml/input/config").mkdir(parents=True)
    Path("ml/input/config/resourceconfig.json").write_text('{"current_host": "algo-1", "hosts": ["algo-1"]}')
    setenv(TRAINING_JOB_NAME="sft-1", SAGEMAKER_BASE_DIR=Path("ml").absolute())


@pytest.mark.slow
def test_sagemaker(cli, sagemaker):
    assert cli("run", "--", *script("print('password=hunter22')\n" + FAILS)).returncode == 1
    failure = Path("ml/output/failure").read_text()
    assert len(failure) <= 1024 and failure.startswith("job.py failed: ValueError") and "job.py:2" in failure
    folder = Path("ml/output/data/trainsitter/algo-1")
    assert json.loads((folder / "run.json").read_text())["state"] == "failed"
    assert "password=***" in (folder / "output.log").read_text()
    assert cli.json("doctor")["platforms"][0]["hosts"] == ["algo-1"]


def test_sagemaker_keeps_the_jobs_own_failure_and_has_none_for_a_success(cli, sagemaker):
    cli("run", "--", "true")
    assert not Path("ml/output/failure").exists()
    cli("run", "--", "sh", "-c", "echo mine > ml/output/failure; exit 1")
    assert Path("ml/output/failure").read_text() == "mine\n"


def test_one_report_that_fails_blocks_no_other(cli, sagemaker, setenv):
    Path("ml/output").write_text("not a folder")
    setenv(TRAINSITTER_TERMINATION_LOG="termination", TORCHELASTIC_ERROR_FILE="error.json")
    done = cli("run", "--", *script(FAILS))
    assert done.returncode == 1 and "cannot write the report for sagemaker" in done.stderr
    assert len(Path("termination").read_bytes()) <= 4096 and "ValueError" in Path("termination").read_text()
    assert Path("error.json").exists()


def test_platform_none(cli, sagemaker):
    cli("run", "--platform=none", "--", "false")
    assert not Path("ml/output").exists()


@pytest.mark.slow
def test_all_is_said_before_the_platforms_sigkill(cli, web, setenv):
    setenv(TRAINSITTER_TERMINATION_LOG="termination")
    run = cli.start("run", f"--notify={web.url}", "--grace=1h", "--", *script(STUBBORN))
    run.stdout.readline()
    run.terminate()
    wait_until(
        lambda: (
            web.bodies
            and Path("termination").exists()
            and "SIGTERM" in Path("termination").read_text()
            and cli.last()["verdict"]
        )
    )
    run.kill()
    run.wait()
    assert (cli.last()["state"], [body["event"] for body in web.bodies]) == ("stopped", ["stop"])


@pytest.mark.parametrize(("job", "code"), [("kill -9 $$", 75), ("exit 3", 42), ("true", 0)])
def test_exit_codes_that_say_whether_to_retry(cli, job, code):
    assert cli("run", "--retry-exit-code=75", "--no-retry-exit-code=42", "--", "sh", "-c", job).returncode == code


def pod(number, server, *devices):
    return {
        "pod_name": f"job-{number}",
        "server_id": server,
        "devices": [{"device_id": d, "device_ip": f"192.0.2.{d}"} for d in devices],
    }


TABLE = {
    "status": "completed",
    "group_list": [{"instance_list": [pod(10, "10.0.0.2", "6", "7"), pod(9, "10.0.0.1", "4")]}, {"device_count": "0"}],
}


@pytest.fixture
def modelarts(setenv, tmp_path):
    Path("config").mkdir()
    setenv(
        MA_VJ_NAME="ma-job-1",
        MA_MOUNT_PATH=tmp_path,
        MA_CURRENT_HOST_IP="10.0.0.2",
        RANK_TABLE_FILE=tmp_path / "config",
    )
    setenv(MA_CURRENT_INSTANCE_NAME="job-10")
    return Path("config/jobstart_hccl.json")


def test_modelarts_variables(cli, modelarts, setenv):
    modelarts.write_text(json.dumps(TABLE))
    channel = {"name": "data_url", "local_dir": '/da"ta', "remote": {"obs": {"obs_url": "s3://b/d/"}}}
    setenv(MA_INPUTS=json.dumps({"inputs": [channel]}), HCCL_CONNECT_TIMEOUT=7)
    setenv(MA_ALGORITHM_OPERATOR='{"obs": {"obs_url": "/b/op/"}, "ide_mode": true}')
    (seen,) = environments(cli)
    assert json.loads(seen["MA_INPUTS"])["inputs"] == [
        {"parameter": {"label": "data_url", "value": '/da"ta'}, "data_source": {"obs": {"obs_url": "/b/d/"}}}
    ]
    names = (
        "HCCL_CONNECT_TIMEOUT",
        "ASCEND_GLOBAL_LOG_LEVEL",
        "SLOG_PRINT_TO_STDOUT",
        "TRAINSITTER_OPERATOR_URL",
        "JOB_ID",
    )
    assert [seen[name] for name in names] == ["7", "3", "1", "/b/op/", "modelarts-job-1"]
    table = json.loads(Path(seen["RANK_TABLE_FILE"]).read_text())
    assert (table["version"], table["server_count"]) == ("1.0", "2")
    assert table["server_list"][0] == {
        "server_id": "10.0.0.1",
        "device": [{"device_id": "4", "device_ip": "192.0.2.4", "rank_id": "0"}],
    }


@pytest.mark.slow
def test_modelarts_keeps_only_the_channels_of_version_1(cli, setenv):
    extra = {"name": "weights", "local_dir": "/w", "remote": {"obs": {"obs_url": "s3://b/w/"}}}
    data = {"name": "data_url", "local_dir": "/d", "remote": {"datasets": {"obs_url": "s3://b/d/", "id": "7"}}}
    setenv(MA_VJ_NAME="ma-job-1", MA_INPUTS=json.dumps({"inputs": [extra, data]}))
    setenv(MA_OUTPUTS=json.dumps({"outputs": [extra]}))
    for options in ([], ["--nproc=1"]):
        (seen,) = environments(cli, *options)
        assert json.loads(seen["MA_INPUTS"])["inputs"] == [
            {"parameter": {"label": "data_url", "value": "/d"}, "data_source": {"datasets": {"obs_url": "/b/d/"}}}
        ]
        assert "MA_OUTPUTS" not in seen and "RANK_TABLE_FILE" not in seen


def test_modelarts_finds_its_pod_by_the_name_of_version_1(cli, modelarts, setenv):
    modelarts.write_text(json.dumps(TABLE))
    setenv(BATCH_TASK_CURRENT_INSTANCE="job-9")
    assert [seen["RANK_ID"] for seen in environments(cli, "--nproc=auto")] == ["0"]


@pytest.mark.slow
def test_modelarts_has_a_default_rank_table(modelarts, monkeypatch):
    def run(*options):
        main = f"""
            import pathlib, trainsitter.cli, trainsitter.platforms.rank_table as table
            table.DEFAULT_PATH = pathlib.Path({str(modelarts.absolute())!r})
            trainsitter.cli.main()
        """
        command = [*script(main), "run", *options, "--", "sh", "-c", "echo $RANK_ID/$RANK_SIZE"]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    monkeypatch.delenv("RANK_TABLE_FILE")
    modelarts.write_text(json.dumps(TABLE))
    assert run().stdout == "/3\n"
    assert sorted(run("--nproc=auto").stdout.split()) == ["1/3", "2/3"]
    modelarts.write_text('{"status": "initializing"}')
    done = run("--rank-table-timeout=0.1")
    assert done.stdout == "/\n" and "without a rank table" in done.stderr


def test_a_process_for_each_device_of_the_rank_table(cli, modelarts):
    modelarts.write_text(json.dumps(TABLE))
    seen = environments(cli, "--nproc=auto")
    names = ("RANK_ID", "RANK_SIZE", "DEVICE_ID", "ASCEND_DEVICE_ID", "JOB_ID")
    assert [[each[name] for name in names] for each in seen] == [
        ["1", "3", "0", "0", "modelarts-job-1"],
        ["2", "3", "1", "1", "modelarts-job-1"],
    ]
    assert "server_list" in json.loads(Path(seen[0]["RANK_TABLE_FILE"]).read_text())


@pytest.mark.slow
def test_the_rank_table_is_awaited(cli, modelarts):
    modelarts.write_text('{"status": "comp')
    done = cli("run", "--rank-table-timeout=0.3", "--", "true")
    assert (done.returncode, cli.last()["cause"]) == (125, "rendezvous") and "is not whole JSON" in done.stderr
    for end, code in ((lambda run: run.terminate(), 143), (lambda run: modelarts.write_text(json.dumps(TABLE)), 0)):
        run = cli.start("run", "--", "true")
        wait_until(lambda: cli.last()["state"] == "running")
        end(run)
        assert run.wait() == code


@pytest.mark.parametrize(("switch", "uploaded"), [("1", ["hello\n"]), ("0", [])])
def test_modelarts_log_upload(cli, setenv, switch, uploaded):
    setenv(BATCH_JOB_ID="j", BATCH_TASK_CURRENT_INSTANCE="pod-0", DLS_USE_UPLOADER=switch, DLS_UPLOAD_LOG_OBS_DIR="obs")
    cli("run", "--", "echo", "hello")
    assert [path.read_text() for path in Path().glob("obs/pod-0.log")] == uploaded


def test_setup_and_teardown(cli):
    errands = ["--setup=echo setup >> order", "--teardown=echo $TRAINSITTER_CAUSE >> order; exit 9"]
    done = cli("run", *errands, "--", "sh", "-c", "echo job >> order; exit 3")
    assert (done.returncode, Path("order").read_text().split()) == (
        3,
        ["setup", "job", "user_code"],
    ) and "code 9" in done.stderr
    assert cli("run", "--setup=exit 4", "--", "touch", "started").returncode == 125 and not Path("started").exists()


@pytest.mark.slow
def test_nproc_gives_torchruns_variables_and_a_log_a_rank(cli, gpus, setenv):
    setenv(CUDA_VISIBLE_DEVICES="2,5,6")
    seen = environments(cli, "--nproc=auto")
    assert [(each["RANK"], each["LOCAL_RANK"], each["WORLD_SIZE"]) for each in seen] == [(r, r, "3") for r in "012"]
    assert (
        len({each["MASTER_PORT"] for each in seen}) == 1 and json.loads(cli("logs", "--rank=1").stdout)["RANK"] == "1"
    )


@pytest.mark.parametrize(
    ("fault", "code", "cause"), [("exit 7", 7, "user_code"), ("kill -SEGV $$", 139, "native_crash")]
)
def test_nprocs_first_failure_stops_the_rest(cli, fault, code, cause):
    verdict = cli.verdict(["sh", "-c", f"[ $RANK = 1 ] && {fault}; sleep 999"], "--nproc=3")
    assert (verdict["exit_code"], verdict["cause"], verdict["culprit"]["rank"]) == (code, cause, 1)


@pytest.mark.slow
def test_nproc_passes_a_stop_on_and_knows_a_missing_command(cli):
    run = cli.start("run", "--nproc=2", "--", "sh", "-c", "trap 'echo bye; exit' TERM; echo hi; sleep 999 & wait")
    assert run.stdout.read(6) == "hi\nhi\n"
    run.send_signal(signal.SIGTERM)
    assert (run.communicate()[0], run.returncode) == ("bye\nbye\n", 143)
    assert cli("run", "--nproc=2", "--", "nosuch").returncode == 127


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("exit3", 3), ("slow_finally", 1)])
def test_nproc_runs_real_ddp_and_exits_as_the_culprit(cli, fault, code):
    verdict = cli.verdict([sys.executable, JOBS / "ddp.py", f"--fault={fault}", "--rank=1"], "--nproc=2")
    assert (verdict["exit_code"], verdict["culprit"]["rank"], verdict["victims"]) == (code, 1, [0])


def test_a_supervisor_inside_the_job_takes_no_part_in_the_platform(cli, sagemaker):
    cli("run", "--", "sh", "-c", f"{TRAINSITTER} run -- false; true")
    assert not Path("ml/output/failure").exists() and len(os.listdir("home/runs")) == 2


def test_slurms_host_lists():
    assert expand_hosts("n[08-10,3],login,r[1-2]c[1-2]") == [
        "n08",
        "n09",
        "n10",
        "n3",
        "login",
        "r1c1",
        "r1c2",
        "r2c1",
        "r2c2",
    ]


@pytest.mark.slow
def test_the_uploaded_log_keeps_to_the_log_limit(cli, setenv):
    setenv(BATCH_JOB_ID="j", BATCH_TASK_CURRENT_INSTANCE="pod-0", DLS_USE_UPLOADER="1", DLS_UPLOAD_LOG_OBS_DIR="obs")
    job = ["sh", "-c", "for n in $(seq 30); do seq ${n}000 ${n}999; sleep 0.1; done"]
    cli("run", "--log-limit=32K", "--mirror-every=0.1", "--", *job)
    log = Path("obs/pod-0.log").read_text()
    assert len(log) <= 32 << 10 and log.startswith("1000\n") and log.endswith("30999\n")


def test_a_rank_table_whose_ranks_have_a_gap_is_refused(cli, modelarts):
    server = {"server_id": "10.0.0.9", "device": [{"device_id": "0", "rank_id": "1"}]}
    modelarts.write_text(json.dumps({"status": "completed", "server_list": [server]}))
    done = cli("run", "--nproc=auto", "--", "true")
    assert done.returncode == 125 and "do not run from 0" in done.stderr
