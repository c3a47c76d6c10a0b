"""Real distributed jobs, on the CPU, over gloo."""

import random
import sys
from pathlib import Path

import psutil
import pytest
from faults import CAUSES
from harness import JOBS, free_port, marked_line, memory_cgroup, torchrun
from support import script

pytestmark = pytest.mark.slow
DDP = JOBS / "ddp.py"


def blamed(verdict):
    return (
        verdict["cause"],
        verdict["culprit"] and verdict["culprit"]["rank"],
        verdict["location"] and verdict["location"]["line"],
    )


@pytest.mark.parametrize("fault", CAUSES)
def test_one_fault_on_one_rank(cli, fault):
    rank = random.Random(fault).randrange(3)
    with memory_cgroup(100 << 20) as cgroup:
        if fault == "oom" and cgroup is None:
            pytest.skip("memory cgroups cannot be made here")
        job = torchrun(3, DDP, f"--fault={fault}", f"--rank={rank}", f"--cgroup={cgroup}", "--collective-timeout=15")
        done = cli("run", "--", *job)
    verdict = cli.last()["verdict"]
    cause, culprit, line = blamed(verdict)
    assert cause == CAUSES[fault]
    assert culprit == rank or (fault == "skipped_collective" and culprit is None)
    assert marked_line(DDP, fault) in (line, None)
    assert culprit is None or verdict["victims"] == sorted({0, 1, 2} - {rank})
    assert done.returncode == 1 and len(done.stderr[done.stderr.rindex("✗") :].splitlines()) <= 20


@pytest.mark.parametrize("restarts", [0, 1])
def test_the_traceback_in_torchruns_summary_is_not_another_attempt(cli, restarts):
    Path("job.py").write_text("print('step 1 loss 0.5', flush=True)\n{}['label']\n")
    verdict = cli.verdict(torchrun(1, f"--max-restarts={restarts}", "job.py"))
    assert verdict["warnings"] == ["An earlier attempt ended with: KeyError: 'label' at job.py:2"] * restarts


def test_a_healthy_job(cli):
    done = cli("run", "--", *torchrun(2, DDP))
    run = cli.last()
    assert (done.returncode, run["state"], run["step"], run["verdict"]["warnings"]) == (0, "succeeded", 11, [])


def test_stopping_torchrun_leaves_no_worker(cli):
    job = cli.start("run", "--", *torchrun(2, DDP, "--steps=1000000"))
    job.stdout.readline()
    tree = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    job.communicate()
    assert (job.returncode, cli.last()["cause"], cli.last()["verdict"]["warnings"]) == (143, "cancelled", [])
    assert not any(process.is_running() for process in tree)


@pytest.mark.parametrize("clean_up", ["dist.barrier()", "time.sleep(100)"])
def test_an_exception_that_is_never_printed(cli, clean_up):
    script(f"""
        import datetime, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        quick = dist.new_group(timeout=datetime.timedelta(seconds=5))
        try:
            if dist.get_rank() == 1:
                raise KeyError("lost")
            dist.all_reduce(torch.ones(1), group=quick)
        finally:
            if dist.get_rank() == 1:
                {clean_up}
    """)
    assert blamed(cli.verdict(torchrun(2, "job.py"))) == ("user_code", 1, 6)


@pytest.mark.parametrize(("fault", "cause"), [("1 / 0", "user_code"), ("os.kill(os.getpid(), 9)", "killed")])
def test_mp_spawn(cli, fault, cause):
    verdict = cli.verdict(
        script(f"""
        import os, torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", init_method="tcp://127.0.0.1:{free_port()}", rank=rank, world_size=3)
            dist.barrier()
            if rank == 1:
                {fault}
            dist.all_reduce(torch.ones(1))
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=3)
    """)
    )
    assert blamed(verdict) == (cause, 1, 6 if cause == "user_code" else None)
    assert verdict["victims"] == [0, 2]


def test_accelerate(cli):
    script("""
        import accelerate, torch
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.wait_for_everyone()
        if accelerator.process_index == 1:
            raise ValueError("bad batch")
        accelerator.reduce(torch.ones(1))
    """)
    launcher = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2"]
    verdict = cli.verdict([*launcher, "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", "job.py"])
    assert blamed(verdict) == ("user_code", 1, 5)


@pytest.mark.parametrize(("fault", "cause"), [("1 / 0", "user_code"), ("os.kill(os.getpid(), 9)", "killed")])
def test_lightnings_own_launcher(cli, fault, cause):
    verdict = cli.verdict(
        script(f"""
        import os, lightning, torch
        class Model(lightning.LightningModule):
            def training_step(self, batch, index):
                if (self.global_rank, index) == (1, 3):
                    {fault}
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        model = Model()
        model.layer = torch.nn.Linear(4, 1)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 4)))
    """)
    )
    assert blamed(verdict) == (cause, 1, 5 if cause == "user_code" else None)
