"""The recipes run from their own text, and do what they promise."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from harness import TRAINSITTER, free_port, wait_until
from support import ROOT, script

pytestmark = pytest.mark.slow

TRAIN = """
    import argparse, os, pathlib, time
    parser = argparse.ArgumentParser()
    for flag in ("--resume", "--lr", "--seed"):
        parser.add_argument(flag)
    options, fault = parser.parse_args(), os.environ.get("FAULT")
    rank, last = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)) - 1
    print(f"cards [{os.environ.get('CUDA_VISIBLE_DEVICES')}]\\nstep 1 loss {options.lr or 1}")
    if fault and not options.resume:
        if rank != last:
            time.sleep(200)
        os.makedirs("out", exist_ok=True)
        pathlib.Path("out/step-1.pt").write_text("weights")
        os.kill(os.getpid(), 9) if fault == "kill" else {}["label"]
"""
TRANSFORMERS = """
    import os, torch
    from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainerCallback, TrainingArguments
    parser = HfArgumentParser(TrainingArguments)
    parser.set_defaults(max_steps=520, use_cpu=True, report_to="none", disable_tqdm=True, logging_steps=10)
    (args,) = parser.parse_args_into_dataclasses()
    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 510 and not args.resume_from_checkpoint:
                os.kill(os.getpid(), 9)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    samples = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
    trainer = Trainer(model, args, train_dataset=samples, callbacks=[Kill()])
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
"""
LIGHTNING = """
    import argparse, os, lightning, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--ckpt_path")
    args = parser.parse_args()
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            if self.global_step == 15 and not args.ckpt_path:
                os.kill(os.getpid(), 9)
            return self.layer(batch).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(10, 2))
    lightning.Trainer(max_steps=20).fit(Model(), ckpt_path=args.ckpt_path)
"""
FAULTS = ["crash", pytest.param("kill", marks=pytest.mark.exhaustive)]


@pytest.fixture(autouse=True)
def job(isolated, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(TRAINSITTER).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    script(TRAIN, "train.py")


def recipe(heading, changes=None):
    """Gives the script under the heading, with the changes that this machine needs."""
    text = re.search(rf"(?ms)^## {heading}\n.*?^```sh\n(.*?)^```", (ROOT / "docs/recipes.md").read_text())[1]
    for old, new in (changes or {}).items():
        assert old in text
        text = text.replace(old, new)
    return text


def shell(text):
    return subprocess.run(["bash", "-c", text], stdin=subprocess.DEVNULL, capture_output=True, text=True)


def assert_the_fault_was_handled(run, mail, fault, rank):
    """A bug is reported without a restart, and a kill is restarted from the checkpoint."""
    if fault == "crash":
        assert (run["attempts"], run["verdict"]["culprit"]["rank"]) == (1, rank), run["verdict"]
        assert run["verdict"]["location"]["file"].endswith("train.py")
        assert any(each["source"] == "probe" for each in run["verdict"]["evidence"])
    else:
        assert (run["state"], run["attempts"], run["last_attempt"]["checkpoint"]) == ("succeeded", 2, "out/step-1.pt")
    subject = f"KeyError on rank {rank}" if fault == "crash" else "succeeded"
    wait_until(lambda: any(subject in each["Subject"] for each in mail.mails))


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS)
def test_one_gpu_box(cli, gpus, mail, monkeypatch, fault):
    monkeypatch.setenv("FAULT", fault)
    done = shell(recipe("One GPU box"))
    assert re.search(r"cards \[\d,\d\]", done.stdout), done.stderr
    assert_the_fault_was_handled(cli.last(), mail, fault, rank=1)


def test_a_shared_lab_server(gpus, mail):
    for card in range(6):
        gpus(card, used=30_000)
    done = shell("set -e\ntrainsitter run --name earlier -- echo step 1 loss 0.1\n" + recipe("A shared lab server"))
    assert "earlier" not in done.stdout
    assert done.returncode == 0, done.stderr
    assert re.findall(r"\b(?:1e-3|3e-4)\b", done.stdout)[-4:] == ["3e-4", "3e-4", "1e-3", "1e-3"], done.stdout
    logs = "".join(file.read_text() for file in Path("home/runs").glob("*/**/output.log"))
    assert len(cards := re.findall(r"cards \[(.*)\]", logs)) == 4 and set(cards) <= {"6", "7"}
    assert len(wait_until(lambda: mail.mails)) == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_slurm_on_many_nodes(cli, slurm, mail, monkeypatch, fault):
    monkeypatch.setenv("FAULT", fault)
    changes = {
        "--gpus-per-node=8 --cpus-per-task=64": "--cpus-per-task=8",
        "--nproc-per-node 8": "--nproc-per-node 2",
        "$first_node:29500": f"127.0.0.1:{free_port()}",
    }
    Path("job.sh").write_text(recipe("Slurm on many nodes", changes))
    assert slurm("sbatch", "job.sh")
    slurm.wait_until_idle()
    assert_the_fault_was_handled(cli.last(), mail, fault, rank=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fault", "code", "text"), [("crash", 42, "KeyError"), ("kill", 75, "SIGKILL")])
def test_kubernetes(fault, code, text):
    _, manifest = yaml.safe_load_all((ROOT / "docs/examples/indexed-job.yaml").read_text())
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    command = [word.replace("$(JOB_COMPLETION_INDEX)", "0") for word in container["command"] + container["args"]]
    Path("termination-log").touch()
    pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "TRAINSITTER_TERMINATION_LOG": "termination-log"}
    pod |= {"PET_NNODES": "1", "PET_MASTER_PORT": str(free_port()), "FAULT": fault}
    assert subprocess.run(command, env=os.environ | pod).returncode == code
    assert text in Path("termination-log").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("heading", "code", "checkpoint", "step"),
    [("Transformers", TRANSFORMERS, "out/checkpoint-500", 520), ("Lightning", LIGHTNING, "step=10.ckpt", 20)],
    ids=["transformers", "lightning"],
)
def test_a_trainer_resumes(cli, mail, monkeypatch, heading, code, checkpoint, step):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script(code, "train.py")
    done = shell(recipe(heading))
    assert done.returncode == 0, done.stderr
    last = cli.last()["last_attempt"]
    assert (last["number"], last["step"]) == (2, step) and last["checkpoint"].endswith(checkpoint)
    assert "succeeded" in mail.mails[-1]["Subject"]


def test_sagemaker(gpus, tmp_path, monkeypatch):
    for folder in ("code", "input/config", "output"):
        Path(folder).mkdir(parents=True)
    Path("train.py").rename("code/train.py")
    Path("input/config/resourceconfig.json").write_text(
        json.dumps({"current_host": "localhost", "hosts": ["localhost"]})
    )
    for name, value in {"TRAINING_JOB_NAME": "sft", "SAGEMAKER_BASE_DIR": str(tmp_path), "FAULT": "crash"}.items():
        monkeypatch.setenv(name, value)
    assert shell(recipe("SageMaker", {"/opt/ml": str(tmp_path)})).returncode == 1
    assert "KeyError on rank 7" in Path("output/failure").read_text()
    assert "KeyError" in Path("output/data/trainsitter/localhost/output.log").read_text()


def test_modelarts(tmp_path, monkeypatch):
    for folder in ("code", "log"):
        Path(folder).mkdir()
    Path("train.py").rename("code/train.py")
    platform = {"MA_VJ_NAME": "ma-job-1", "MA_CURRENT_INSTANCE_NAME": "worker-0", "FAULT": "crash"}
    for name, value in (platform | {"MA_JOB_DIR": str(tmp_path), "MA_MOUNT_PATH": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    assert shell(recipe("ModelArts")).returncode == 1
    assert "KeyError" in Path("log/trainsitter-worker-0.log").read_text()
