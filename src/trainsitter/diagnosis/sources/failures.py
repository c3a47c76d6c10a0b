"""The parts of a failure that several sources need: its citation, its wording, and the meaning of an exit status."""

import signal

from trainsitter import redact
from trainsitter.diagnosis.rulebook import Match
from trainsitter.logs.lines import Writer
from trainsitter.model.evidence import Failure, Role, When, Who, Wording
from trainsitter.model.units import signal_name
from trainsitter.model.verdict import Citation

LONGEST_CITATION = 2000
_CRASHES = {signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS}
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_SIGNAL_MEANINGS: dict[int, tuple[Role, str, str]] = {
    signal.SIGKILL: (Role.SYMPTOM, "killed", "killed by {}"),
    signal.SIGABRT: (Role.SILENT, "native_crash", "crash in native code ({})"),
    signal.SIGXCPU: (Role.SYMPTOM, "time_limit", "CPU time limit reached ({})"),
    signal.SIGXFSZ: (Role.SYMPTOM, "resource_limit", "file size limit reached ({})"),
    **dict.fromkeys(_CRASHES, (Role.SYMPTOM, "native_crash", "crash in native code ({})")),
    **dict.fromkeys(_STOP_SIGNALS, (Role.SILENT, "cancelled", "stopped by {}")),
}


def cite(source: str, number: int | None, text: str, around: str = "") -> Citation:
    """Return a citation of the line, cut to the part around `around` if it is long."""
    if len(text) > LONGEST_CITATION:
        # Masking comes before the cut, because half a secret no longer looks like one.
        reach = max(0, text.find(around) - LONGEST_CITATION)
        text = redact.mask(text[reach : reach + 3 * LONGEST_CITATION])
        start = max(0, min(text.find(around) - LONGEST_CITATION // 3, len(text) - LONGEST_CITATION))
        text = text[start : start + LONGEST_CITATION]
    return Citation(source, number, text.rstrip())


def who_wrote(writer: Writer) -> Who:
    return Who(writer.rank, writer.host, writer.pid, writer.task, writer.local)


def role_of(match: Match) -> Role:
    return Role[match.rule.role.upper()]


def wording_of(match: Match | None) -> Wording:
    if match is None:
        return Wording()
    return Wording(
        rule=match.rule.id,
        priority=match.rule.priority,
        summary=match.fill(match.rule.summary),
        advice=match.fill(match.rule.advice),
        retry=match.rule.retry,
        accused_rank=match.number("culprit"),
        lost_host=match.values.get("lost_host"),
        needs_no_peer=match.rule.needs_no_peer,
    )


def _signal_behind(status: int) -> int | None:
    if status < 0:
        return -status
    if 128 < status < 160:  # A shell adds 128.
        return status - 128
    if status in (245, 247, 250):  # A launcher exited with its child's negative status.
        return 256 - status
    return None


def failure_from_status(status: int, who: Who, when: When, citation: Citation) -> Failure:
    """Return what the bare end of a process says. `status` is its exit code, or minus its signal."""
    if number := _signal_behind(status):
        role, cause, template = _SIGNAL_MEANINGS.get(number, (Role.SILENT, "unknown", "killed by {}"))
        summary = template.format(signal_name(number))
        status = -number
    elif status in (126, 127):
        problem = "found" if status == 127 else "executable"
        role, cause, summary = Role.SILENT, "config", f"a command was not {problem} (exit code {status})"
    else:
        cause = "unknown" if status in (1, 255) else "user_code"
        role, summary = Role.SILENT, f"exit with code {status}"
    return Failure(
        who=who,
        when=when,
        citations=(citation,),
        role=role,
        cause=cause,
        wording=Wording(summary=summary),
        status=status,
        fatal=True,
    )
