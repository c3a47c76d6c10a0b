import os
import signal
import socket
import tempfile
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from cluster import NODES, Slurm
from harness import LOOPBACK, build_library
from servers import MailServer, Minio, WebServer
from support import Cli, need

from trainsitter.guard import STRICT_MODE_VARIABLE


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory, worker_id):
    """The workers of one run share it, since compiling the rules takes seconds."""
    own = tmp_path_factory.getbasetemp()
    return (own if worker_id == "master" else own.parent) / "cache"


@pytest.fixture(scope="session", autouse=True)
def no_local_mail_server():
    """Keeps all tests and fixtures from the machine's port 25. The port in its place is ours, and refuses everyone."""
    with socket.socket() as reserved, pytest.MonkeyPatch.context() as patch:
        reserved.bind(("127.0.0.1", 0))
        url = f"smtp://127.0.0.1:{reserved.getsockname()[1]}"
        patch.setenv("TRAINSITTER_LOCAL_SMTP", url)
        yield url


@pytest.fixture(scope="session", autouse=True)
def swallowed_errors(tmp_path_factory):
    """The file to which every trainsitter process and thread appends the errors that it swallows."""
    file = tmp_path_factory.mktemp("strict") / "swallowed.log"
    file.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(STRICT_MODE_VARIABLE, str(file))
        yield file


@pytest.fixture(autouse=True)
def strict_mode(request, swallowed_errors):
    """Fails a test during which an error was swallowed, unless it is marked `swallows_errors`."""
    yield
    errors = swallowed_errors.read_text()
    swallowed_errors.write_text("")
    if errors and not request.node.get_closest_marker("swallows_errors"):
        pytest.fail(f"trainsitter swallowed an error:\n{errors[:10_000]}", pytrace=False)


@pytest.fixture(autouse=True)
def isolated(tmp_path, cache_folder, no_local_mail_server, swallowed_errors, strict_mode, monkeypatch):
    """Every test has its own folder, home and settings, and nothing that it starts outlives it."""
    for name in list(os.environ):
        if name.startswith(("TRAINSITTER_", "SLURM_", "CEREBRAS_", "KUBERNETES_", "AWS_")) or name in (
            "PYTHONPATH",
            "PYTHONUNBUFFERED",
            "NO_COLOR",
            "RANK",
        ):
            monkeypatch.delenv(name)
    folders = {
        "TRAINSITTER_HOME": tmp_path / "home",
        "XDG_CONFIG_HOME": tmp_path / "config",
        "TRAINSITTER_LEASES": tmp_path / "leases",
        "XDG_CACHE_HOME": cache_folder,
        "AWS_CONFIG_FILE": tmp_path / "aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "aws-credentials",
    }
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SLURM_CONF", os.devnull)  # or Slurm's commands would look for a cluster through DNS
    for name, value in (folders | LOOPBACK | {"STARTED_BY_TEST": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("TRAINSITTER_LOCAL_SMTP", no_local_mail_server)
    monkeypatch.setenv(STRICT_MODE_VARIABLE, str(swallowed_errors))
    monkeypatch.chdir(tmp_path)
    earlier = set(psutil.pids())
    yield
    for pid in set(psutil.pids()) - earlier:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.environ().get("STARTED_BY_TEST") == str(tmp_path):
                process.kill()


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture(scope="session")
def rules():
    from trainsitter.diagnosis import rulebook

    return rulebook.load(cached=False)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build_library("nvml_stand_in.c", tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1").parent


@pytest.fixture
def gpus(nvml_library, tmp_path, monkeypatch):
    """Eight stand-in cards, for processes that the test starts. Call it to change what one of them reports."""
    (state := tmp_path / "nvml").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library))
    monkeypatch.setenv("NVML_STATE", str(state))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def report(index, **values):
        for name, value in values.items():
            (state / "draft").write_text(str(value))
            (state / "draft").replace(state / f"{index}.{name}")

    return report


@pytest.fixture
def mail(tmp_path, monkeypatch):
    server = MailServer(tmp_path).start()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


@pytest.fixture
def web():
    server = WebServer()
    yield server
    server.stop()


@pytest.fixture
def minio(tmp_path, monkeypatch):
    need("minio")
    (tmp_path / "minio").mkdir()
    server = Minio(tmp_path / "minio").start()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def cluster():
    need("slurmctld")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # a socket's path must be short
        slurm = Slurm(folder)
        yield slurm
        slurm.stop()


@pytest.fixture
def slurm(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
    yield cluster
    cluster("scancel", "--user=root")
    for node in NODES:
        cluster("scontrol", "update", f"NodeName={node}", "State=RESUME")
    cluster.wait_until_idle()


# The costliest tests, each with how many of its cases run without --exhaustive. This keeps CI under 20 minutes.
CASES_BY_DEFAULT = {
    "test_a_ddp_job_killed_twice_ends_with_the_same_weights": 0,
    "test_a_hang_that_is_left_alone_explains_the_time_out_that_follows": 0,
    "test_a_healthy_pause_raises_no_alarm": 4,
    "test_a_job_that_cannot_save_keeps_all_its_time_and_its_owner_hears_of_the_limit": 0,
    "test_a_live_hybrid_job": 2,
    "test_a_pause_of_a_real_job": 1,
    "test_a_spin_in_compiled_code_is_stopped_and_placed_in_the_users_code": 0,
    "test_a_stall_is_placed_despite_a_chattering_thread": 3,
    "test_a_stalled_rank_of_a_real_job": 1,
    "test_a_thousand_ranks_and_a_million_steps": 0,
    "test_an_event_on_the_jobs_card_is_a_warning_and_explains_its_death": 2,
    "test_an_exception_that_is_never_printed": 1,
    "test_chaos": 0,
    "test_every_view_agrees": 0,
    "test_install": 1,
    "test_kills_and_outages_lose_nothing": 0,
    "test_lightnings_own_launcher": 0,
    "test_mp_spawn": 1,
    "test_nproc_runs_real_ddp_and_exits_as_the_culprit": 1,
    "test_on_a_warning_all_ranks_save_and_stop_at_one_step": 1,
    "test_one_fault_on_one_rank": 1,
    "test_the_numbers_are_the_job_s_own": 1,
    "test_thirty_kinds_of_exception_come_home": 0,
    "test_unsupervised_it_notifies_by_itself": 1,
}


def pytest_configure():
    # Under `nohup` or a script's `&` these are ignored, and every job that a test interrupts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="Run every case of the costliest tests too.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--exhaustive"):
        return
    seen, left_out = Counter(), []
    for item in items:
        seen[item.originalname] += 1
        cases = 0 if item.get_closest_marker("exhaustive") else CASES_BY_DEFAULT.get(item.originalname, len(items))
        if seen[item.originalname] > cases:
            left_out.append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
