"""Warnings of spikes and divergence."""

import math
import random
import subprocess

import pytest
from harness import wait_until
from support import script

from trainsitter.supervise.monitors.spikes import SpikeMonitor


def usual(step):
    return 2 + 8 * math.exp(-step / 60)


def rises(metrics_at, seed):
    monitor, noise = SpikeMonitor(), random.Random(seed)
    for step in range(1, 700):
        monitor.add(step, step, metrics_at(step, noise), is_overall_loss=True)
    return monitor.rises


HEALTHY = {
    "smooth": lambda n, r: {"loss": usual(n) + r.gauss(0, 0.03)},
    "small batches": lambda n, r: {"loss": usual(n) * r.lognormvariate(0, 0.8), "grad_norm": r.lognormvariate(0, 1)},
    "a short spike": lambda n, r: {"loss": usual(n) + r.gauss(0, 0.03) + 6 * (400 <= n < 412)},
    "a slow recovery": lambda n, r: {"loss": usual(n) + r.gauss(0, 0.03) + (n >= 400) * 6 * math.exp((400 - n) / 60)},
    "converged": lambda n, r: {"loss": math.exp(-n / 20) + (1e-4 if n > 400 else 1e-6) * r.uniform(1, 2)},
    "a drifting norm": lambda n, r: {"grad_norm": (0.1 + n / 200) * r.lognormvariate(0, 0.1)},
    "a policy": lambda n, r: {"loss": r.gauss(n / 7000, 0.02), "reward": r.gauss(n / 100, 1)},
    "a growing penalty": lambda n, r: {"loss": n * 1e-5 * r.lognormvariate(0, 0.2), "reward": r.random()},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_raises_nothing(name):
    assert [rise for seed in range(10) for rise in rises(HEALTHY[name], seed)] == []


@pytest.mark.parametrize(
    ("metrics_at", "name", "latest", "is_growing"),
    [
        (lambda n, r: {"loss": (usual(n) + 2 * (n >= 400)) * r.gauss(1, 0.03)}, "loss", 400, False),
        (lambda n, r: {"loss": usual(n) * (1 + 4 * (n >= 400)) * r.lognormvariate(0, 0.2)}, "loss", 400, False),
        (lambda n, r: {"loss": usual(n) * 1.02 ** max(0, n - 400) * r.gauss(1, 0.02)}, "loss", 410, True),
        (lambda n, r: {"grad_norm": (30 if n >= 400 else 1) * r.lognormvariate(0, 0.2)}, "grad_norm", 400, False),
    ],
)
def test_a_lasting_rise_is_found_with_its_step(metrics_at, name, latest, is_growing):
    for seed in range(10):
        (rise,) = rises(metrics_at, seed)
        assert (rise.name, rise.is_growing) == (name, is_growing) and 397 <= rise.step <= latest


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--checkpoint", "*.pt"]])
def test_the_warning_names_the_last_checkpoint_before(cli, options):
    job = script(f"""
        import pathlib
        for step in range(1, 200):
            print("step", step, "loss", 2 + step % 3 / 50 + 5 * (step >= 120))
            if step % 50 == 0:
                input()
                pathlib.Path(f"{{step}}.pt").write_text("weights")
                if {not options}:
                    print(f"Saved checkpoint to {{step}}.pt")
    """)
    run = cli.start("run", *options, "--", *job, stdin=subprocess.PIPE)
    for step in (50, 100, 150):  # A silent save is placed among the steps by its time, so they must have been read.
        wait_until(lambda step=step: cli.last()["step"] == step)
        print(file=run.stdin, flush=True)
    run.communicate()
    assert cli.last()["verdict"]["warnings"] == [
        "the loss spiked from 2.02 to 7.02 at step 120 and has not recovered; the last checkpoint before it is 100.pt"
    ]


def test_the_next_fold_is_no_spike():
    monitor = SpikeMonitor()
    for level in (0.1, 0.4):
        for epoch in range(60):
            monitor.add(0, None, {"epoch": epoch}, is_overall_loss=True)
            monitor.add(0, None, {"loss": level}, is_overall_loss=True)
    assert monitor.rises == []
