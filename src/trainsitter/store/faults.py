"""Remembers hardware verdicts in the home. Each is a file of its own, so hosts that share the home need no lock."""

import hashlib
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import msgspec

from trainsitter.guard import call_with_timeout
from trainsitter.model.health import Fault, suspects
from trainsitter.model.json_decoding import read_optional
from trainsitter.model.run import now
from trainsitter.store.files import make_private_folder, write_atomically

_KEPT_FOR = timedelta(days=30)
_TIMEOUT = 3.0


class FaultHistory:
    """Its methods raise OSError if the home cannot be used or does not answer, unless they say otherwise."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "faults"

    def _stored(self) -> dict[Path, Fault]:
        faults = {path: read_optional(path, Fault) for path in self._folder.glob("*.json")}
        return {path: fault for path, fault in faults.items() if fault and fault.schema == 1}

    def add(self, faults: list[Fault]) -> None:
        def write() -> None:
            make_private_folder(self._folder)
            for fault in faults:
                # Every node of a run may report the same fault.
                name = hashlib.sha256(repr((fault.run, fault.attempt, fault.node, fault.card)).encode()).hexdigest()
                write_atomically(self._folder / f"{name[:20]}.json", msgspec.json.encode(fault))
            for path, fault in self._stored().items():
                if now() - fault.time > _KEPT_FOR:
                    path.unlink(missing_ok=True)

        call_with_timeout(write, _TIMEOUT)

    def recent(self) -> list[Fault]:
        """Return the faults of the last 30 days, newest first."""
        faults = [each for each in call_with_timeout(self._stored, _TIMEOUT).values() if now() - each.time <= _KEPT_FOR]
        return sorted(faults, key=lambda fault: fault.time, reverse=True)

    def suspect_cards(self) -> dict[str, float]:
        """Return the weight of each card to avoid, by UUID. Without a readable history there is none."""
        with suppress(OSError):
            return suspects(self.recent(), lambda fault: fault.card, now())
        return {}
