"""Errors that are swallowed to protect the job, calls with a time limit, and the tests' strict mode."""

import os
import shutil
import subprocess
import sys
import threading

import pytest
from support import ROOT, script

from trainsitter import guard as guard_module
from trainsitter.guard import call_with_timeout, error_count, format_debug_log, guard


@pytest.fixture(autouse=True)
def no_earlier_errors(monkeypatch):
    monkeypatch.setattr(guard_module, "_kept", {})
    monkeypatch.setattr(guard_module, "_error_count", 0)


def test_a_block_that_succeeds_leaves_nothing():
    with guard("adding") as outcome:
        pass
    assert not outcome.failed
    assert (error_count(), format_debug_log()) == (0, "")


@pytest.mark.swallows_errors
def test_an_error_is_kept_with_its_traceback_and_masked():
    secret = "hf_" + "a1" * 15
    with guard("logging in") as outcome:
        raise KeyError(secret)
    assert isinstance(outcome.error, KeyError)
    log = format_debug_log()
    assert "logging in failed" in log
    assert "raise KeyError(secret)" in log
    assert secret not in log


def test_an_interrupt_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt), guard("waiting"):
        raise KeyboardInterrupt


@pytest.mark.swallows_errors
def test_a_repeated_error_is_kept_once_with_a_count():
    for second in range(30):
        with guard("polling"):
            raise ValueError(f"at second {second}")
    log = format_debug_log()
    assert log.count("Traceback") == 1
    assert "30 times" in log


@pytest.mark.swallows_errors
def test_the_log_is_bounded():
    for number in range(60):
        with guard(f"part {number}"):
            raise ValueError("long " * 5000)
    log = format_debug_log()
    assert len(log) < 500_000
    assert log.endswith("10 more errors were not kept.\n")


def test_a_timed_call_passes_on_its_result_or_error():
    assert call_with_timeout(lambda: 7, 30) == 7
    assert call_with_timeout(lambda: None, 30) is None
    with pytest.raises(ZeroDivisionError):
        call_with_timeout(lambda: 1 / 0, 30)


def test_a_timed_call_that_hangs_raises_and_does_not_delay_the_exit():
    with pytest.raises(TimeoutError):
        call_with_timeout((release := threading.Event()).wait, 0.01)
    release.set()
    code = "import time; from trainsitter.guard import *; call_with_timeout(lambda: time.sleep(999), 0.01)"
    assert "TimeoutError" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.slow
def test_strict_mode_fails_a_test_whose_child_process_swallowed_an_error_in_a_thread():
    shutil.copy(ROOT / "tests/conftest.py", ".")
    child = """
        from trainsitter.guard import call_with_timeout, guard
        def divide():
            with guard("dividing"):
                1 / 0
        call_with_timeout(divide, 30)
    """
    command = [sys.executable, os.path.abspath(script(child)[1])]
    tests = f"""
        import subprocess, pytest
        def test_unmarked():
            subprocess.run({command}, check=True)
        @pytest.mark.swallows_errors
        def test_marked():
            subprocess.run({command}, check=True)
        def test_clean():
            pass
    """
    script(tests, "test_inner.py")
    arguments = ["-c", ROOT / "pyproject.toml", "--confcutdir=.", "-p", "no:cacheprovider", "test_inner.py"]
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True)
    assert done.returncode == 1
    assert "ERROR at teardown of test_unmarked" in done.stdout
    assert "dividing failed in thread divide" in done.stdout
    assert "3 passed, 1 error" in done.stdout
