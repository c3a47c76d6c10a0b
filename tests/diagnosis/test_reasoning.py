"""Kinds of log, each in the smallest form that shows the kind."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import torchrun
from log_samples import BANNER, LOST_PEER, OOM, TIMEOUT, blamed, steps, summary, traceback
from support import LOGS, ROOT, script

from trainsitter.diagnosis.pipeline import explain
from trainsitter.logs.sources import expand


@pytest.mark.parametrize(
    ("template", "host"),
    [
        ("[rank{}]: ", None),
        ("[default{}]:", None),
        ("{:2}: ", None),
        ("[1,{}]<stderr>:", None),
        ("[{}] ", None),
        ("[1,mpirank:{},algo-2]<stdout>:", "algo-2"),
        ("gpu-west: [rank{}]: ", "gpu-west"),
        ("1: [default0]:[rank{}]: ", None),
        ("(RayTrainWorker pid=77, ip=10.0.0.9) [rank{}]: ", "10.0.0.9"),
        ("[pod/train-1/main] 2026-01-01T00:00:00.1Z [rank{}]: ", "train-1"),
    ],
)
def test_rank_and_host_from_prefixes(judge, template, host):
    verdict = judge(traceback(LOST_PEER, template.format(4), line=9) + traceback("KeyError: 'x'", template.format(5)))
    assert (verdict.culprit.rank, verdict.culprit.host, verdict.victims, verdict.location.line) == (5, host, [4], 7)


def test_a_local_rank_becomes_global_through_the_launchers_summary(judge):
    verdict = judge(traceback(OOM, "[default3]:") + summary(11, 3, "node02"))
    assert (verdict.culprit.rank, verdict.culprit.host) == (11, "node02")


def test_a_label_on_a_launcher_counts_nodes(judge):
    text = (
        textwrap.indent(traceback(OOM) + summary(11, 3, "node02"), "1: ")
        + "srun: error: node02: task 1: Exited with exit code 1\n"
    )
    assert blamed(judge(text)) == ("gpu_oom", 11)


def test_an_unknown_prefix_on_every_line(judge):
    verdict = judge(traceback("KeyError: 'x'", "trainer ERROR 03-01 10:00:01 [core.py:42] "))
    assert (verdict.exception.type, verdict.location.line) == ("KeyError", 7)


def test_tracebacks_spliced_mid_line(judge):
    first, second = (
        traceback(e, f"[rank{r}]: ", line=r).splitlines() for r, e in ((1, LOST_PEER), (2, "KeyError: 'x'"))
    )
    verdict = judge("".join(f"{a}{b}\n\n" for a, b in zip(first, second, strict=True)))
    assert (blamed(verdict), verdict.location.line, verdict.exception.message) == (("user_code", 2), 2, "'x'")


@pytest.mark.parametrize(
    ("code", "cause", "kind", "line"),
    [
        (
            "try:\n    open('none')\nexcept OSError as e:\n    raise RuntimeError('no data') from e",
            "file_access",
            "FileNotFoundError",
            2,
        ),
        ("try:\n    import none\nexcept ImportError:\n    1 / 0", "user_code", "ZeroDivisionError", 4),
        ("try:\n    {}[1]\nfinally:\n    raise BrokenPipeError(32, 'Broken pipe')", "user_code", "KeyError", 2),
        ("class Diverged(Exception): pass\nraise Diverged", "user_code", "Diverged", 2),
        ("x = (", "user_code", "SyntaxError", 1),
        ("def f(): f()\nf()", "user_code", "RecursionError", 1),
        ("assert 0, 'two\\nlines' or 'CUDA out of memory'", "user_code", "AssertionError", 1),
        (
            "import concurrent.futures as c\ndef f():\n    open('none')\nif __name__ == '__main__':\n    c.ProcessPoolExecutor().submit(f).result()",
            "file_access",
            "FileNotFoundError",
            3,
        ),
        (
            "import rich.traceback\nrich.traceback.install(width=50)\ndef a_function_with_a_long_name():\n    {}['k']\na_function_with_a_long_name()",
            "user_code",
            "KeyError",
            4,
        ),
        ("import ctypes, faulthandler\nfaulthandler.enable()\nctypes.string_at(0)", "native_crash", None, 3),
        pytest.param(
            "import asyncio\nasync def f():\n    open('none')\nasync def main():\n    async with asyncio.TaskGroup() as g:\n        g.create_task(f())\nasyncio.run(main())",
            *("file_access", "FileNotFoundError", 3),
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups are new in 3.11"),
        ),
    ],
)
def test_tracebacks_as_python_really_prints_them(judge, code, cause, kind, line):
    verdict = judge(subprocess.run(script(code), capture_output=True, text=True).stderr)
    assert (verdict.cause, verdict.exception and verdict.exception.type, verdict.location.line) == (cause, kind, line)
    assert verdict.location.file.endswith("job.py")


def test_an_ipython_traceback(judge):
    verdict = judge(
        textwrap.dedent("""\
        ---------------------------------------------------------------------------
        KeyError                                  Traceback (most recent call last)
        Cell In[3], line 2
              1 model = build()
        ----> 2 fit(model)

        File /srv/loop.py:14, in fit(model)
             13 for batch in data:
        ---> 14     x = batch["pixels"]

        File /opt/env/lib/python3.11/site-packages/pandas/core/frame.py:4102, in DataFrame.__getitem__(self, key)
        -> 4102 indexer = self.columns.get_loc(key)

        KeyError: 'pixels'
    """)
    )
    assert (verdict.exception.type, verdict.location.file, verdict.location.code) == (
        "KeyError",
        "/srv/loop.py",
        'x = batch["pixels"]',
    )


@pytest.mark.parametrize(
    "trouble",
    [
        traceback(OOM, caught=True),
        "WARNING: step failed, retrying with half the batch\n" + traceback(OOM),
        traceback(OOM) + "skipping this batch\n",
        f"WARNING {OOM}\n",
        "Exception in thread uploader:\n" + traceback("OSError: [Errno 28] No space left on device", caught=True),
        steps(5, 7, loss="nan"),
    ],
)
def test_what_a_job_got_over_is_no_failure(judge, trouble):
    verdict = judge(steps(0, 5) + trouble + steps(7, 12))
    assert (verdict.outcome, verdict.cause) == ("unknown", "none")


def test_a_log_that_says_it_finished(judge):
    verdict = judge(steps(0, 5) + traceback(OOM, caught=True) + steps(5, 9) + "Training complete\n")
    assert verdict.outcome == "succeeded" and "GPU out of memory" in verdict.warnings[0]


@pytest.mark.parametrize(
    "afterwards", [steps(0, 50), "Training finished\n"], ids=["buffered stdout", "a script's echo"]
)
def test_output_after_an_uncaught_exception_is_no_recovery(judge, afterwards):
    assert judge(traceback(OOM) + afterwards).cause == "gpu_oom"


def test_a_handled_error_does_not_hide_the_fatal_one(judge):
    assert judge(traceback(OOM, caught=True) + steps(0, 5) + traceback("KeyError: 'x'")).exception.type == "KeyError"


@pytest.mark.parametrize("between", [BANNER, BANNER + steps(0, 3), steps(0, 3)], ids=["banner", "both", "progress"])
def test_the_last_attempt_is_explained_and_earlier_ones_are_mentioned(judge, between):
    first = traceback(OOM, "[rank1]: ") + summary(1, 1, "node01")
    verdict = judge(
        BANNER
        + steps(0, 5)
        + first
        + between
        + traceback("KeyError: 'x'", "[rank3]: ")
        + summary(3, 3, "node01", pid=500)
    )
    assert blamed(verdict) == ("user_code", 3)
    assert "earlier attempt" in verdict.warnings[0] and "GPU out of memory" in verdict.warnings[0]


def test_a_restart_that_worked(judge):
    verdict = judge(steps(0, 5) + traceback(OOM) + summary(0, 0, "a") + BANNER + steps(4, 9) + "Training complete\n")
    assert verdict.outcome == "succeeded" and "earlier attempt" in verdict.warnings[0]


def test_two_nodes_logs_one_after_the_other_are_one_attempt(judge):
    first = BANNER + steps(0, 5) + traceback(OOM, "[rank1]: ") + summary(1, 1, "node01")
    second = BANNER + steps(0, 5) + traceback(LOST_PEER, "[rank2]: ") + summary(2, 0, "node02", pid=500)
    assert blamed(judge(first + second)) == blamed(judge(second + first)) == ("gpu_oom", 1)


def test_a_stall_in_which_all_ranks_wait_alike_blames_nobody(judge):
    assert blamed(judge("".join(TIMEOUT.format(rank) for rank in range(4)))) == ("hang", None)


def test_two_silent_ranks_blame_nobody(judge):
    assert blamed(judge("".join(TIMEOUT.format(rank) for rank in (0, 3)))) == ("hang", None)


def test_one_file_a_rank(judge):
    files = {f"rank{rank}.log": steps(0, 3) + traceback(OOM if rank == 10 else LOST_PEER) for rank in range(12)}
    verdict = judge(**files, **{"train.py": "raise MemoryError('x')\n", "empty.err": ""})
    assert (blamed(verdict), len(verdict.victims)) == (("gpu_oom", 10), 11)


def test_the_silent_file_names_the_stalled_rank(judge):
    files = {f"rank{rank}.log": steps(0, 3) + (TIMEOUT.format(rank) if rank != 3 else "") for rank in range(4)}
    assert blamed(judge(**files)) == ("hang", 3)


def test_a_submitit_folder(judge):
    files = {f"71_{task}_log.err": traceback(OOM if task == 2 else LOST_PEER) for task in range(3)}
    assert blamed(judge(**files, **{"71_0_log.out": steps(0, 3), "71_submission.sh": "#SBATCH"})) == ("gpu_oom", 2)


def test_dmesg_beside_the_log(judge):
    killed = steps(0, 3) + summary(2, 2, "node01", code=-9, pid=4242)
    kernel = "[ 812.123456] Memory cgroup out of memory: Killed process {} (python) total-vm:1kB\n"
    assert blamed(judge(**{"job.log": killed, "dmesg.txt": kernel.format(4242)})) == ("host_oom", 2)
    assert blamed(judge(**{"job.log": killed, "dmesg.txt": kernel.format(999)})) == ("killed", 2)
    assert judge(**{"job.log": traceback("KeyError: 'x'"), "dmesg.txt": kernel.format(999)}).cause == "user_code"


@pytest.mark.parametrize("nested", [True, False])
def test_an_error_file(judge, nested):
    record = {"message": {"message": OOM, "extraInfo": {"py_callstack": traceback(OOM), "timestamp": "1700000000"}}}
    assert (
        judge(**{"error.json": json.dumps(record if nested else {"message": OOM, "timestamp": 1})}).cause == "gpu_oom"
    )


@pytest.mark.slow
def test_a_real_torchrun_log_folder_of_two_attempts(rules):
    script("""
        import os, time
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            if os.environ["RANK"] == os.environ["TORCHELASTIC_RESTART_COUNT"]:
                open("none") if os.environ["RANK"] == "0" else {}["lr"]
            time.sleep(60)
        main()
    """)
    subprocess.run(torchrun(2, "--max-restarts=1", "--log-dir=logs", "--redirects=3", "job.py"), capture_output=True)
    verdict = explain(expand(["logs"]), rules)
    assert (blamed(verdict), verdict.location.line) == (("user_code", 1), 6)
    assert "FileNotFoundError" in verdict.warnings[0]


@pytest.mark.slow
def test_real_flight_recorder_dumps(rules):
    script("""
        import contextlib, datetime, os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        quick = dist.new_group(timeout=datetime.timedelta(seconds=3))
        dist.barrier()
        dist.all_reduce(torch.ones(1), group=quick)
        if dist.get_rank() != 1:
            with contextlib.suppress(RuntimeError):
                dist.all_reduce(torch.ones(1), group=quick)
        dist.barrier()
        os.makedirs("dumps", exist_ok=True)
        open(f"dumps/trace_rank_{dist.get_rank()}", "wb").write(torch._C._distributed_c10d._dump_fr_trace())
    """)
    subprocess.run(torchrun(3, "job.py"), check=True, capture_output=True)
    assert blamed(explain(expand(["dumps"]), rules)) == ("hang", 1)


@pytest.mark.parametrize(
    ("numbers", "advice", "retry"),
    [
        (
            "201.17 GiB. GPU 0 has a total capacity of 79.18 GiB of which 78.38 GiB is free.",
            "more than the whole card",
            "no",
        ),
        (
            "2.00 GiB. GPU 0 has a total capacity of 79.18 GiB of which 1.00 GiB is free. Process 7 has 70.00 GiB memory in use. "
            "Including non-PyTorch memory, this process has 8.00 GiB memory in use. Of the allocated memory 7.00 GiB is allocated by PyTorch",
            *("Other processes held 70.2 GiB", "yes"),
        ),
        (
            "2.00 GiB. GPU 0 has a total capacty of 79.18 GiB of which 1.00 GiB is free. Process 7 has 78.00 GiB memory in use. "
            "Of the allocated memory 60.00 GiB is allocated by PyTorch, and 17.00 GiB is reserved by PyTorch but unallocated.",
            *("fragmented: 17 GiB", "no"),
        ),
        (
            "2.00 GiB (GPU 0; 15.78 GiB total capacity; 14.00 GiB already allocated; 500.00 MiB free; 14.20 GiB reserved in total by PyTorch)",
            "Lower the batch size",
            "no",
        ),
    ],
)
def test_oom_advice_uses_the_numbers(judge, numbers, advice, retry):
    verdict = judge(traceback(f"RuntimeError: CUDA out of memory. Tried to allocate {numbers}"))
    assert advice in verdict.advice[0] and verdict.retry == retry


def test_own_rules_outrank_ours(cli):
    Path("job.log").write_text(traceback("ValueError: checksum mismatch in shard 17"))
    example = (ROOT / "docs/rules.md").read_text().split("```toml\n")[1].split("```")[0]
    Path("mine.toml").write_text(example)
    verdict = cli.json("diagnose", "--rules", "mine.toml", "job.log")
    assert (verdict["cause"], verdict["summary"], verdict["advice"]) == (
        "bad_data",
        "shard 17 is corrupt",
        ["Copy shard 17 again."],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ('cause = "gpu_om"', "did you mean gpu_oom?"),
        ("", "`cause` is missing"),
        ('cause = "hang"\nregex = "("', "not a regular expression"),
        ('cause = "hang"\nadvise = "x"', "did you mean advice?"),
        ('cause = "hang"\nsummary = "{rank}"', "not a named group"),
        ('cause = "hang"\nsample = "other"', "misses its sample"),
        ('cause = "hang"\nnear_miss = "stuck here"', "matches its near miss"),
        ("cause = ", "not valid TOML"),
    ],
)
def test_a_mistake_in_own_rules_is_explained(cli, fields, complaint):
    Path("mine.toml").write_text(f'[[rule]]\nid = "mine"\nmatch = "stuck"\n{fields}\n')
    done = cli("diagnose", "--rules", "mine.toml", LOGS / "captured/cuda-oom.log")
    assert done.returncode == 2 and complaint in done.stderr and "mine.toml" in done.stderr


@pytest.mark.slow
def test_each_groups_by_cause_and_points_at_a_host(cli):
    Path("jobs").mkdir()
    for job, (host, code) in enumerate([("node07", -11), ("node07", -9), ("node02", -11), ("node07", -11)]):
        Path(f"jobs/{job}.out").write_text(steps(0, 3))
        Path(f"jobs/{job}.err").write_text(summary(1, 1, host, code))
    assert "keeps turning up" not in cli("diagnose", "--each", "jobs").stdout  # Every job failed, wherever it ran.
    for job in range(4, 10):
        Path(f"jobs/{job}.out").write_text("Running on node07\n" + steps(0, 3))
    assert "keeps turning up" not in cli("diagnose", "--each", "jobs").stdout  # It also ran most of the good ones.
    for job in range(4, 10):
        Path(f"jobs/{job}.out").write_text(f"Running on node0{job % 3}\n" + steps(0, 3))
    table = cli("diagnose", "--each", "jobs").stdout
    assert table.splitlines()[1].split()[:2] == ["native_crash", "3"]
    assert "node07 keeps turning up" in table and "node02 keeps" not in table
    listed = cli.json("diagnose", "--each", "jobs/1.err", "jobs/1.out")
    assert [(job["source"], job["verdict"]["cause"]) for job in listed] == [
        ("jobs/1.err", "killed"),
        ("jobs/1.out", "none"),
    ]
    partly = cli("diagnose", "--each", "missing.out", "jobs/1.err")
    assert partly.returncode == 2 and "killed" in partly.stdout and "missing.out does not exist" in partly.stderr


@pytest.mark.parametrize("above", ["INFO step 3 | loss 0.5\n", "WARNING could not sync metrics\n"])
def test_a_message_above_a_crash_does_not_make_it_a_handled_error(judge, above):
    crash = traceback(OOM, "[rank2]: ") + summary(2, 2, "node1")
    assert blamed(judge(steps(0, 3) + f"[rank2]: {above}" + crash + steps(4, 9))) == ("gpu_oom", 2)


def test_words_in_a_file_name_are_no_host(judge):
    assert judge(**{"two-node-startup.log": traceback(OOM, "[rank2]: ")}).culprit.host is None


@pytest.mark.parametrize("rule", ["-" * 74 + "\n", ""])
def test_a_launchers_banner_under_an_exception_does_not_hide_it(judge, rule):
    verdict = judge(
        traceback("KeyError: 'label'") + rule + "Primary job  terminated normally, but 1 process returned\n"
    )
    assert (verdict.cause, verdict.exception.type, verdict.location.line) == ("user_code", "KeyError", 7)
