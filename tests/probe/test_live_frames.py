"""Reading the stacks of running threads must never crash the job."""

import sys

import pytest
from support import script

from trainsitter.probe import live_frames

# Each collection runs a finalizer that lets go of the GIL, while the stacks that are being read grow and shrink.
JOB = """
    import gc, glob, os, random, sys, threading, time
    class Cycle:
        def __init__(self):
            self.itself = self
        def __del__(self):
            Cycle()
            time.sleep(0.002)
    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0.0002)
    def work():
        while True:
            descend(random.randrange(900))
    def ask():
        (pipe,) = glob.glob(f"{os.environ['TRAINSITTER_PROBE_DIR']}/{os.getpid()}-*.ask")
        request, answer = sys.argv[1].encode(), pipe.removesuffix("ask") + sys.argv[2]
        with open(pipe, "wb", 0) as requests:
            for _ in range(30):
                requests.write(request)
                while not os.path.exists(answer):
                    time.sleep(0.001)
                os.unlink(answer)
        print("collects", gc.isenabled(), flush=True)
        os._exit(0)
    Cycle()
    gc.set_threshold(50)
    for target in (work, work, ask):
        threading.Thread(target=target, daemon=True).start()
    work()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "answer"), [("?", "stacks"), ("+", "stacks"), ("@0;", "sample")])
def test_a_finalizer_cannot_free_a_stack_that_is_being_read(cli, asked, answer):
    done = cli("run", "--", *script(JOB), asked, answer)
    assert (done.returncode, done.stdout) == (0, "collects True\n")


@pytest.mark.parametrize("has_gil", [True, False])
def test_stacks_are_read_only_under_the_gil(monkeypatch, has_gil):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: has_gil, raising=False)
    assert bool(live_frames.innermost_frames()) == has_gil
