"""Supports Slurm. It ends a job with SIGTERM whatever the reason, so we ask it for the reason."""

import os
import re
import time
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from trainsitter.model.attempt_record import Stop
from trainsitter.model.run import Placement
from trainsitter.platforms.base import Platform, int_variable
from trainsitter.process import children

_NO_REAL_STEP = 0xFFFFFF00  # the batch script and salloc's shell have numbers above this
_MAX_HOSTS = 20_000
_TIME_LIMIT_WINDOW = (-5, 900)  # seconds: clocks differ, and Slurm looks at limits only twice a minute


def ask(*command: str, tries: int = 3, **variables: str) -> str:
    """Return what one of Slurm's commands prints. It is tried again because Slurm's own SIGTERM may kill it too."""
    for attempt in range(tries):
        time.sleep(0.1 * attempt)
        if answer := children.output_of(command, timeout=5, env=os.environ | variables).strip():
            return answer
    return ""


def expand_hosts(listed: str) -> list[str]:
    """Return the names in a host list such as `n[01-03,7],login`."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", listed):
        if not (match := re.match(r"([^\[]*)\[([\d,-]+)\](.*)", pattern)):
            hosts.append(pattern)
            continue
        for low, _, high in (span.partition("-") for span in match[2].split(",")):
            last = min(int(high or low), int(low) + _MAX_HOSTS - len(hosts))
            for value in range(int(low), last + 1):
                hosts += expand_hosts(f"{match[1]}{value:0{len(low)}d}{match[3]}")
    return hosts


class _Status(NamedTuple):
    state: str
    reason: str
    preempted: bool
    requeued: bool
    """Whether the job has been requeued since it last started."""


class Slurm(Platform):
    def locate(self) -> Placement:
        variables = self.environment
        get = variables.get
        job = get("SLURM_JOB_ID") or get("SLURM_JOBID")
        step = int_variable(variables, "SLURM_STEP_ID", "SLURM_STEPID")
        in_step = step is not None and step < _NO_REAL_STEP
        restarts = int_variable(variables, "SLURM_RESTART_COUNT") or 0
        array = None
        if task := get("SLURM_ARRAY_TASK_ID"):
            array = f"{get('SLURM_ARRAY_JOB_ID')}_{task}"
        node = nodes = None
        if in_step:
            node = int_variable(variables, "SLURM_PROCID", "SLURM_NODEID")
            nodes = int_variable(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES")
        details = {"step": step if in_step else None, "array_task": array, "name": get("SLURM_JOB_NAME")}
        return Placement(
            platform="slurm",
            job_id=job,
            # srun's port tells steps apart even when a cluster has begun to count its jobs anew.
            key=f"{get('SLURM_CLUSTER_NAME')} {job} {array} {step} {restarts} {get('SLURM_SRUN_COMM_PORT')}",
            host=get("SLURMD_NODENAME"),
            hosts=expand_hosts(get("SLURM_STEP_NODELIST") or get("SLURM_JOB_NODELIST", "")),
            node=node,
            nodes=nodes,
            restarts=restarts,
            details={name: value for name, value in details.items() if value is not None},
        )

    @property
    def _reference(self) -> str:
        """Return the job's id for scontrol. One task of an array has the array's id, which stands for them all."""
        return str(self.placement.details.get("array_task") or self.placement.job_id or "")

    @cached_property
    def _configuration(self) -> dict[str, str]:
        return dict(re.findall(r"(?m)^(\w+) *= *(\S+)", ask("scontrol", "show", "config", tries=2)))

    def seconds_to_kill(self) -> float:
        return float(int_variable(self._configuration, "KillWait") or 30)

    @property
    def signals_only_its_tasks(self) -> bool:
        """Whether SIGTERM goes to the batch script or task alone, and not to their children. That is the default."""
        tracking = self._configuration.get("ProctrackType", "cgroup")
        return "cgroup" in tracking and self._configuration.get("SignalChildrenProcesses", "no").lower() != "yes"

    def _squeue_row(self, columns: str, tries: int = 3) -> list[str] | None:
        """Return these columns of squeue for our job, or None if it does not answer."""
        command = ["squeue", "-h", "-t", "all", "-j", self.placement.job_id or "", "-O", f"jobid:|,{columns}"]
        for row in ask(*command, tries=tries, SLURM_TIME_FORMAT="%s").splitlines():
            job, *values = map(str.strip, row.split("|"))
            if job == self.placement.job_id:  # an array's own id stands for all its tasks
                return values + [""] * columns.count("|")
        return None

    def current_hosts(self) -> list[str]:
        """Return the nodes that the job has now, or none if Slurm does not answer."""
        row = self._squeue_row("nodelist:|", tries=1)
        return expand_hosts(row[0]) if row else []

    def _seconds_past_projected_end(self, moment: float) -> float | None:
        """Compare `moment` with the end that Slurm projected at the start. The limit may have changed since."""
        end = int_variable(self.environment, "SLURM_JOB_END_TIME")
        return moment - end if end else None

    def seconds_left(self) -> float | None:
        """Return the time until Slurm ends the job, at its limit or after a preemption, if that is known."""
        if (row := self._squeue_row("state:|,endtime:|,preempttime:|", tries=1)) is None:
            since = self._seconds_past_projected_end(time.time())
            return None if since is None else -since
        state, end, preempted = row[:3]
        if state != "RUNNING":
            return 0 if state == "COMPLETING" else None
        if end == "NONE":  # the job has no limit, and then squeue does not tell the end of a grace time either
            return float("inf")
        minutes_over = "0" if preempted.isdecimal() else self._configuration.get("OverTimeLimit", "0")
        if not (end.isdecimal() and minutes_over.isdecimal()):
            return None
        return int(end) + 60 * int(minutes_over) - time.time()

    def _status(self, tries: int = 3) -> _Status | None:
        if (row := self._squeue_row("state:|,reason:|,preempttime:|,restartcnt:|", tries)) is None:
            return None
        state, reason, preempted, restarts = row[:4]
        requeued = restarts.isdecimal() and int(restarts) > self.placement.restarts
        return _Status(state, reason, preempted[:1].isdecimal(), requeued)

    def _lost_node(self) -> str | None:
        nodes = self.environment.get("SLURM_JOB_NODELIST", "")
        rows = [row.split() for row in ask("sinfo", "-h", "-N", "-n", nodes, "-o", "%N %t").splitlines()]
        down = next((row[0] for row in rows if len(row) > 1 and re.search(r"down|fail|\*", row[1])), None)
        return down or self._lost_node_on_record()

    def _lost_node_on_record(self) -> str | None:
        """Return a node that failed and may be back in service already.

        Newer versions of Slurm keep its name. With older ones, only srun's message in the job's log has it.
        """
        job_details = ask("scontrol", "show", "job", self._reference)
        if failed_node := re.search(r"FailedNode=([\w.-]+)", job_details):
            return failed_node[1]
        if not (log_path := re.search(r"StdErr=(.+)", job_details)):
            return None
        with suppress(OSError), open(log_path[1], "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 16_000))
            tail = log.read().decode(errors="replace")
            reasons = re.findall(r"CANCELLED AT \S+ (.*)", tail)
            hosts = re.findall(r"Node failure on ([\w.-]+)", tail)
            if hosts and (not reasons or "NODE FAILURE" in reasons[-1]):
                return str(hosts[-1])
        return None

    def explain_stop(self, stop: Stop) -> Stop:
        if stop.typed or stop.origin != "outside" or stop.cause not in ("cancelled", "preempted"):
            return stop
        out_of_time = replace(stop, cause="time_limit", summary="Slurm's time limit was reached", retry="yes")
        since_end = self._seconds_past_projected_end(stop.time / 1e9)
        is_at_limit = since_end is not None and _TIME_LIMIT_WINDOW[0] <= since_end <= _TIME_LIMIT_WINDOW[1]
        if (status := self._status(tries=1 if is_at_limit else 3)) is None:
            return out_of_time if is_at_limit else stop
        return self._explain_status(stop, status, out_of_time)

    def _explain_status(self, stop: Stop, status: _Status, out_of_time: Stop) -> Stop:
        state, reason, preempted, requeued = status
        stop = replace(stop, requeued=requeued)
        again = "; Slurm has requeued the job" if requeued else ""
        if reason == "TimeLimit" or state in ("TIMEOUT", "DEADLINE"):
            return out_of_time
        if preempted or state == "PREEMPTED":
            return replace(stop, cause="preempted", summary=f"preempted by another job{again}", retry="yes")
        node_failed = state == "NODE_FAIL" or reason == "NodeDown"
        host = self._lost_node() if requeued or node_failed else None
        if host or node_failed:
            summary = f"node {host} was lost" if host else "a node was lost"
            return replace(stop, cause="node_failure", summary=summary + again, host=host, retry="elsewhere")
        if requeued:
            return replace(stop, cause="preempted", summary="requeued by Slurm or with scontrol", retry="yes")
        if stop.cause == "preempted":  # the job stopped on Slurm's --signal, and nothing is preempting it
            return replace(stop, cause="time_limit", summary="saved and stopped ahead of Slurm's time limit")
        return replace(stop, summary="cancelled with scancel") if state in ("COMPLETING", "CANCELLED") else stop

    def _job_fields(self) -> dict[str, str]:
        """Return the fields of `scontrol show job` that are set, each up to its first space."""
        return dict(re.findall(r"(?<!\S)(\w+)=([^\s(]+)", ask("scontrol", "show", "job", self._reference)))

    def _can_start_without(self, hosts: list[str], fields: dict[str, str]) -> bool:
        """Return False if the job asks for one of these nodes by name, or if its partitions have too few others."""
        if set(hosts) & set(expand_hosts(fields.get("ReqNodeList", ""))):
            return False
        listed = ask("sinfo", "-h", "-p", fields["Partition"], "-o", "%N") if "Partition" in fields else ""
        others = set(expand_hosts(",".join(listed.split()))).difference(hosts)
        return not listed or len(others) >= (int_variable(self.environment, "SLURM_JOB_NUM_NODES") or 1)

    def _exclude(self, hosts: list[str]) -> str:
        """Exclude nodes from the job, which must be pending. Return the end of the message for the user."""
        listed, fields = ",".join(hosts), self._job_fields()
        nodes = ",".join(filter(None, [fields.get("ExcNodeList"), listed]))
        # Slurm would accept the exclusion, and then hold the job for good.
        if not self._can_start_without(expand_hosts(nodes), fields):
            return f"but node {listed} is not excluded, since the job could never start without it"
        for _ in range(3):
            children.output_of(["scontrol", "update", f"JobId={self._reference}", f"ExcNodeList={nodes}"], timeout=5)
            if set(hosts) <= set(expand_hosts(self._job_fields().get("ExcNodeList", ""))):
                return f"without node {listed}"
        return f"but could not exclude node {listed}"

    def requeue(self, without: list[str]) -> str:
        """Requeue the job, excluding the nodes `without`. This ends the job and us. Return a message for the user."""
        job = self._reference
        if (status := self._status()) and status.requeued:
            return f"Slurm has requeued job {job} already"
        children.output_of(["scontrol", "requeue", job], timeout=10)
        if not ((status := self._status()) and status.requeued):
            return f"Slurm would not requeue job {job}; only batch jobs without --no-requeue can be"
        return f"requeued job {job}, {self._exclude(without)}" if without else f"requeued job {job}"


PLATFORM = Slurm
