"""Steps, metrics, NaN and gauges of live jobs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import memory_cgroup, wait_until
from support import script

from trainsitter.hardware.resource_monitor import Trend
from trainsitter.model.curves import Curve, Curves
from trainsitter.supervise.monitors.progress import ProgressMonitor


@pytest.mark.parametrize(
    ("text", "step", "total", "metrics"),
    [
        ("step 10 loss 0.3", 10, None, {"loss": 0.3}),
        ("batch=32 step=9 loss=0.3 overflow=0 tps: 1,234", 9, None, {"loss": 0.3, "overflow": 0, "tps": 1234}),
        ('{"step": 10, "max_steps": 100, "loss": 1, "failed": false}', 10, 100, {"loss": 1}),
        ("Train Epoch: 1 [640/60000 (1%)] Loss: 0.3", 640, None, {"loss": 0.3, "epoch": 1}),
        ("train/step=10 train/loss=2", 10, None, {"loss": 2, "train/loss": 2}),
        ("Train generator:  10%|█ | 1.00k/10.0k [00:01<00:09, 9it/s, train_loss_step=0.5]", 1000, 10000, {"loss": 0.5, "train_loss_step": 0.5}),
        ("[monitor] iteration 68 gpu_util=100 mem=3.2", None, None, {}),
        ("Gradient overflow. Skipping step 5, loss scale: 32768", None, None, {}),
        ("loss=0.3", None, None, {"loss": 0.3}),
        ('{"step": 7, "loss": 1.5, "val_acc": 0.9}', 7, None, {"loss": 1.5, "val_acc": 0.9}),
        ("\r 40%|████      | 40/100 [00:04<00:06,  9.9it/s, loss=0.25]", 40, 100, {"loss": 0.25}),
        ("Epoch 1:  50%|█████     | 5/10 [00:01<00:01, 4.9it/s, v_num=0, train_loss=0.7]", 15, None, {"loss": 0.7, "train_loss": 0.7, "epoch": 1}),
        ("\x1b[1m12/50\x1b[0m \x1b[32m━━━━\x1b[0m 1s 20ms/step - accuracy: 0.5 - loss: 0.9", 12, 50, {"accuracy": 0.5, "loss": 0.9}),
        (" iteration       20/    1000 | learning rate: 1.0E-04 | lm loss: 7.5E+00 |", 20, 1000, {"learning_rate": 1e-4, "loss": 7.5, "lm_loss": 7.5}),
        (" 10%|█ | 10/100 [00:01<00:09]\n{'loss': 2.5, 'epoch': 0.1}\n 50%|█ | 2/4 [00:00<00:00]\n", 10, 100, {"loss": 2.5, "epoch": 0.1}),
    ],
)  # fmt: skip
def test_progress_in_output(text, step, total, metrics):
    pulse = ProgressMonitor()
    pulse.observe(text.encode())
    pulse.catch_up()
    assert (pulse.tracker.step, pulse.tracker.total, pulse.tracker.metrics) == (step, total, metrics)


@pytest.mark.slow
def test_a_live_run_shows_its_pace_and_resources(cli):
    job = script("import time\nfor n in range(9999):\n    print(f'step {n}/9999 loss 0.5')\n    time.sleep(0.05)")
    run = cli.start("run", "--", *job)
    run.stdout.readline()
    shown = wait_until(
        lambda: (ran := cli.json("ls")) and ran[0]["time_left"] and "ram" in ran[0]["resources"] and ran[0]
    )
    assert shown["total"] == 9999 and shown["metrics"] == {"loss": 0.5} and shown["resources"]["ram"] > 1 << 20
    assert shown["time_left"] == pytest.approx((9999 - shown["step"]) / shown["rate"], rel=0.01)
    assert "left" in cli("ls").stdout and "RAM" in cli("show").stdout
    run.terminate()
    run.communicate()
    curves = json.loads(Path("home/runs", shown["id"], "curves.json").read_text())
    assert curves["metrics"]["loss"][-1][1:] == [cli.last()["step"], 0.5] and curves["resources"]["ram"]


API = """
    import trainsitter
    with trainsitter.phase("warm-up", timeout=5):
        pass
    for step in range(5000):
        trainsitter.progress(step, total=5000, loss=1 / 3, note="text", nothing=None)
    print("step 3 loss 0.33 acc 0.5", trainsitter.should_stop())
"""


@pytest.mark.slow
def test_reported_progress_is_exact_and_outranks_the_output(cli):
    assert cli("run", "--", *script(API)).stdout.endswith("False\n")
    run = cli.last()
    assert (run["step"], run["total"], run["metrics"]) == (4999, 5000, {"loss": 1 / 3, "acc": 0.5})


def test_reporting_is_harmless_without_a_supervisor():
    assert (
        subprocess.check_output(script(API), text=True, stderr=subprocess.STDOUT) == "step 3 loss 0.33 acc 0.5 False\n"
    )
    assert os.listdir() == ["job.py"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 0)])
def test_a_job_that_asks_is_told_to_stop_and_gets_to_save(cli, number, code):
    job = script("""
        import time, trainsitter
        print(trainsitter.should_stop())
        while not trainsitter.should_stop():
            time.sleep(0.01)
        print("saved")
    """)
    run = cli.start("run", "--", *job)
    assert run.stdout.readline() == "False\n"
    run.send_signal(number)
    assert (run.communicate()[0], run.returncode) == ("saved\n", code)


@pytest.mark.slow
def test_a_job_that_asks_but_does_not_stop_still_gets_the_signal(cli):
    run = cli.start(
        "run", "--grace=2", "--", *script("import time, trainsitter\nprint(trainsitter.should_stop())\ntime.sleep(999)")
    )
    run.stdout.readline()
    run.terminate()
    run.communicate()
    assert json.loads(next(Path("home").rglob("witness.json")).read_text())["status"] == -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize(
    "report",
    [
        "print(f'step {n} loss nan')",
        "trainsitter.progress(n, loss=float('inf'))",
        "print(f'step {n} loss nan\\nstep {n} aux_loss 0.0')",
        "print(f'step {n} loss 0.3\\nstep {n} loss nan')",
        "print({'loss': 0.0, 'grad_norm': float('nan'), 'epoch': n})",
    ],
)
def test_a_loss_that_stays_nan_is_stopped(cli, report):
    job = script(f"import time, trainsitter\nfor n in range(9999):\n    {report}\n    time.sleep(0.03)")
    verdict = cli.verdict(job, "--on-nan=stop", "--retries=2")
    assert (verdict["outcome"], verdict["cause"], verdict["exit_code"]) == ("failed", "numerics", 124)
    assert cli.last()["attempts"] == 1


@pytest.mark.slow
def test_by_default_nan_is_a_warning(cli):
    run = cli.start(
        "run",
        "--",
        *script("import os, time\nwhile not os.path.exists('go'):\n    print('loss=nan')\n    time.sleep(0.03)"),
    )
    assert "the loss has been NaN" in run.stderr.readline()
    Path("go").touch()
    run.communicate()
    assert (run.returncode, cli.last()["cause"]) == (0, "numerics")


@pytest.mark.slow
def test_skipped_steps_are_normal(cli):
    job = script(
        "import time\nfor n in range(60):\n    print('step', n, 'loss', 'nan' if n % 20 < 5 else 0.5)\n    time.sleep(0.04)"
    )
    assert cli.verdict(job, "--on-nan=stop")["outcome"] == "succeeded"


@pytest.mark.parametrize("ending", ["sys.exit(0)", "traceback.print_exc()"])
def test_an_error_swallowed_before_exit_0_is_a_warning(cli, ending):
    verdict = cli.verdict(script(f"import sys, traceback\ntry:\n    1 / 0\nexcept Exception:\n    {ending}"))
    assert verdict["outcome"] == "succeeded" and "ZeroDivisionError" in verdict["warnings"][0]


def test_a_spike_survives_thinning():
    curve = Curve()
    for step in range(200_000):
        curve.add((step, step, {77_777: 99.0, 123: None}.get(step, 1.0)))
    points = curve.points()
    assert len(points) <= 603 and {(77_777, 77_777, 99.0), (123, 123, None)} < set(points) and points[-1][1] == 199_999
    assert points == sorted(points, key=lambda point: point[0])


@pytest.mark.parametrize(
    ("free", "warned"),
    [
        (lambda t: 40_000 - t, True),
        (lambda t: 40_000 - t // 1000 * 1000, True),  # checkpoints that are all kept
        (lambda t: 1000 - t % 600 // 100 * 10, False),  # and ones that are rotated
        (lambda t: 100 if t > 5000 else 90_000, False),
        (lambda t: 10**9 - t, False),
    ],
)
def test_what_is_on_course_to_run_out(free, warned):
    trend, alarms = Trend(), 0
    for second in range(0, 20_000, 2):
        trend.add(second, free(second))
        alarms += trend.seconds_left(free(second)) is not None
    assert bool(alarms) == warned


@pytest.mark.slow
def test_a_leak_is_reported_before_the_kill(cli):
    with memory_cgroup(200 << 20) as cgroup:
        if cgroup is None:
            pytest.skip("memory cgroups cannot be made here")
        job = script(f"""
            import os, time
            open("{cgroup}/cgroup.procs", "w").write(str(os.getpid()))
            hoard = []
            for step in range(999):
                hoard.append(b"x" * (1 << 20))
                print("step", step, "loss 1")
                time.sleep(0.1)
        """)
        verdict = cli.verdict(job)
    assert verdict["cause"] == "host_oom" and "memory (RAM) is on course to run out" in verdict["warnings"][0]


@pytest.mark.slow
def test_a_filling_disk_is_reported_in_time(cli):
    os.mkdir("small")
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=40m none small && exec "$@"', "sh"]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("file systems cannot be mounted here")
    job = script("import time\nwith open('small/x', 'wb') as f:\n    while f.write(bytes(200_000)): time.sleep(0.1)")
    main = [sys.executable, "-c", "from trainsitter.cli import main; main()"]
    subprocess.run([*mounted, *main, "run", "--", *job, "--out=small/x"], capture_output=True)
    verdict = cli.last()["verdict"]
    assert verdict["cause"] == "disk_full" and "small is on course to run out" in verdict["warnings"][0]


@pytest.mark.parametrize("crowd", ["acc", "loss"])
def test_past_the_limit_of_names_known_ones_update_and_losses_have_room(crowd):
    curves = Curves()
    pulse = ProgressMonitor(curves.add)
    for step in range(1, 301):
        late = "val_loss=0.25" if step == 300 else ""
        pulse.observe(f"step {step} loss={300 - step} lr={step} class{step}_{crowd}=0.5 {late}\n".encode())
        pulse.catch_up()
    metrics = pulse.tracker.metrics
    assert (metrics["loss"], metrics["lr"], metrics["val_loss"]) == (0, 300, 0.25) and len(metrics) <= 160
    assert curves.best["val_loss"] == 0.25 and len(curves.points()) == len(curves.best) <= 32


MANY_NAMES = """
    import trainsitter
    with trainsitter.watch({target!r}):
        for step in range(1, 11):
            trainsitter.progress(step, **{{f"class{{step}}_{{n}}": 0.5 for n in range(40)}}, loss=10 - step)
"""


def test_the_limit_of_names_is_told_once(cli):
    done = cli("run", "--", *script(MANY_NAMES.format(target=None)))
    run = cli.last()
    assert (run["step"], run["metrics"]["loss"], len(run["metrics"])) == (10, 0, 128)
    assert done.stderr.count("warning: the job reports more than 128 metric names") == 1


def test_the_limit_of_names_without_a_supervisor(web):
    done = subprocess.run(script(MANY_NAMES.format(target=web.url)), capture_output=True, text=True, check=True)
    assert done.stderr.count("more than 128 metric names") == 1
    assert web.bodies[-1]["run"]["metrics"]["loss"] == 0


def test_a_loss_at_the_end_of_a_long_line_is_kept():
    pulse = ProgressMonitor()
    pulse.observe(f"step 1 {' '.join(f'class{n}_acc=0.5' for n in range(40))} loss=2\n".encode())
    pulse.catch_up()
    assert pulse.tracker.metrics["loss"] == 2 and len(pulse.tracker.metrics) == 32
