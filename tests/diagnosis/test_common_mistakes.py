"""Common mistakes get their own remedy, and their look-alikes do not."""

import pytest
from log_samples import steps
from test_advice import raised

USAGE = "usage: tune [-h] {run,list} ...\n"
JOINING = "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/4\n"
NO_RAM = "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes."
SHAPES = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x15 and 16x4)"
FROZEN = "RuntimeError: One of the differentiated Tensors does not require grad"
MIXED = "pyarrow.lib.ArrowInvalid: cannot mix list and non-list, non-null values"
NO_ATTRIBUTE = "AttributeError: 'Accelerator' object has no attribute '{}'"
ENGINE = "accelerate/accelerator.py:backward:self.deepspeed_engine_wrapped.backward(loss)"
GONE = "FileNotFoundError: [Errno 2] Failed to open local file '/c/cache-0123456789abcdef.arrow'."

REMEDIES = {
    "parser": (USAGE + "tune: error: --steps must be positive\n", "config", "usage text"),
    "subcommand": (USAGE + "tune run: error: no recipe was given\n", "config", "usage text"),
    "jsonargparse": (USAGE + 'error: Parser key "data.size":\n', "config", "--print_config"),
    "joining": (JOINING, "none", "srun"),
    "not prepared": (raised(NO_ATTRIBUTE.format("deepspeed_engine_wrapped"), ENGINE), "user_code", "prepare()"),
    "set later": (raised(NO_ATTRIBUTE.format("plan"), "accelerate/accelerator.py:clip"), "dependency", "prepare()"),
    "removed": (raised(NO_ATTRIBUTE.format("use_fp16")), "dependency", "renamed"),
    "callback": (
        raised("TypeError: hook() missing 1 required positional argument: 'b'", "torch/a.py:loop"),
        *("user_code", "signature"),
    ),
    "credential": (
        "srun: error: Task launch for StepId=7.0 failed on node n2: Job credential expired\n",
        *("node_failure", "clock"),
    ),
    "frozen": (
        raised(FROZEN, "torch/_tensor.py:backward", "blocks.py:backward", "torch/autograd/a.py:grad"),
        *("user_code", "checkpointing"),
    ),
    "map": (raised(MIXED, "datasets/arrow_dataset.py:_map_single"), "bad_data", "batched"),
    "cache": (raised(GONE, "datasets/table.py:read"), "file_access", "main_process_first"),
    "odd batch": (steps(1, 9) + raised(SHAPES), "user_code", "this batch"),
    "growth": (steps(1, 9) + raised(NO_RAM), "host_oom", "never reset"),
    "evaluation": (raised(NO_RAM, "train.py:evaluate"), "host_oom", "reset metrics"),
}
LOOK_ALIKES = {
    "no usage": ("tune: error: a probe failed\n", "usage text"),
    "another program": (USAGE + "gcc: error: a probe failed\n", "usage text"),
    "joined": (JOINING + "All distributed processes registered. Starting with 4 processes\n", "srun"),
    "one rank": (JOINING.replace("1/4", "1/1"), "srun"),
    "no custom backward": (raised(FROZEN, "torch/autograd/a.py:grad"), "checkpointing"),
    "no map": (raised(MIXED, "datasets/builder.py:prepare"), "batched"),
    "first batch": (raised(SHAPES), "this batch"),
    "no progress": (raised(NO_RAM), "never reset"),
}


@pytest.mark.parametrize(("log", "cause", "words"), REMEDIES.values(), ids=REMEDIES)
def test_a_mistake_gets_its_remedy(judge, log, cause, words):
    verdict = judge(log)
    assert verdict.cause == cause and words in " ".join(verdict.advice)


@pytest.mark.parametrize(("log", "words"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_does_not(judge, log, words):
    assert words not in " ".join(judge(log).advice)


def test_a_node_that_refuses_a_credential_is_not_called_lost(judge):
    assert judge(REMEDIES["credential"][0]).summary == "n2 refused Slurm's credential for the step"
