"""Functions as jobs, through the real queue."""

import concurrent.futures
import dataclasses
import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import urllib.error
from pathlib import Path

import cloudpickle
import pytest
from harness import free_port, wait_until
from support import script

import trainsitter
from trainsitter import DeserializationError, Executor, RemoteFunctionError, SerializationError, ServiceError, remote

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as a script's own are; importing tests is slow


class Custom(Exception):
    def __init__(self, step, *, shard):
        super().__init__(f"step {step} of {shard}")
        self.step, self.shard = step, shard


class Locked(Exception):
    def __init__(self):
        super().__init__("held")
        self.lock, self.step = threading.Lock(), 3


class OwnOSError(OSError):
    def __init__(self, path):
        super().__init__(5, "Input/output error", path)


@dataclasses.dataclass
class Data(Exception):
    step: int


def chained(error, cause):
    raise error from cause


def while_handling():
    try:
        {}["first"]
    except KeyError:
        raise ValueError("second")  # noqa: B904


def throw(error):
    raise error


def with_torch(code):
    import torch

    eval(code, {"torch": torch, "throw": throw})


FAULTS = [
    lambda: 1 / 0,
    lambda: {}["label"],
    lambda: [][3],
    lambda: int("x"),
    lambda: len(3),
    lambda: threading.Lock().nothing,
    lambda: eval("nameless"),
    lambda: __import__("no_such_module"),
    lambda: open("/no/such/file"),  # noqa: SIM115
    lambda: b"\xff".decode(),
    lambda: "é".encode("ascii"),
    lambda: json.loads("{"),
    lambda: compile("def", "model.py", "exec"),
    lambda: next(iter([])),
    lambda: subprocess.run(["false"], check=True),
    lambda: throw(subprocess.TimeoutExpired(["sleep"], 9)),
    lambda: 2.0**9999,
    lambda: throw(AssertionError()),
    lambda: throw(MemoryError()),
    lambda: throw(ConnectionResetError(104, "reset")),
    lambda: throw(urllib.error.HTTPError("http://hub.example", 404, "Not Found", {}, None)),
    lambda: throw(Custom(7, shard="b")),
    lambda: throw(Locked()),
    lambda: throw(OwnOSError("/data")),
    lambda: throw(Data(4)),
    lambda: chained(RuntimeError("outer"), Custom(1, shard="a")),
    lambda: chained(RuntimeError("outer"), Locked()),
    while_handling,
    *(
        [lambda: throw(ExceptionGroup("two", [KeyError(1), Custom(2, shard="c")]))]
        if sys.version_info >= (3, 11)
        else []
    ),
    lambda: with_torch("torch.ones(2) @ torch.ones(3)"),
    lambda: with_torch("throw(torch.OutOfMemoryError('CUDA out of memory.'))"),
    lambda: with_torch("torch.linalg.inv(torch.zeros(2, 2))"),
]


def gist(error):
    plain = {name: value for name, value in vars(error).items() if isinstance(value, int | str)} if error else {}
    plain = {name: value for name, value in plain.items() if name not in ("lock", "_trainsitter_told")}
    members = [gist(each) for each in getattr(error, "exceptions", ())]
    return error and (type(error), str(error), plain, getattr(error, "errno", None), gist(error.__cause__), members)


@pytest.mark.slow
def test_thirty_kinds_of_exception_come_home(monkeypatch):
    monkeypatch.setenv("TRAINSITTER_SLOTS", "2")
    with Executor() as pool:
        futures = [pool.submit(fault) for fault in FAULTS]
    assert len(FAULTS) >= 30
    for fault, future in zip(FAULTS, futures, strict=True):
        with pytest.raises(Exception) as local:  # noqa: PT011, RUF100
            fault()
        assert gist(future.exception()) == gist(local.value)
        assert future.verdict.summary in future.exception().__notes__[-1]
        assert future.verdict.exit_code == (getattr(local.value, "errno", None) or 1)
    assert type(futures[FAULTS.index(while_handling)].exception().__context__) is KeyError


@pytest.mark.slow
def test_remote_bare_and_with_options(cli):
    scale = 3
    assert remote(lambda x: x * scale)(2) == 6

    @remote(retries=1, backoff=0, env={"SHARD": "b"})
    def train(lr):
        if os.environ["TRAINSITTER_ATTEMPT"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        raise Custom(lr, shard=os.environ["SHARD"])

    with pytest.raises(Custom, match="step 5 of b") as caught:
        train(5)
    assert 'raise Custom(lr, shard=os.environ["SHARD"])' in "".join(traceback.format_exception(caught.value))
    assert (cli.last()["name"], cli.last()["params"], cli.last()["attempts"]) == ("train", {"lr": "5"}, 2)
    with pytest.raises(trainsitter.TrainsitterError, match="did you mean retries"):
        remote(retrys=1)


@pytest.mark.slow
def test_a_scripts_functions_and_its_neighbours():
    Path("project").mkdir()
    Path("project/helper.py").write_text("def double(x): return 2 * x")
    code = "import helper, trainsitter\n@trainsitter.remote\ndef f(n): return helper.double(f(n - 1)) if n else 1\nprint(f(3))"
    assert subprocess.check_output(script(code, "project/main.py"), text=True) == "8\n"


@pytest.mark.slow
def test_the_executor_is_a_real_one(cli, monkeypatch):
    monkeypatch.setenv("TRAINSITTER_SLOTS", "1")
    with Executor() as pool:
        assert list(pool.map(pow, [2, 3], [5, 2])) == [32, 9]
        slow, queued, last = pool.submit(time.sleep, 999), pool.submit(abs, 1), pool.submit(abs, -7)
        wait_until(slow.running)
        with pytest.raises(concurrent.futures.TimeoutError):
            last.result(0.1)
        assert queued.cancel() and queued.cancelled() and slow.cancel()
        assert set(concurrent.futures.as_completed([slow, queued, last])) == {slow, queued, last}
    assert (last.result(), last.verdict.outcome, last.cancel(), slow.verdict.cause) == (
        7,
        "succeeded",
        False,
        "cancelled",
    )
    other = f"import trainsitter; print(trainsitter.get_future('{last.run_id}').result())"
    assert subprocess.check_output([sys.executable, "-c", other], text=True) == "7\n"
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(abs, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "options", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), {}, "native_crash"),
        (lambda: time.sleep(999), {"timeout": 1}, "time_limit"),
        (lambda: sys.exit(0), {}, "user_code"),
    ],
)
def test_with_no_exception_to_bring(fault, options, cause):
    with pytest.raises(RemoteFunctionError) as caught:
        remote(**options)(fault)()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.message, copy.verdict.cause) == (RemoteFunctionError, caught.value.message, cause)
    assert copy.verdict.exit_code != 0


@pytest.mark.slow
def test_what_would_not_pickle_is_named(cli):
    class Stubborn(Exception):
        def __reduce_ex__(self, protocol):
            raise TypeError("no")

        def __new__(cls, word):
            return super().__new__(cls)

        __setattr__ = None

    with pytest.raises(SerializationError, match="argument 'guard'"):
        remote(lambda lr, guard: 0)(1, threading.Lock())
    assert cli.json("ls") == []
    with pytest.raises(SerializationError, match="the result"):
        remote(lambda: threading.Lock())()
    with pytest.raises(SerializationError, match=r"(?s)Stubborn: why.*Traceback"):
        remote(lambda: throw(Stubborn("why")))()
    with pytest.raises(ServiceError, match="NVML sees none"):
        remote(gpus=99)(abs)(1)


def test_a_class_that_the_caller_lacks_arrives_as_text():
    Path("only").mkdir()
    Path("only/theirs.py").write_text("class Odd(Exception): pass\ndef fail(): raise Odd('peculiar')")
    with pytest.raises(DeserializationError, match=r"(?s)No module named 'theirs'.*Odd: peculiar.*theirs\.py"):
        remote(env={"PYTHONPATH": "only"})(lambda: __import__("theirs").fail())()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("swap", "tampered"),
        ("another's", "tampered"),
        ("cut", "corrupt"),
        ("python", r"Python 2\.7"),
        ("key", "your key"),
    ],
)
def test_a_payload_that_we_did_not_sign_is_never_loaded(cli, monkeypatch, change, message):
    with Executor() as pool:
        future, other = pool.submit(abs, 1), pool.submit(abs, 2)
    folder, others = (Path("home/runs", each.run_id, "results") for each in (future, other))
    data, metadata = (folder / "payload.pkl").read_bytes(), json.loads((folder / "metadata.json").read_text())
    if change == "swap":
        metadata["sha256_hash"] = hashlib.sha256(data := pickle.dumps(Trap())).hexdigest()
    elif change == "another's":
        data, metadata = (others / "payload.pkl").read_bytes(), json.loads((others / "metadata.json").read_text())
    elif change == "key":
        monkeypatch.setenv("TRAINSITTER_SIGNING_KEY", "somebody else's key")
    (folder / "payload.pkl").write_bytes(data[:-1] if change == "cut" else data)
    (folder / "metadata.json").write_text(
        json.dumps(metadata | {"python_version": "2.7.1"} if change == "python" else metadata)
    )
    with pytest.raises(DeserializationError, match=message):
        trainsitter.get_future(future.run_id).result()
    assert cli("show", future.run_id).returncode == cli("diagnose", folder.parent).returncode == 0
    assert not Path("sprung").exists() and Path("config/trainsitter/signing.key").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_on_several_ranks_the_culprits_exception_is_raised():
    def fit(culprit):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        if dist.get_rank() == culprit:
            raise Custom(1, shard="mine")
        dist.barrier()
        return total.item(), dist.get_rank()

    with pytest.raises(Custom) as caught:
        remote(nproc=3)(fit)(2)
    assert "on rank 2" in caught.value.__notes__[0]
    assert remote(nproc=2)(lambda: (os.environ["RANK"], os.environ["WORLD_SIZE"]))() == ("0", "2")


@pytest.mark.slow
def test_on_slurm(slurm):
    with Executor(on="slurm") as pool:
        good, bad = pool.submit(lambda: os.environ["SLURMD_NODENAME"]), pool.submit(lambda: throw(Custom(1, shard="a")))
    assert good.result() in ("n1", "n2") and bad.exception().shard == "a"
    with pytest.raises(ServiceError, match="Slurm refused"):
        remote(on="slurm", slurm_options=["--partition=none"])(abs)(1)


SAGEMAKER_READS = """
    import sys, boto3
    from sagemaker.core.helper.session_helper import Session
    from sagemaker.core.remote_function.core.serialization import deserialize_exception_from_s3
    raise deserialize_exception_from_s3(Session(boto3.Session(region_name="us-east-1")), sys.argv[1])
"""


@pytest.mark.slow
def test_in_s3_with_kms_where_sagemaker_can_read_it(minio, monkeypatch):
    with Executor(store="s3://bkt/calls", kms_key="test-key") as pool:
        good, bad = pool.submit(abs, -2), pool.submit(lambda: {}["label"])
    assert (good.result(), type(bad.exception())) == (2, KeyError) and not list(Path("home").rglob("*.pkl"))
    for name in ("function", "arguments", "exception"):
        assert "arn:aws:kms:test-key" in minio.curl(f"bkt/calls/{bad.run_id}/{name}/payload.pkl", "--head")
    Path("sdk.yaml").write_text("SchemaVersion: '1.0'\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n")
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", "sdk.yaml")
    done = subprocess.run(
        [*script(SAGEMAKER_READS), f"s3://bkt/calls/{bad.run_id}/exception"], capture_output=True, text=True
    )
    assert done.stderr.endswith("KeyError: 'label'\n") and "in <lambda>" in done.stderr


@pytest.mark.parametrize(("errno", "code"), [(28, 28), (0, 1), (256, 1), (-3, 1), (None, 1), ("x", 1)])
def test_handle_error_never_gives_0(errno, code):
    assert trainsitter.handle_error(OSError(errno, "why"), "store") == code
    assert json.loads(Path("store/exception/metadata.json").read_text())["version"] == "2023-04-24"


def test_handle_errors_two_parts_do_not_depend_on_each_other(monkeypatch):
    dead = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_ACCESS_KEY_ID": "a",
        "AWS_SECRET_ACCESS_KEY": "b",
    }
    for name, value in (dead | {"TRAINING_JOB_NAME": "j", "SAGEMAKER_BASE_DIR": "ml"}).items():
        monkeypatch.setenv(name, value)
    assert trainsitter.handle_error(ValueError("no labels"), "s3://bkt/job") == 1
    assert "ValueError: no labels" in Path("ml/output/failure").read_text()
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", os.devnull)
    assert trainsitter.handle_error(Locked(), "store") == 1 and Path("store/exception/payload.pkl").exists()
