"""Implements `--check`: checks this node, or from outside a step all nodes of Slurm's allocation."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future

from trainsitter import redact
from trainsitter.config import Settings
from trainsitter.guard import guard, start_thread
from trainsitter.hardware.health import node
from trainsitter.model.health import NodeHealth, failed
from trainsitter.model.json_decoding import decode_optional
from trainsitter.model.units import format_duration
from trainsitter.model.verdict import Citation, Culprit, Verdict, make_verdict
from trainsitter.platforms.base import NotReady
from trainsitter.process import children
from trainsitter.process.module_command import module_command

_PAUSE = 0.05


class UnfitNodes(NotReady):
    """The job was not started, because of these nodes."""

    def __init__(self, nodes: list[NodeHealth]) -> None:
        first = nodes[0].problems[0]
        others = f" and {len(nodes) - 1} more are" if nodes[1:] else " is"
        summary = redact.mask(f"{nodes[0].node}{others} unfit, so the job was not started: {first.detail}")
        super().__init__(summary, first.cause or "unknown")
        lines = [f"{health.node}: {check.name}: {check.detail}" for health in nodes for check in health.problems]
        self.verdict: Verdict = make_verdict(
            self.cause,
            summary,
            outcome="failed",
            culprits=[Culprit(host=health.node) for health in nodes],
            phase="startup",
            evidence=[Citation("check", None, redact.mask(line)) for line in lines[:10]],
            advice=["`trainsitter check` on that node shows every check; --no-check starts the job all the same."],
            retry=first.retry,
            exit_code=125,
        )


def check_here(settings: Settings, leased: Collection[str] | None, pause: Callable[[float], None]) -> list[NodeHealth]:
    """Return this node's health, or nothing after an error of ours. Signals are heeded meanwhile, through `pause`."""
    result: Future[list[NodeHealth]] = Future()

    def check() -> None:
        found = []
        with guard("checking the node"):
            found.append(node.check_node(settings, leased))
        result.set_result(found)

    start_thread("check", check)
    while not result.done():
        pause(_PAUSE)
    return result.result()


def _output_of_step(count: int, settings: Settings, pause: Callable[[float], None]) -> bytes:
    layout = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--overlap", "--mpi=none"]
    options = ["--job-name=trainsitter-check", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
    limit = [] if settings.gpu_max_memory is None else [str(settings.gpu_max_memory)]
    command = ["srun", *layout, *options, *module_command(node.__name__, *limit)]
    deadline = time.monotonic() + settings.check_timeout
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        step = children.start(command, helper=True, start_new_session=True, **streams)
        try:
            while children.wait(step, _PAUSE) is None and time.monotonic() < deadline:
                pause(0)
        finally:
            step.terminate()  # srun then kills its tasks
        output.seek(0)
        return output.read()


def check_allocation(
    hosts: list[str], settings: Settings, pause: Callable[[float], None], warn: Callable[[str], None]
) -> list[NodeHealth]:
    """Return the health of each node, from a short step. If that step cannot run at all, warn and return nothing."""
    try:
        lines = _output_of_step(len(hosts), settings, pause).splitlines()
    except OSError as error:
        lines = [str(error).encode()]
    found = {}
    for line in lines:
        if health := decode_optional(line[line.find(b"{") :], NodeHealth):  # srun may label the line
            found[health.node] = health
    if not found:
        reason = lines[0].decode(errors="replace") if lines else "no answer"
        warn(f"--check could not run its step on the allocation's nodes, so they are not checked ({reason})")
        return []
    silent = [failed("report", f"no answer within {format_duration(settings.check_timeout)}", "node_failure")]
    return [found.get(host) or NodeHealth(host, silent) for host in hosts]
