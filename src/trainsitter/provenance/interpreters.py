"""Finds the Python that does a job's work, among those of its launchers and helpers."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainsitter.model.attempt_record import Process
from trainsitter.model.json_decoding import decode_optional
from trainsitter.model.provenance import Interpreter
from trainsitter.process import children, table
from trainsitter.provenance import commands, packages

_MAX_CANDIDATES = 100
_FRAMEWORKS = {"torch", "jax", "tensorflow", "mindspore", "paddlepaddle", "paddlepaddle-gpu", "mlx"}
_PYTHON = re.compile(r"python[\d.]*t?")
_SAME_ENVIRONMENT = ("srun", "mpirun", "mpiexec", "time", "nice", "numactl", "taskset")
_DESCRIBE = (
    "import sys; del sys.path[:sys.path[0] == '']; import json; "
    "print(json.dumps({'executable': sys.executable, 'version': sys.version.split()[0], 'path': sys.path}))"
)


@dataclass
class Candidate:
    interpreter: Interpreter
    script: str
    packages: dict[str, packages.Package]
    joined: bool = False
    seconds: float = 0


def _ask(program: str, environment: Mapping[str, str]) -> Interpreter | None:
    """Start an interpreter to learn its path. This is for jobs that have lost the probe."""
    if not _PYTHON.fullmatch(os.path.basename(program)):
        return None
    quiet = {name: value for name, value in environment.items() if not name.startswith("TRAINSITTER_")}
    lines = children.output_of([program, "-c", _DESCRIBE], timeout=10, env=quiet).splitlines()
    return decode_optional(lines[-1], Interpreter) if lines else None


def _from_command(command: Sequence[str]) -> Interpreter | None:
    """Return the interpreter that the command names, or that its program names in its first line."""
    programs = command[:1]
    if os.path.basename(command[0]) in _SAME_ENVIRONMENT and not any("--container" in word for word in command):
        programs = command[1:]
    for program in filter(None, map(shutil.which, programs)):
        with suppress(OSError), open(program, "rb") as file:
            line = file.readline(500)
            words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
            if python := next((word for word in [program, *words] if _PYTHON.fullmatch(os.path.basename(word))), None):
                return _ask(python, os.environ)
    return None


def _from_process(pid: int) -> Interpreter | None:
    program = os.fsdecode(table.read(pid, "cmdline").partition(b"\0")[0])
    pairs = (os.fsdecode(pair).partition("=") for pair in table.read(pid, "environ").split(b"\0"))
    with suppress(OSError):
        if os.path.samefile(f"/proc/{pid}/root", "/"):  # a container's paths mean other files here
            program = os.path.join(os.readlink(f"/proc/{pid}/cwd"), program) if "/" in program else program
            return _ask(program, {name: value for name, _, value in pairs if name})
    return None


class InterpreterFinder:
    """Reads an interpreter's packages when it first runs a script, so that a job's own `pip install` counts."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._positions = {os.path.basename(word): index for index, word in enumerate(commands.words_of(command))}
        self._candidates: dict[tuple[Interpreter, str], Candidate] = {}
        self._asked_programs: set[bytes] = set()
        self._has_read_command = False

    def _add(self, interpreter: Interpreter | None, script: str = "") -> Candidate | None:
        if interpreter is None:
            return None
        key = interpreter, script
        if key not in self._candidates and len(self._candidates) < _MAX_CANDIDATES:
            self._candidates[key] = Candidate(interpreter, script, packages.installed(interpreter.path))
        return self._candidates.get(key)

    def add_probed(self, processes: Iterable[Process]) -> None:
        for process in processes:
            if candidate := self._add(process.interpreter, "".join(process.argv)):
                candidate.joined |= process.joined
                candidate.seconds = max(candidate.seconds, ((process.died or time.time_ns()) - process.started) / 1e9)

    def add_unprobed(self, pids: Iterable[int]) -> None:
        """Look at the job's processes, and failing that at its command, unless a framework has been found already."""
        if any(_FRAMEWORKS & candidate.packages.keys() for candidate in self._candidates.values()):
            return
        for pid in pids:
            program = table.read(pid, "cmdline").partition(b"\0")[0]
            if program not in self._asked_programs and len(self._asked_programs) < _MAX_CANDIDATES:
                self._asked_programs.add(program)
                self._add(_from_process(pid))
        if not self._candidates and not self._has_read_command:
            self._has_read_command = True
            self._add(_from_command(self._command))

    def best(self) -> Candidate | None:
        def likelihood(candidate: Candidate) -> tuple[float, ...]:
            has_framework = bool(_FRAMEWORKS & candidate.packages.keys())
            position = self._positions.get(os.path.basename(candidate.script), -1)  # launchers come first
            is_own_script = candidate.script.endswith(".py")
            as_named_script = position if is_own_script else -1
            return candidate.joined, as_named_script, has_framework, is_own_script, position, candidate.seconds

        return max(self._candidates.values(), key=likelihood, default=None)
