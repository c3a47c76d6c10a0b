"""How logs end: finished, cut off, rerun, or failed in ways that only their structure shows."""

import json
from pathlib import Path

import pytest
from log_samples import LOST_PEER, OOM, TIMEOUT, blamed, steps, summary, traceback

from trainsitter.diagnosis.sources.probe import read_record
from trainsitter.model.attempt_record import AttemptRecord, ExitCall, Process
from trainsitter.model.evidence import When
from trainsitter.model.stacks import Raised

OPENING = "Loading the graph with 19717 nodes\nBuilding a model of 3 layers\n"


def epochs(first, last, total="", after=""):
    return "".join(f"Epoch {epoch}{total} loss 0.{epoch + 100}\n{after}" for epoch in range(first, last + 1))


@pytest.mark.parametrize(
    "log",
    [
        epochs(1, 20, "/20"),
        epochs(0, 19, "/20"),
        "Namespace(epochs=12, lr=0.1)\n" + epochs(1, 12),
        epochs(0, 99),
        epochs(1, 7) + "Test accuracy 0.785\n",
        epochs(1, 7, after="val accuracy 0.5\n") + "Total time: 212.8s\n",
        epochs(1, 22, "/50", "val accuracy 0.5\n") + "Early stopping\n",
        (epochs(1, 7) + "Final accuracy: 0.78\n") * 3,
        "".join(f"step {step}/40 loss 0.5\n" for step in range(1, 41)),
    ],
)
def test_a_run_that_reached_its_end_succeeded(judge, log):
    verdict = judge(log)
    assert (verdict.outcome, verdict.confidence) == ("succeeded", "likely")


@pytest.mark.parametrize(
    "log",
    [
        epochs(1, 19, "/20"),
        epochs(1, 37),
        epochs(1, 7, after="Test accuracy 0.785\n"),
        epochs(1, 2, "/200") + "val accuracy 0.1\n",
        "Downloading: 100%|##########| 5/5 [00:01<00:00, 4.1it/s]\nLoading completed successfully\n",
        "".join(f"Epoch 3/9 step {step}/40 loss 0.5\n" for step in range(1, 41)),
    ],
)
def test_a_log_that_breaks_off_has_no_outcome(judge, log):
    assert judge(log).outcome == "unknown"


def test_the_last_of_several_failed_runs_counts(judge):
    verdict = judge(OPENING + traceback("KeyError: 'label'") + OPENING + traceback(OOM, line=9))
    assert verdict.cause == "gpu_oom" and "KeyError" in verdict.warnings[0]


def test_an_error_that_killed_python_is_a_failure_though_the_script_went_on(judge):
    assert judge(steps(0, 9) + traceback(OOM) + "Training complete.\nTotal time: 12 s\n").cause == "gpu_oom"


def test_one_process_that_prints_its_traceback_twice_is_not_several(judge):
    verdict = judge(traceback("KeyError: 'label'") * 2)
    assert verdict.culprit is not None and verdict.notes == []


@pytest.mark.parametrize("own_error_comes_first", [True, False])
@pytest.mark.parametrize("wording", ["RuntimeError: fabric link 3 went away", "mylib.Broken: code 17", LOST_PEER])
def test_ranks_that_lost_a_peer_are_victims_in_any_words(judge, wording, own_error_comes_first):
    victims = "".join(traceback(wording, f"[rank{rank}]: ") for rank in (0, 1, 3))
    own = traceback("KeyError: 'misc'", "[rank2]: ", line=5)
    verdict = judge(own + victims if own_error_comes_first else victims + own)
    assert (blamed(verdict), verdict.victims, verdict.exception.type) == (("user_code", 2), [0, 1, 3], "KeyError")


def test_all_ranks_but_one_time_out(judge):
    verdict = judge("+ torchrun --nproc_per_node 4 train.py\n" + "".join(map(TIMEOUT.format, range(3))))
    assert (blamed(verdict), verdict.victims) == (("hang", 3), [0, 1, 2])


def test_a_few_ranks_that_fail_alike_are_all_culprits(judge):
    failed = "".join(traceback(OOM, f"[rank{rank}]: ") for rank in (5, 2))
    verdict = judge(failed + "".join(traceback(LOST_PEER, f"[rank{rank}]: ") for rank in (0, 1, 3, 4)))
    assert (verdict.culprit.rank, [each.rank for each in verdict.culprits]) == (5, [2, 5])
    assert verdict.victims == [0, 1, 3, 4]


def test_independent_failures_stand_side_by_side(judge):
    log = traceback(OOM, "[rank3]: ") + traceback("KeyError: 'x'", "[rank1]: ") + traceback(LOST_PEER, "[rank0]: ")
    verdict = judge(log + summary(3, 3, "node1"))
    assert (blamed(verdict), [each.rank for each in verdict.culprits], verdict.victims) == (("gpu_oom", 3), [1, 3], [0])


def test_each_shows_the_message(cli):
    for name in ("label", "image"):
        Path(f"{name[0]}.log").write_text(traceback(f"KeyError: '{name}'"))
    table = cli("diagnose", "--each", "l.log", "i.log").stdout
    assert "KeyError: 'label'" in table and "KeyError: 'image'" in table


@pytest.mark.parametrize("steps_in_grace", [2, 300])
def test_steps_between_a_stop_and_the_launchers_exit_are_no_new_run(cli, steps_in_grace):
    steps = [f"step {step} loss 0.5\n" for step in range(20 + steps_in_grace)]
    stop = "W1231 01:50:02.715000 23816 torch/distributed/elastic/agent/server/api.py:753] Received 15 death signal, shutting down workers\n"
    end = (
        'Traceback (most recent call last):\n  File "/usr/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 23816 got signal: 15\n"
    )
    verdict = json.loads(cli("diagnose", "--json", "-", input="".join([*steps[:20], stop, *steps[20:], end])).stdout)
    assert (verdict["cause"], verdict["warnings"]) == ("cancelled", [])


TERMINATED = "\n\nFatalError: `Termination signal` is detected by the operating system.\n\n"
PORT_TAKEN = "RuntimeError: The server socket has failed to listen on any local network address."
FAILED_LAUNCH = (
    'Traceback (most recent call last):\n  File "/usr/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
    '  File "/lib/site-packages/torch/distributed/elastic/agent/server/api.py", line 9, in _initialize_workers\n'
    f"    self._rendezvous(worker_group)\n{PORT_TAKEN}\n"
)


def test_a_notice_of_termination_does_not_join_a_workers_runs(judge):
    verdict = judge("".join(traceback(error) + TERMINATED for error in ("KeyError: 'a'", OOM, "IndexError: b")))
    assert verdict.exception.type == "IndexError"


def test_a_notice_of_termination_does_not_hide_the_error_before_it(judge):
    assert judge(traceback(OOM) + TERMINATED).cause == "gpu_oom"


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ("".join("[E ProcessGroupNCCL.cpp:828] " + TIMEOUT.format(rank) for rank in (0, 1)), "hang"),
        (traceback(OOM) + summary(1, 1, "node1"), "gpu_oom"),
        (traceback(LOST_PEER, "[rank1]: "), "rendezvous"),
        (summary(1, 1, "node1"), "rendezvous"),
        ("", "rendezvous"),
    ],
)
def test_a_launch_without_workers_does_not_explain_ranks_that_joined(judge, later, cause):
    verdict = judge(FAILED_LAUNCH + later)
    assert verdict.cause == cause
    assert cause == "rendezvous" or "port" in verdict.warnings[0]


def test_a_spawned_process_that_cannot_bind_its_port_is_named(judge):
    wrapper = traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
    verdict = judge(wrapper + "\n-- Process 0 terminated with the following error:\n" + traceback(PORT_TAKEN))
    assert (blamed(verdict), verdict.confidence) == (("rendezvous", 0), "likely")


def test_the_evidence_says_which_pid_is_the_launchers(rules):
    launcher = Process(pid=10, parent=1, started=0, exit_call=ExitCall(time=9, code=1))
    rank = Process(pid=11, parent=10, started=1, rank=0, raised=[Raised(5, traceback(OOM), "main")])
    events = read_record(AttemptRecord(host="vm", pid=10, status=1, processes=[launcher, rank]), When(), rules)
    assert "the launcher (pid 10) exited with code 1" in [each.citations[0].text for each in events.failures]


@pytest.mark.parametrize(
    ("line", "steps", "prefix", "outcome"),
    [
        ("2026-01-05 10:00:00 INFO step {0} loss 0.5", 300, "", "unknown"),
        (" 10%|#         | {0}/9000 [00:10<01:30, 10.00it/s, loss=0.5]", 300, "", "unknown"),
        ("2026-01-05 10:00:00 INFO step {0} loss 0.5", 20, "", "failed"),
        ("2026-01-05 10:00:00 INFO step {0} loss 0.5", 300, "[rank1]: ", "failed"),
        ("2026-01-05 10:00:00 step {0} loss 0.5", 3000, "", "failed"),
        ("step {0} loss 0.5", 3000, "", "failed"),
    ],
    ids=["logger", "bar", "brief", "other ranks", "buffered print with a time", "buffered print"],
)
def test_long_training_after_the_only_process_died_is_a_rerun(judge, line, steps, prefix, outcome):
    progress = "".join(line.format(step) + "\n" for step in range(1, steps))
    assert judge(traceback("KeyError: 'a'", prefix) + progress).outcome == outcome


@pytest.mark.parametrize(("program", "cause"), [("train.py", "config"), ("evaluate.py", "user_code")])
def test_refused_arguments_after_a_crash_are_a_rerun_only_of_the_same_script(judge, program, cause):
    refusal = f"usage: {program} [-h] [--lr LR]\n{program}: error: the rate must be positive\n"
    assert judge(traceback("KeyError: 'a'") + refusal).cause == cause


@pytest.mark.parametrize(
    "message",
    [
        "rank 7 (pid 12) ended first, with code 1; stopping the other ranks",
        "warning: the disk is filling up",
    ],
)
def test_our_own_message_is_no_part_of_the_exception_before_it(judge, message):
    assert judge(traceback("KeyError: 'a'") + f"trainsitter: {message}\n").exception.message == "'a'"
