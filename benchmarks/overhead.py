"""What supervision costs, each figure beside its peer in the same run."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
from harness import JOBS, TRAINSITTER, print_table, torchrun

RUN = [TRAINSITTER, "run", "--"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
STARTS = """
import os, statistics, subprocess, sys, time
bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
def start(environment):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=environment)
    return time.perf_counter() - began
pairs = [(start(bare), start(None)) for _ in range(100)]
print(*map(statistics.median, zip(*pairs)))
"""
FLOOD = """
import os
block = b"step 123456 loss 0.123456 and some more words to fill an ordinary line of a log\\n" * 800
for _ in range((1 << 30) // len(block)):
    os.write(1, block)
"""


def wall_time(command):
    began = time.perf_counter()
    subprocess.run(command, check=True, **QUIET)
    return time.perf_counter() - began


def alternate(first, second, runs):
    """Medians of two measurements taken in turn, so that a busy machine weighs on both."""
    pairs = [(first(), second()) for _ in range(runs)]
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


def start_up():
    ours, theirs = alternate(
        lambda: wall_time([*RUN, "true"]), lambda: wall_time(torchrun(1, "--no-python", "true")), runs=7
    )
    return "Around `true`", f"{ours * 1000:.0f} ms", f"torchrun {theirs:.2f} s", f"1/{theirs / ours:.1f}", "1/12"


def time_to_job():
    def delay(*prefix):
        began = time.time()
        return float(subprocess.run([*prefix, "date", "+%s.%N"], capture_output=True, check=True).stdout) - began

    ours, theirs = alternate(lambda: delay(*RUN), lambda: delay(*torchrun(1, "--no-python")), runs=7)
    return "Until the job starts", f"{ours * 1000:.0f} ms", f"torchrun {theirs:.2f} s", f"1/{theirs / ours:.1f}", ""


def peak_memory(command, job_of):
    """The most that a supervisor and its helpers hold together, resident, apart from the job."""
    top, peak = psutil.Popen(command, **QUIET), 0
    while top.poll() is None:
        try:
            # Between fork and exec, a child has its parent's command and pages, which would be counted twice.
            helpers = [each for each in top.children() if each.cmdline() != top.cmdline() and not job_of(each)]
            peak = max(peak, sum(each.memory_info().rss for each in [top, *helpers]))
        except psutil.Error:
            continue
        time.sleep(0.005)
    return peak / 1e6


def memory():
    job = [sys.executable, "-c", FLOOD + "raise ValueError('the end')"]

    def is_job(process):
        return process.cmdline()[1:2] == ["-c"] and "block" in process.cmdline()[2]

    ours, theirs = peak_memory([*RUN, *job], is_job), peak_memory(torchrun(1, "--no-python", *job), is_job)
    return (
        "Peak memory over 1 GB of output and a verdict",
        f"{ours:.0f} MB",
        f"torchrun {theirs:.0f} MB",
        f"1/{theirs / ours:.1f}",
        "50 MB",
    )


def probe_start():
    bare, probed = map(float, subprocess.check_output([*RUN, sys.executable, "-c", STARTS]).split())
    return (
        "Interpreter start",
        f"{probed * 1000:.1f} ms",
        f"bare {bare * 1000:.1f} ms",
        f"+{(probed - bare) * 1000:.1f} ms",
        "+10 ms",
    )


def training_speed():
    """Both jobs live at once and take short turns: a shared machine's speed drifts more than the 1% in question."""

    def turn(job):
        job.stdin.write("go\n")
        job.stdin.flush()
        return next(float(line.split()[1]) for line in job.stdout if line.startswith("mean"))

    pairs = []
    for _ in range(8):
        talk = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        loop = [sys.executable, "-u", JOBS / "loop.py"]
        with subprocess.Popen([*RUN, *loop], **talk) as ours, subprocess.Popen(loop, **talk) as bare:
            pairs += [(turn(ours), turn(bare)) for _ in range(16)][1:]
    ours, bare = (statistics.median(column) for column in zip(*pairs, strict=True))
    change = statistics.median(first / second for first, second in pairs) - 1
    return (
        "Training step, a line printed for each",
        f"{ours * 1e3:.2f} ms",
        f"bare {bare * 1e3:.2f} ms",
        f"{change:+.1%}",
        "+1%",
    )


def throughput():
    def through(script, *arguments):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "sh",
                "-c",
                script + " | cat >/dev/null",
                "sh",
                sys.executable,
                FLOOD,
                f"{folder}/log",
                *arguments,
            ]
            return (1 << 30) / 1e6 / wall_time(command)

    ours, tee = alternate(
        lambda: through('"$4" run -- "$1" -c "$2"', TRAINSITTER), lambda: through('"$1" -c "$2" | tee "$3"'), runs=5
    )
    return "1 GB of output", f"{ours:.0f} MB/s", f"tee {tee:.0f} MB/s", f"{ours / tee:.2f}", "0.5"


def verdict_delay():
    def delay(prefix):
        script = '"$@"; date +%s.%N; exit 1'
        command = ["sh", "-c", script, "sh", *torchrun(4, JOBS / "ddp.py", "--fault=exception", "--rank=2")]
        ended = subprocess.run([*prefix, *command], capture_output=True, text=True).stdout.split()[-1]
        return time.time() - float(ended)

    ours = statistics.median(delay(RUN) for _ in range(3))
    return "From the end of a failed DDP job to our exit", f"{ours:.2f} s", "", "", "0.5 s"


MEASURES = {
    f.__name__: f for f in (start_up, time_to_job, memory, probe_start, training_speed, throughput, verdict_delay)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    with tempfile.TemporaryDirectory() as home:
        os.environ["TRAINSITTER_HOME"] = home
        rows = [MEASURES[name]() for name in parser.parse_args().measures]
    print_table(["Measure", "trainsitter", "Peer", "Ratio", "Target"], rows)
