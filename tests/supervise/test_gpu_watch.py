"""The real nvidia-ml-py, against a stand-in for the driver's library."""

from pathlib import Path

import pytest
from harness import wait_until
from support import script

from trainsitter.diagnosis.pipeline import explain
from trainsitter.logs.sources import expand

JOB = """
    import os, time
    print(os.getpid())
    while not os.path.exists("go"):
        time.sleep(0.02)
    raise RuntimeError("CUDA error: unspecified launch failure")
"""


def start_on_card_3(cli, gpus, *options):
    run = cli.start("run", *options, "--", *script(JOB))
    pid = run.stdout.readline()
    wait_until(lambda: "gpu" in cli.last()["resources"])
    gpus(3, pid=pid, used=2048, busy=90)
    wait_until(lambda: cli.last()["resources"]["gpu"] == 90)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "said", "cause"),
    [
        ({"xid": 79}, "GPU 3 reported Xid 79", "gpu_hardware"),
        ({"xid": 31}, "GPU 3 reported Xid 31", "gpu_fault"),
        ({"recovery": 1}, "GPU 3 has fallen off the bus or needs a reset", "gpu_hardware"),
        ({"ecc": 1}, "GPU 3 had an uncorrectable ECC error", "gpu_hardware"),
    ],
)
def test_an_event_on_the_jobs_card_is_a_warning_and_explains_its_death(cli, gpus, event, said, cause):
    run = start_on_card_3(cli, gpus)
    gpus(0, xid=48)  # somebody else's
    gpus(3, **event)
    assert said in run.stderr.readline()
    Path("go").touch()
    assert "GPU 0" not in run.communicate()[1]
    assert (cli.last()["cause"], cli.last()["resources"]["gpu_memory"]) == (cause, 2 << 30)


@pytest.mark.slow
def test_a_retry_waits_for_the_gpus_memory(cli, gpus):
    run = start_on_card_3(cli, gpus, "--retries=1", "--backoff=0")
    Path("go").touch()
    wait_until(lambda: "restarting" in run.stderr.readline())
    assert [cli.last()["attempts"] for _ in range(5)] == [1] * 5
    gpus(3, pid=0, used=0)
    run.communicate()
    assert cli.last()["attempts"] == 2


@pytest.mark.slow
def test_a_driver_that_blocks_holds_nothing_up(cli, gpus):
    gpus(0, blocks=1)
    assert cli("run", "--", "sh", "-c", "sleep 1; exit 3").returncode == 3


def start_unseen(cli, ending):
    """A job none of whose pids NVML shows: it runs on the CPU, or in a container."""
    run = cli.start("run", "--", "sh", "-c", f"until [ -e go ]; do sleep 0.02; done; {ending}")
    wait_until(lambda: any("gpu" in each["resources"] for each in cli.json("ls")))
    return run


def finish(cli, run):
    Path("go").touch()
    said = run.communicate()[1]
    return cli.last()["cause"], said


CRASH = "kill -SEGV $$"
GPU_FAULT = "echo 'RuntimeError: CUDA error: unspecified launch failure'; exit 1"


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "cause"), [(CRASH, "native_crash"), (GPU_FAULT, "gpu_fault")])
def test_a_card_that_was_dead_before_the_job_is_not_blamed(cli, gpus, ending, cause):
    gpus(1, error=15)
    found, said = finish(cli, start_unseen(cli, ending))
    assert found == cause and "GPU 1" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "ending", "cause"),
    [
        ({}, CRASH, "native_crash"),
        ({"pid": 1, "used": 4096}, CRASH, "native_crash"),
        ({"pid": 1 << 23, "used": 4096}, CRASH, "gpu_hardware"),  # a pid of another namespace
        ({}, GPU_FAULT, "gpu_hardware"),
    ],
)
def test_a_card_that_dies_is_blamed_only_if_the_job_may_have_used_it(cli, gpus, use, ending, cause):
    run = start_unseen(cli, ending)
    if use:
        gpus(1, **use)
        wait_until(lambda: cli.last()["resources"]["gpu_memory"])
    gpus(1, error=15)
    assert finish(cli, run)[0] == cause


RESET = [46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158]
NO_RESET = [13, 31, 63, 92, 121, 137, 144, 145, 149, 150, 154, 157]


def cause_in_a_log(rules, text):
    Path("dmesg.log").write_text(f"NVRM: Xid (PCI:0000:3b:00): {text}\n")
    return explain(expand([Path("dmesg.log")]), rules).cause


@pytest.mark.slow
def test_an_xid_means_the_same_live_and_in_a_log(cli, gpus, rules):
    run = cli.start("run", "--gpus=8", "--", "sh", "-c", "until [ -e go ]; do sleep 0.02; done")
    wait_until(lambda: any("gpu" in each["resources"] for each in cli.json("ls")))
    codes, fatal = RESET + NO_RESET, []
    for start in range(0, len(codes), 8):
        batch = codes[start : start + 8]
        for card, code in enumerate(batch):
            gpus(card, xid=code)
        warnings = [run.stderr.readline() for _ in batch]
        fatal += [code for code in batch if any(f"Xid {code}; save" in warning for warning in warnings)]
    finish(cli, run)
    assert fatal == RESET
    assert [code for code in codes if cause_in_a_log(rules, f"{code}, pid=1234") == "gpu_hardware"] == RESET


@pytest.mark.parametrize(
    ("text", "fatal"),
    [
        ("149, NETIR_LINK_EVT Fatal XC0 i0 Link 00", True),
        ("145, RLW_CTRL Nonfatal XC0 i0 Link 00", False),
        ("154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", True),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", False),
    ],
)
def test_some_xids_are_fatal_only_by_their_details(rules, text, fatal):
    assert (cause_in_a_log(rules, text) == "gpu_hardware") == fatal
