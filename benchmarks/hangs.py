"""Stalls, healthy pauses, repeated stack takes and random kills, on real torch jobs."""

import argparse
import http.server
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import (
    JOBS,
    LOOPBACK,
    TRAINSITTER,
    is_on_its_node,
    launcher_blames,
    marked_line,
    print_table,
    slurm_cluster,
    srun,
    supervised,
    torchrun,
)

STALLS = ["sleep", "deadlock", "spin", "native_spin", "sigstop", "loader", "dead_thread"]
PAUSES = ["compute", "checkpoint", "evaluate", "compile", "download"]
STOP_SOON = ("--hang-after=3s", "--on-hang=stop")


def job(ranks, name, *arguments, nodes=None):
    if nodes:
        return srun(nodes, ranks, JOBS / name, *arguments)
    return torchrun(ranks, JOBS / name, *arguments) if ranks > 1 else [sys.executable, JOBS / name, *arguments]


def stall_trial(event, ranks, rank, options=STOP_SOON, nodes=None):
    """Whether we named the rank and its node, whether the line, and the seconds from the stall to the job's end."""
    done, verdict = supervised(job(ranks, "stalls.py", f"--what={event}", f"--rank={rank}", nodes=nodes), *options)
    delay = time.time() - float(re.search(r"begins at ([\d.]+)", done.stderr)[1])
    named = verdict["culprit"] is not None and verdict["culprit"]["rank"] == (rank if ranks > 1 else None)
    named = named and (not nodes or is_on_its_node(verdict, done.stdout, rank))
    right = named and done.returncode == 124 and verdict["cause"] == ("user_code" if event == "dead_thread" else "hang")
    return right, (verdict["location"] or {}).get("line") == marked_line(JOBS / "stalls.py", event), delay


def torchrun_trial(event, ranks, rank):
    """Its short collective time-out spares us ten minutes' wait, and ranks that it is ending are killed after 1 s."""
    command = job(ranks, "stalls.py", f"--what={event}", f"--rank={rank}", "--collective-timeout=8")
    launcher = subprocess.Popen(
        command, env=os.environ | LOOPBACK, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    said = []
    for line in launcher.stderr:
        said.append(line)
        if closing := re.search(r"Sending process (\d+) closing signal", line):
            threading.Timer(1, _kill, [int(closing[1])]).start()
    launcher.wait()
    return launcher_blames("".join(said)) == rank


def _kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def stalls(options):
    def row(event, ranks):
        culprits = [random.randrange(ranks) for _ in range(options.runs)]
        right, at_line, delays = zip(
            *(stall_trial(event, ranks, rank, nodes=options.nodes) for rank in culprits), strict=True
        )
        bare = [
            torchrun_trial(event, ranks, rank)
            for rank in culprits[: options.peer_runs]
            if ranks > 1 and not options.nodes
        ]
        peer = f"{sum(bare)}/{len(bare)}" if bare else ""
        return event, ranks, peer, f"{sum(right)}/{len(right)}", f"{sum(at_line)}/{len(right)}", f"{max(delays):.1f} s"

    sizes = [options.nodes] if options.nodes else [1, 2, 4]
    cases = [(event, ranks) for ranks in sizes for event in options.events or STALLS]
    with ThreadPoolExecutor(options.at_once) as pool:
        headings = ["Stall", "Processes", "torchrun: rank", "trainsitter: rank", "line", "Slowest stop"]
        print_table(headings, pool.map(lambda case: row(*case), cases))


def defaults(options):
    print_table(["Rank", "Line", "Seconds"], [stall_trial("sleep", 2, 1, ["--on-hang=stop"])])


@contextmanager
def slow_server(seconds):
    class Trickle(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for _ in range(int(seconds * 2)):
                self.wfile.write(bytes(1024))
                time.sleep(0.5)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def pause_trial(event, ranks, seconds=15, nodes=None):
    """Whether a healthy job ran to its end with no alarm."""
    with slow_server(seconds) as url:
        command = job(ranks, "stalls.py", f"--what={event}", f"--url={url}", f"--seconds={seconds}", nodes=nodes)
        done, verdict = supervised(command, *STOP_SOON)
    # On a crowded machine the start-up is rightly warned of. While rank 0 pauses alone, it does hold the others up.
    start_up, has_paused, _ = done.stderr.partition("begins at")
    alarms = [each for each in verdict["warnings"] if each not in start_up and "holds the others up for" not in each]
    return done.returncode == 0 and bool(has_paused) and not alarms


def pauses(options):
    if nodes := options.nodes:
        trials = ((event, pause_trial(event, nodes, nodes=nodes)) for event in options.events or PAUSES)
        print_table(
            ["Pause of 15 s", f"{nodes} nodes"], ((event, "no alarm" if ok else "ALARM") for event, ok in trials)
        )
        return

    def row(event):
        return event, *("no alarm" if pause_trial(event, ranks) else "ALARM" for ranks in (1, 2))

    print_table(["Pause of 15 s", "One process", "Two ranks"], map(row, options.events or PAUSES))


def weights(output):
    return re.search(r"^weights (.*)", output, re.MULTILINE)[1]


def bare_weights(command):
    return weights(subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True).stdout)


def stacks_trial(takes):
    """How many takes showed the training loop, and whether the weights equal the bare job's."""
    command, answered = job(1, "resumable.py", "--busy", "--steps=60", "--pause=0"), 0
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/out", "w+") as output:
        environment, hold = os.environ | {"TRAINSITTER_HOME": folder}, Path(folder, "hold")
        hold.touch()
        run = subprocess.Popen([TRAINSITTER, "run", "--", *command, f"--hold={hold}"], env=environment, stdout=output)
        while "loss" not in Path(output.name).read_text() and run.poll() is None:
            time.sleep(0.1)
        for _ in range(takes):
            shown = subprocess.run([TRAINSITTER, "stacks"], env=environment, capture_output=True, text=True).stdout
            answered += "resumable.py:" in shown
        hold.unlink()
        run.wait()
        return answered, weights(Path(output.name).read_text()) == bare_weights(command)


def stacks(options):
    print_table(["Takes answered, of 500", "Same weights"], [stacks_trial(500)])


def kills_trial(kills, seed=None):
    """How many attempts a DDP job needed when a rank was killed at random, and whether its weights are the same."""
    steps, chance = 40 * (kills + 1), random.Random(seed)
    moments = [chance.randrange(40 * number + 10, 40 * number + 40) for number in range(kills)]
    with tempfile.TemporaryDirectory() as folder:
        command = job(2, "resumable.py", f"--steps={steps}", f"--save-to={folder}")
        resume = [f"--retries={2 * kills}", f"--checkpoint={folder}/*.pt", "--resume-args=--resume {checkpoint}"]
        environment = os.environ | LOOPBACK | {"TRAINSITTER_HOME": f"{folder}/home"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen([TRAINSITTER, "run", *resume, "--", *command], env=environment, **pipes) as run:
            output, victim = "", chance.randrange(2)
            for line in run.stdout:
                output += line
                if moments and (said := re.match(rf"rank {victim} pid (\d+) step {moments[0]} ", line)):
                    time.sleep(chance.random() * 0.03)
                    _kill(int(said[1]))
                    moments, victim = moments[1:], chance.randrange(2)
        attempts = len(set(re.findall(r"rank 0 pid (\d+)", output)))
        return attempts, weights(output) == bare_weights(job(2, "resumable.py", f"--steps={steps}", "--pause=0"))


def kills(options):
    print_table(["Attempts, for five kills", "Same weights"], [kills_trial(5)])


PARTS = {part.__name__: part for part in (stalls, defaults, pauses, stacks, kills)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--events", nargs="*")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--peer-runs", type=int, default=5)
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--nodes", type=int, choices=(2, 3), help="run stalls and pauses in front of srun")
    options = parser.parse_args()
    with slurm_cluster(options.nodes):
        for name in options.parts:
            PARTS[name](options)
