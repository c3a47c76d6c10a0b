"""Reads stacks with py-spy, for processes whose probe cannot answer. The kernel must let us read their memory."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise
from typing import NamedTuple

import msgspec

from trainsitter.config.installing import install_command
from trainsitter.logs.frames import is_users
from trainsitter.model.json_decoding import decode_optional
from trainsitter.model.stacks import Thread
from trainsitter.model.verdict import Location
from trainsitter.process import children
from trainsitter.process.read_permission import ADD_CAPABILITY

_PATIENT_TIMEOUT = 10


class Dump(NamedTuple):
    threads: list[Thread]
    rank: int | None
    """The rank that `mp.spawn` or `multiprocessing.Process` passed to the process's function."""
    integers: list[dict[str, int]]
    """The integer variables in each of the user's functions on the main thread, such as a loop's counter."""

    @property
    def frames(self) -> list[Location]:
        return next((thread.frames for thread in self.threads if thread.main), [])


class _Variable(msgspec.Struct):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[_Variable] | None = None


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    os_thread_id: int | None = None
    thread_name: str | None = None


def program() -> str | None:
    """Return the path of py-spy, if it is installed."""
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]))


def _dump(pid: int, *flags: str, timeout: float = 3) -> list[_Thread]:
    if (executable := program()) is None:
        return []
    text = children.output_of([executable, "dump", *flags, "--json", "--full-filenames", "--pid", str(pid)], timeout)
    return decode_optional(text, list[_Thread]) or []


def _main_thread(threads: list[_Thread], pid: int) -> _Thread | None:
    named = [thread for thread in threads if thread.os_thread_id == pid or thread.thread_name == "MainThread"]
    # py-spy does not always know names and ids, but it lists the oldest thread last.
    candidates = named or threads
    return candidates[-1] if candidates else None


def _location(frame: _Frame) -> Location:
    # From Python 3.11 on, py-spy puts the class before a method's name. The probe and tracebacks do not.
    return Location(frame.filename, frame.line, frame.name.rpartition(".")[2])


def _stacks(dumped: list[_Thread], pid: int) -> list[Thread]:
    threads = [thread for thread in dumped if thread.frames and thread.frames[-1].name != "_serve_requests"]
    main = _main_thread(threads, pid)
    return [
        Thread(
            thread.thread_name or ("MainThread" if thread is main else "thread"),
            thread is main,
            [_location(frame) for frame in reversed(thread.frames)],
            thread.os_thread_id,
        )
        for thread in threads
    ]


def python_threads(pid: int) -> list[Thread]:
    """Return the Python stack of each thread but the probe's, without pausing the process."""
    return _stacks(_dump(pid, "--nonblocking"), pid)


def _integers(frame: _Frame) -> dict[str, int]:
    return {each.name: int(each.repr) for each in frame.locals or [] if each.repr and each.repr.isdecimal()}


def _rank_argument(frames: list[_Frame]) -> int | None:
    """Return the rank that was passed to the function which multiprocessing runs. `frames` come innermost first."""
    for target, caller in pairwise(frames):
        if caller.filename.endswith("multiprocessing/process.py") and _location(caller).function == "run":
            is_torch_spawn = target.filename.endswith("torch/multiprocessing/spawn.py")
            return _integers(target).get("i" if is_torch_spawn else "rank")
    return None


def read(pid: int) -> Dump:
    """Return the stacks and the main thread's integers, without pausing the process."""
    dumped = _dump(pid, "--nonblocking", "--locals", timeout=_PATIENT_TIMEOUT)
    dumped = dumped or _dump(pid, "--nonblocking", timeout=_PATIENT_TIMEOUT)  # one unreadable variable fails it all
    main = _main_thread(dumped, pid)
    frames = main.frames if main else []
    integers = [_integers(frame) for frame in frames if is_users(_location(frame))]
    return Dump(_stacks(dumped, pid), _rank_argument(frames), integers)


def why_unreadable(pid: int) -> str:
    """Return py-spy's reason for failing on a process whose memory the kernel lets us open."""
    command = [program() or "py-spy", "dump", "--nonblocking", "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENT_TIMEOUT)
        reason = done.stderr.strip().partition("\n")[0].removeprefix("Error: ") or "it runs no Python code just now"
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    if "permission denied" in reason.lower() or "not permitted" in reason.lower():
        return f"a system call filter keeps py-spy from reading process {pid}; {ADD_CAPABILITY}"
    upgrade = install_command("py-spy", upgrade=True)
    return f"py-spy cannot read process {pid} ({reason}); a new Python may need `{upgrade}`"


def native_frames(pid: int) -> list[str]:
    """Return the main thread's native frames below its last Python frame. This pauses the process for a moment."""
    main = _main_thread(_dump(pid, "--native"), pid)
    if main is None:
        return []
    names = []
    for frame in main.frames:
        if frame.filename.endswith(".py") or frame.filename.startswith("<"):
            break
        names.append(f"{frame.name[:120]} ({os.path.basename(frame.filename)})")
    return names[:8][::-1]
