"""`--resume auto`, and runs that continue another."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from trainsitter import config
from trainsitter.store.runs import Store
from trainsitter.supervise.restarts.choice import resumption_of
from trainsitter.supervise.restarts.continuation import check_can_continue, find_continuation

PARSER = "HfArgumentParser((ModelArguments,\n TrainingArguments))"
TRANSFORMERS = ["--resume_from_checkpoint", "o/c"]
LIGHTNING = ["--ckpt_path", "o/c"]
LOGS = "lightning_logs/version_*/checkpoints/*.ckpt"
MEGATRON = "python pretrain.py --micro-batch-size 1 --save-interval 5"
JOB = """
import argparse, json, os, pathlib, time
parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--resume_from_checkpoint")
arguments = parser.parse_args()
first = int((arguments.resume_from_checkpoint or "-0").rpartition("-")[2])
for step in range(first + 1, 31):
    print(f"step {step} loss {1 / step:.4f}", flush=True)
    if step % 10 == 0:
        folder = pathlib.Path(arguments.output_dir, f"checkpoint-{step}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "training_args.bin").write_text("x")
        if step == 20 and os.environ["TRAINSITTER_ATTEMPT"] == "1":
            os.kill(os.getpid(), 9)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
"""
COMMAND = ("--", sys.executable, "t.py", "--output_dir", "out")


def chosen(command, code="", **flags):
    Path("t.py").write_text(code)
    return resumption_of(shlex.split(command), config.load({"resume": "auto"} | flags))


@pytest.mark.parametrize(
    ("command", "code", "pattern", "arguments"),
    [
        ("torchrun t.py --output_dir o", PARSER, "o/checkpoint-[0-9]*", TRANSFORMERS),
        ("sh -c 'python -m t --output-dir=\"o [1]\"'", PARSER, "o [[]1]/checkpoint-[0-9]*", TRANSFORMERS),
        ("python -m other --output_dir o --save_steps 5", "", "o/checkpoint-[0-9]*", TRANSFORMERS),
        ("trl sft --config c.yaml", "", "my out/checkpoint-[0-9]*", TRANSFORMERS),
        ("python t.py", 'add("--resume_from_checkpoint")\nA(output_dir="o")', "o/checkpoint-[0-9]*", TRANSFORMERS),
        ("python t.py fit", "LightningCLI()", LOGS, LIGHTNING),
        ("python t.py fit --trainer.default_root_dir o", "", f"o/{LOGS}", LIGHTNING),
        ("python t.py", 'import lightning\nadd("--ckpt_path")\nModelCheckpoint(dirpath="o")', "o/*.ckpt", LIGHTNING),
        (f"{MEGATRON} --save o", "", "o/iter_[0-9]*", ["--load", "o"]),
        ("bash job.sh", "", "/data/o/iter_[0-9]*", ["--load", "o"]),
    ],
)
def test_the_checkpoints_and_the_flag_are_found(command, code, pattern, arguments):
    Path("c.yaml").write_bytes(b"\xef\xbb\xbfoutput_dir: my out  # here\r\nseed: 1\r\n")
    Path("job.sh").write_text(f'ROOT=/data\nOUT="$ROOT/o"\n{MEGATRON} \\\n  --save ${{OUT}} "$@"\n')
    found = chosen(command, code)
    assert (found.patterns[0], found.arguments_for("o/c"), found.problem) == (pattern, arguments, None)
    assert found.arguments_for(None) == [] and pattern in found.choice


@pytest.mark.parametrize(
    ("command", "code", "problem"),
    [
        ("python t.py --output_dir o --save_steps 5", "import argparse", "cannot tell that"),
        ("python t.py --output_dir o", "HfArgumentParser(ScriptArguments)", "cannot tell that"),
        ("python t.py --output_dir o", 'add("--resume_from_checkpoint", action="store_true")', "cannot tell that"),
        ("python t.py --ckpt_path pretrained.pt", "", "cannot tell that"),
        ("python t.py", PARSER, "cannot tell where"),
        ("sh -c 'cd sub && python t.py --output_dir o'", PARSER, "cannot tell where"),
        ("sh -c 'python t.py --output_dir $NOT_SET'", PARSER, "cannot tell where"),
        ("python t.py fit", "LightningCLI(ModelCheckpoint(dirpath=folder))", "cannot tell where"),
        ("python t.py fit", "LightningCLI(WandbLogger())", "cannot tell where"),
        ("sh -c 'python t.py --output_dir o | tee log'", PARSER, '"$@"'),
        ("python t.py c.json", f"{PARSER}.parse_json_file()", "settings file"),
        (f"{MEGATRON} --save o --finetune", "", "--finetune"),
    ],
)
def test_what_cannot_be_worked_out_is_said_and_nothing_is_added(command, code, problem):
    found = chosen(command, code)
    assert problem in found.problem and found.arguments_for("o/c") == []


def test_the_users_own_settings_win():
    command = "python t.py --output_dir o"
    found = chosen(command, PARSER, checkpoint="mine/*")
    assert (found.patterns, found.arguments_for("o/c")) == (("mine/*",), TRANSFORMERS)
    found = chosen(command, PARSER, resume_args="--from={checkpoint}")
    assert (found.patterns[0], found.arguments_for("o/c")) == ("o/checkpoint-[0-9]*", ["--from=o/c"])


@pytest.mark.slow
def test_a_half_written_checkpoint_costs_no_retry_and_each_attempt_is_recorded(cli):
    Path("t.py").write_text(JOB)
    done = cli("run", "--resume=auto", "--retries=1", "--backoff=0", *COMMAND)
    assert done.returncode == 0 and "we add `--resume_from_checkpoint CHECKPOINT`" in done.stderr
    run = cli.last()
    assert [(past["step"], past["checkpoint"]) for past in run["history"]] == [(20, None)]
    assert run["last_attempt"] == {"number": 2, "step": 30, "checkpoint": "out/checkpoint-10"}
    shown = cli("show").stdout
    assert "(killed), to step 20" in shown and "Attempt 2 succeeded, from out/checkpoint-10 to step 30" in shown


@pytest.mark.parametrize(
    ("versions", "given"), [((1,), "lightning_logs/version_1/checkpoints/step=5.ckpt"), ((1, 2), None)]
)
def test_another_jobs_checkpoints_in_lightnings_folder_are_never_taken(cli, versions, given):
    Path("lightning_logs/version_0/checkpoints").mkdir(parents=True)
    Path("t.py").write_text(f"""
import os, pathlib
uses = "lightning", "--ckpt_path"
if os.environ["TRAINSITTER_ATTEMPT"] == "1":
    for version in {versions}:
        os.makedirs(f"lightning_logs/version_{{version}}/checkpoints")
        pathlib.Path(f"lightning_logs/version_{{version}}/checkpoints/step=5.ckpt").write_text("x")
    pathlib.Path("lightning_logs/version_0/checkpoints/step=900.ckpt").write_text("x")
    os.kill(os.getpid(), 9)
""")
    done = cli("run", "--resume=auto", "--retries=1", "--backoff=0", "--", sys.executable, "t.py")
    assert cli.last()["last_attempt"]["checkpoint"] == given and ("other jobs" in done.stderr) == (given is None)
    assert find_continuation(Store(config.load().home).find("last")) == given


@pytest.mark.slow
def test_a_run_is_continued_as_one_history(cli, monkeypatch):
    Path("t.py").write_text(JOB)
    Path("out/checkpoint-900").mkdir(parents=True)
    Path("out/checkpoint-900/trainer_state.json").write_text("{}")  # of an older run
    cli("run", *COMMAND)
    store = Store(config.load().home)
    first = store.find("last")
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("/")
        assert find_continuation(first) == "out/checkpoint-10"
        check_can_continue(first)
    code = f"""
from trainsitter import config
from trainsitter.supervise.entry import supervise
flags = {{"continues": {first.id!r}}}
supervise({first.command!r}, config.load(flags), options=flags)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    run = cli.last()
    assert (run["continues"], run["attempts"], run["options"]) == (first.id, 2, {})
    assert [(past["number"], past["cause"], past["step"]) for past in run["history"]] == [(1, "killed", 20)]
    assert cli("logs", "--attempt=1").stdout.startswith("step 1 ") and cli("logs").stdout.startswith("step 11 ")
    points = json.loads((store.folder(run["id"]) / "curves.json").read_text())["metrics"]["loss"]
    steps = [step for _, step, _ in points]
    assert 20 in steps[:-1] and steps[-1] == 30 and points == sorted(points, key=lambda point: point[0])


def test_continues_comes_from_no_file_or_variable(monkeypatch):
    Path("trainsitter.toml").write_text('continues = "abc"')
    monkeypatch.setenv("TRAINSITTER_CONTINUES", "abc")
    assert config.load().continues is None


def test_a_run_out_of_time_is_given_the_command_that_continues_it(cli):
    done = cli("run", "--timeout=0.3s", "--", "sleep", "60")
    run = cli.last()
    assert f"`trainsitter rerun --resume {run['id']}`" in run["verdict"]["advice"][0] and "--resume" in done.stderr
