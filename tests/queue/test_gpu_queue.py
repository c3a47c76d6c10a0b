"""Finding GPUs: the real nvidia-ml-py, against a stand-in for the driver with eight cards."""

import os
import sys
from pathlib import Path

import pytest
from harness import wait_until
from support import script

GATED = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES" > "got-$0"; until [ -e "go-$0" ] || [ -e go ]; do sleep 0.02; done']


def cards(name):
    text = wait_until(lambda: Path(f"got-{name}").exists() and Path(f"got-{name}").read_text())
    return [int(number) for number in text.split(",")]


def waits_for(cli, run_id, words):
    return wait_until(lambda: words in (cli.json("show", run_id.strip())["waiting_for"] or ""))


@pytest.mark.slow
def test_only_free_healthy_cards_are_given(cli, gpus, monkeypatch):
    gpus(0, pid=4242, used=300)
    gpus(1, used=9000)
    gpus(2, busy=90)
    gpus(3, error=15)
    gpus(4, ecc=2)
    gpus(5, mig=1)
    assert [card["free"] for card in cli.json("gpus")] == [False] * 6 + [True] * 2
    assert "in use by pid 4242" in cli("gpus").stdout
    Path("go").touch()
    cli("run", "--gpus=2", "--", *GATED, "a")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,0")
    cli("run", "--gpus=1", "--", *GATED, "b")
    assert (cards("a"), cards("b"), len(cli.last()["gpus"])) == ([6, 7], [7], 1)
    for options in (["--gpus=3"], ["--devices=6"], ["--gpu-memory=1T"], ["--devices=9"]):
        assert cli("run", *options, "--", "true").returncode == 125


NUMBERING = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"']


@pytest.mark.slow
def test_the_job_gets_numbers_in_the_order_that_it_came_with(cli, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-00000002,3")
    assert cli("run", "--gpus=2", "--", *NUMBERING).stdout == "5,2 PCI_BUS_ID\n"
    assert cli("run", "--", *NUMBERING).stdout == "5,GPU-00000002,3 \n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card_2", "variables", "leased", "number"),
    [
        ({"fast": 1}, {"CUDA_VISIBLE_DEVICES": "0"}, 2, 2),
        ({"fast": 1}, {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, 0, 0),
        ({"fast": 1}, {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, 1, 1),
        ({"error": 15}, {"CUDA_VISIBLE_DEVICES": "GPU-00000004"}, 4, 3),
    ],
)
def test_numbers_are_cudas_where_they_differ_from_nvmls(cli, gpus, nvml_library, card_2, variables, leased, number):
    Path("libcuda.so.1").symlink_to(nvml_library / "libnvidia-ml.so.1")
    gpus(2, **card_2)
    environment = os.environ | variables | {"LD_LIBRARY_PATH": f"{nvml_library}:{Path.cwd()}"}
    assert cli("run", "--gpus=1", "--", *NUMBERING, env=environment).stdout == f"{number} PCI_BUS_ID\n"
    assert cli.last()["gpus"][0].startswith(f"GPU-0000000{leased}-")


@pytest.mark.slow
def test_deepspeeds_launcher_accepts_the_leased_cards(cli, gpus, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("LOCAL_SIZE", "8")  # the number of devices that DeepSpeed then sees
    script("import os\nopen('got-' + os.environ['RANK'], 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])")
    deepspeed = [sys.executable, "-m", "deepspeed.launcher.runner", "job.py"]
    done = cli("run", "--gpus=2", "--devices=3,6", "--", *deepspeed)
    assert done.returncode == 0, done.stderr
    assert cards(0) == cards(1) == [3, 6]


@pytest.mark.slow
def test_only_the_card_that_nvml_blames_is_set_aside(cli, gpus):
    run = cli.start("run", "--gpus=2", "--", "sh", "-c", "until [ -e go ]; do sleep 0.02; done; kill -SEGV $$")
    wait_until(lambda: any("gpu" in each["resources"] for each in cli.json("ls")))
    gpus(1, xid=79)
    assert "GPU 1 reported Xid 79" in run.stderr.readline()
    Path("go").touch()
    run.communicate()
    assert [card["free"] for card in cli.json("gpus")[:2]] == [True, False]


@pytest.mark.slow
def test_run_waits_says_what_for_and_watches_before_it_takes(cli, gpus):
    gpus(0, pid=4242, used=9000, busy=80)
    run = cli.start("run", "--gpus=1", "--devices=0", "--gpu-window=2", "--timeout=1m", "--", *GATED, "a")
    assert "waiting for 1 GPU, with 0 free (GPU 0: in use by pid 4242" in run.stderr.readline()
    wait_until(lambda: cli.last()["state"] == "waiting")
    gpus(0, used=0, busy=0, pid=0)
    wait_until(lambda: "busy a moment ago" in run.stderr.readline())
    assert cards("a") == [0]
    Path("go").touch()
    assert run.wait() == 0


@pytest.mark.slow
def test_a_lease_holds_across_homes_and_goes_with_its_holder(cli, gpus):
    holder = cli.start(
        "run", "--gpus=1", "--devices=2", "--", *GATED, "a", env=os.environ | {"TRAINSITTER_HOME": "other"}
    )
    cards("a")
    assert len(cli.json("gpus")[2]["holders"]) == 1 and Path("leases").stat().st_mode & 0o1777 == 0o1777
    waits_for(cli, cli("submit", "--devices=2", "--", *GATED, "b").stdout, "leased to")
    holder.kill()
    assert cards("b") == [2]


@pytest.mark.slow
def test_a_sweep_fills_every_card_once(cli, gpus):
    ids = cli("submit", "--gpus=1", "--sweep=n=0,1,2,3,4,5,6,7,8", "--", *GATED, "{n}").stdout.split()
    assert sorted(cards(name)[0] for name in range(8)) == list(range(8)) and waits_for(cli, ids[8], "0 free")
    Path("go-5").touch()
    assert cards(8) == cards(5)


def test_jobs_share_a_card_by_declared_need(cli, gpus):
    ids = cli("submit", "--devices=1", "--gpu-memory=30G", "--sweep=n=a,b,c", "--", *GATED, "{n}").stdout.split()
    assert cards("a") == cards("b") == [1] and waits_for(cli, ids[2], "only 20 GiB to spare")


@pytest.mark.slow
def test_a_large_job_is_not_starved_but_holds_nobody_back_for_a_strangers_card(cli, gpus):
    def submit(name, count, devices):
        return cli("submit", f"--gpus={count}", f"--devices={devices}", "--", *GATED, name).stdout

    gpus(2, pid=4242, used=9000)
    submit("hopeless", 3, "0,1,2")
    submit("first", 1, "0,1")
    cards("first")
    submit("large", 2, "0,1")
    waits_for(cli, submit("small", 1, "0,1"), "kept for an earlier job")
    Path("go-first").touch()
    assert cards("large") == [0, 1] and not Path("got-small").exists()


@pytest.mark.slow
def test_a_blamed_card_is_set_aside_and_the_retry_goes_elsewhere(cli, gpus):
    job = script("""
        import os
        print(os.environ["CUDA_VISIBLE_DEVICES"])
        if os.environ["TRAINSITTER_ATTEMPT"] == "1":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """)
    assert cli("run", "--gpus=1", "--retries=1", "--backoff=0", "--", *job).stdout == "0\n1\n"
    assert cli.json("gpus")[0]["reason"].startswith("set aside: run")
    assert cli.json("gpus", "--release=0")[0]["free"]


def test_cards_that_tell_nothing_are_still_leased(cli, gpus):
    gpus(0, error=3)
    assert "not supported" in cli("gpus").stderr
    assert cli("run", "--gpus=1", "--devices=0", "--", "true").returncode == 0


@pytest.mark.slow
def test_a_driver_that_blocks_holds_up_no_cpu_job(cli, gpus):
    cli("pause")
    waiting = cli("submit", "--gpus=1", "--", "true").stdout
    gpus(0, blocks=1)
    cli("resume")
    assert cli("wait", cli("submit", "--gpus=0", "--", "true").stdout.strip()).returncode == 0
    waits_for(cli, waiting, "NVIDIA driver")
    gpus(0, blocks=0)
    assert cli("wait").returncode == 0
