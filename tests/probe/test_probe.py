import glob
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from harness import memory_cgroup
from support import script

from trainsitter.hardware.oom import OomMonitor


def other_python(version):
    for candidate in [
        shutil.which(f"python{version}"),
        *glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python")),
    ]:
        if candidate and subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return candidate
    return pytest.skip(f"Python {version} is not installed")


def where(verdict):
    return Path(verdict["location"]["file"]).name, verdict["location"]["line"]


SILENCED = "import os\nos.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n"


@pytest.mark.slow
def test_it_needs_no_trainsitter_in_the_jobs_environment(cli):
    venv.create("bare")
    script(SILENCED + "{}['lr']")
    verdict = cli.verdict(["bash", "-c", "bare/bin/python job.py; exit $?"])
    assert (verdict["exception"]["type"], where(verdict)) == ("KeyError", ("job.py", 3))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.8", "3.10", "3.13"])
def test_other_pythons(cli, version):
    script(
        SILENCED
        + "import multiprocessing\nchild = multiprocessing.Process(target=lambda: 1 / 0)\nchild.start(); child.join()\nexit(child.exitcode)"
    )
    verdict = cli.verdict([other_python(version), "job.py"])
    assert (verdict["exception"]["type"], where(verdict)) == ("ZeroDivisionError", ("job.py", 4))


@pytest.mark.parametrize("version", ["2.7", "3.7"])
def test_pythons_that_are_too_old_run_undisturbed(cli, version):
    done = cli("run", "--", other_python(version), "-c", "print(1)")
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.slow
def test_our_thread_causes_no_fork_warning_but_the_jobs_own_still_does(cli):
    python, fork = other_python("3.13"), "import os, threading\n{}\nif not os.fork(): os._exit(0)"
    assert cli("run", "--", python, "-W", "always", "-c", fork.format("")).stderr == ""
    threaded = fork.format("threading.Thread(target=threading.Event().wait, daemon=True).start()")
    assert "multi-threaded" in cli("run", "--", python, "-c", threaded).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "raise ValueError('x')",
        "import sys; print(sys.path, sys.exit.__name__, exit); sys.exit('message')",
        "import threading; t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join(); print(threading.enumerate()[1:])",
        "import multiprocessing as m; p = m.get_context('fork').Process(target=lambda: 1 / 0); p.start(); p.join()",
        "import os; os.waitpid(-1, 0)",
        "import os, pickle, sys; print(pickle.loads(pickle.dumps(sys.exit)) is sys.exit, os.open('job.py', 0))",
        "import os; A = type('A', (), {'wait': os.waitpid, 'leave': os._exit}); A().leave(4)",
        "import faulthandler; faulthandler.enable(); print(faulthandler.is_enabled())",
        "import os, signal; os.kill(os.getpid(), signal.SIGINT); signal.pause()",
        "import os; os.closerange(3, 1000); raise SystemExit(2)",
    ],
)
def test_the_job_sees_and_prints_the_same_as_without_it(cli, code):
    bare = subprocess.run(script(code), capture_output=True, text=True)
    done = cli("run", "--", *script(code))
    assert (done.returncode, done.stdout) == (bare.returncode if bare.returncode >= 0 else 130, bare.stdout)
    assert done.stderr.startswith(bare.stderr) or (sys.version_info < (3, 11) and "multiprocessing" in code)


def test_the_users_sitecustomize_and_hooks_still_run(cli, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys\nMINE = 1\nsys.excepthook = lambda *error: print('my hook')")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    done = cli("run", "--", *script("import sitecustomize\nprint(sitecustomize.MINE)\n1 / 0"))
    assert done.stdout == "1\nmy hook\n"
    assert where(cli.last()["verdict"]) == ("job.py", 3)


def test_a_broken_sitecustomize_is_reported_as_usual(cli, monkeypatch):
    Path("sitecustomize.py").write_text("import no_such_module")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    assert "no_such_module" in cli("run", "--", sys.executable, "-c", "").stderr


def test_an_excepthook_that_replaces_ours_hides_nothing(cli):
    verdict = cli.verdict(script("import sys\nsys.excepthook = lambda *error: None\nraise TypeError('hidden')"))
    assert (verdict["exception"]["message"], where(verdict)) == ("hidden", ("job.py", 3))


def test_a_threads_exception_in_a_job_that_succeeds_is_a_warning(cli):
    verdict = cli.verdict(
        script("""
        import threading
        threading.excepthook = lambda arguments: None
        thread = threading.Thread(target=lambda: 1 / 0, name="prefetch")
        thread.start(); thread.join()
    """)
    )
    assert verdict["outcome"] == "succeeded"
    assert "ZeroDivisionError" in verdict["warnings"][0] and "prefetch" in verdict["warnings"][0]


def test_a_threads_exception_is_the_cause_when_the_job_starves_of_it(cli):
    verdict = cli.verdict(
        script("""
        import queue, threading
        thread = threading.Thread(target=lambda: open("missing.bin"))
        thread.start(); thread.join()
        queue.Queue().get(timeout=0.01)
    """)
    )
    assert (verdict["cause"], where(verdict)) == ("file_access", ("job.py", 2))


def test_a_failure_that_the_job_got_over_is_not_blamed(cli):
    verdict = cli.verdict(
        script("""
        import subprocess, sys, traceback
        subprocess.run([sys.executable, "-c", "import no_such_module"])
        try:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        except RuntimeError:
            traceback.print_exc()
        raise ValueError("the real one")
    """)
    )
    assert (verdict["cause"], where(verdict)) == ("user_code", ("job.py", 7))


@pytest.mark.slow
def test_a_killed_rank_is_blamed_although_we_notice_only_after_its_launcher_has_exited(cli):
    job = script("""
        import multiprocessing, os, signal, subprocess, sys, time
        if __name__ == "__main__":
            ranks = []
            for rank in "01":
                os.environ.update(RANK=rank, WORLD_SIZE="2")
                ranks.append(multiprocessing.get_context("spawn").Process(target=time.sleep, args=[99], daemon=True))
                ranks[-1].start()
            folder = os.environ["TRAINSITTER_PROBE_DIR"]
            while not all(any(name.startswith(f"{each.pid}-") for name in os.listdir(folder)) for each in ranks):
                time.sleep(0.02)
            print("step 1 loss 1", flush=True)
            time.sleep(0.5)
            reader, _ = os.pipe()  # its other end closes when this process is gone
            subprocess.Popen(["sh", "-c", f"cat; kill -CONT {os.getppid()}"], stdin=reader)
            os.kill(os.getppid(), signal.SIGSTOP)
            ranks[1].kill()
            ranks[1].join()
            sys.exit(1)
    """)
    verdict = cli.verdict(job)
    assert (verdict["cause"], verdict["culprit"]["rank"], verdict["retry"]) == ("killed", 1, "yes")


def test_of_a_scripts_commands_the_last_to_fail_is_blamed(cli):
    verdict = cli.verdict(["sh", "-c", '"$0" -c "import no_such_module"; "$0" -c "1 / 0"', sys.executable])
    assert verdict["exception"]["type"] == "ZeroDivisionError"


def test_an_exception_that_is_turned_into_an_exit_code(cli):
    verdict = cli.verdict(script("import sys\ntry:\n    open('missing.yaml')\nexcept OSError:\n    sys.exit(2)"))
    assert (verdict["cause"], where(verdict), verdict["exit_code"]) == ("file_access", ("job.py", 3), 2)


@pytest.mark.parametrize("crash", ["ctypes.string_at(0)", "os.abort()"])
def test_a_native_crash_has_its_python_line(cli, crash):
    verdict = cli.verdict(script(f"import ctypes, os\ndef kernel():\n    {crash}\nkernel()"))
    assert (verdict["cause"], where(verdict), verdict["location"]["code"]) == ("native_crash", ("job.py", 3), crash)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [["--no-probe", "--", sys.executable], ["--", sys.executable, "-I"]], ids=["no-probe", "isolated"]
)
def test_the_log_alone_gives_a_verdict(cli, how):
    script("import sys\nassert '_trainsitter_probe' not in sys.modules\nimport no_such_module")
    cli("run", *how, "job.py")
    assert (cli.last()["cause"], where(cli.last()["verdict"])) == ("dependency", ("job.py", 3))


def test_ranks_that_fail_alike_have_no_culprit(cli):
    script("raise ValueError('bad setting')")
    verdict = cli.verdict(
        ["bash", "-c", f"for r in 0 1 2; do RANK=$r WORLD_SIZE=3 {sys.executable} job.py & done; wait; exit 1"]
    )
    assert (verdict["culprit"], verdict["summary"]) == (None, "ValueError on ranks 0-2")


@pytest.mark.slow
def test_many_children_leave_no_files_behind(cli):
    done = cli(
        "run",
        "--",
        *script("""
        import os, time
        for _ in range(600):
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
        while len(os.listdir(os.environ["TRAINSITTER_PROBE_DIR"])) > 10:
            time.sleep(0.05)
        print(os.environ["TRAINSITTER_PROBE_DIR"])
    """),
    )
    assert done.returncode == 0 and not os.path.exists(done.stdout.strip())


@pytest.mark.slow
@pytest.mark.parametrize("inside", ["the job", "everything"])
def test_a_real_oom_kill_and_a_plain_kill_in_one_cgroup(cli, inside):
    with memory_cgroup(128 << 20) as cgroup:
        if cgroup is None:
            pytest.skip("memory cgroups cannot be made here")

        def verdict(code):
            enter = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs; "$@"', "sh"] if inside == "the job" else []
            move = None if enter else lambda: (cgroup / "cgroup.procs").write_text("0")
            assert cli("run", "--", *enter, *script(code), preexec_fn=move).returncode == 137
            return cli.last()["verdict"]

        starved = verdict("hoard = [b'x' * (8 << 20) for _ in range(100)]")
        assert starved["cause"] == "host_oom" and "limit 128 MiB, peak 128 MiB" in starved["summary"]
        assert verdict("import os; os.kill(os.getpid(), 9)")["cause"] == "killed"


def test_cgroup_v2_counters_on_a_faithful_tree(tmp_path):
    files = {
        "proc/self/mountinfo": f"30 23 0:26 / {tmp_path}/cg rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n",
        f"proc/{os.getpid()}/cgroup": "0::/job_7/step_0\n",
        "cg/job_7/memory.max": "1073741824\n",
        "cg/job_7/memory.peak": "1073000000\n",
        "cg/job_7/step_0/memory.max": "max\n",
        "cg/job_7/step_0/memory.events": "max 9\noom 2\noom_kill 2\noom_group_kill 0\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    watch = OomMonitor(tmp_path / "proc")
    watch.check(set())
    assert watch.kills == []
    Path("cg/job_7/step_0/memory.events").write_text("max 12\noom 3\noom_kill 3\noom_group_kill 0\n")
    watch.check(set())
    assert [(kill.limit, kill.peak) for kill in watch.kills] == [(1 << 30, 1073000000)]


def test_the_c_stack_that_newer_pythons_add_leaves_the_python_line(cli):
    Path("crash.log").write_text(
        "Fatal Python error: Segmentation fault\n\n"
        "Current thread 0x00007f96345b1780 [python] (most recent call first):\n"
        '  File "/work/job.py", line 3 in kernel\n\n'
        "Current thread's C stack trace (most recent call first):\n"
        '  Binary file "/usr/bin/python", at _Py_DumpStack+0x4a [0x5629e98ec4eb]\n'
    )
    assert where(cli.json("diagnose", "crash.log")) == ("job.py", 3)


def test_a_rank_that_starts_after_the_first_has_failed_is_no_restart(cli):
    script("import os\n{}['lr'] if os.environ['RANK'] == '0' else 1 / 0")
    verdict = cli.verdict(["sh", "-c", 'RANK=0 "$0" job.py; RANK=1 "$0" job.py', sys.executable])
    assert (verdict["exception"]["type"], verdict["culprit"]["rank"]) == ("KeyError", 0)


@pytest.mark.slow
def test_our_frames_stay_out_of_an_older_pythons_traceback(cli):
    done = cli("run", "--", other_python("3.10"), "-c", "import os; os.waitpid(-1, 0)")
    assert "ChildProcessError" in done.stderr and "patching.py" not in done.stderr


@pytest.mark.slow
def test_only_numbers_in_the_host_s_memory_are_copied():
    import torch

    from trainsitter.probe.metrics import _on_the_host

    values = {"here": torch.tensor(2.0), "elsewhere": torch.empty((), device="meta"), "text": "1", "plain": 3}
    assert _on_the_host(values.items()) == {"here": 2, "plain": 3}
