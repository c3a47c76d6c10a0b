"""Checks the GPUs. The driver is read in a separate process, since its calls can block for ever."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from trainsitter.config import Settings
from trainsitter.hardware import devices
from trainsitter.hardware.backend import GPU_BACKEND
from trainsitter.hardware.gpus import USUAL_MEMORY_LIMIT, Card, CardHealth
from trainsitter.model.health import Check, failed
from trainsitter.model.json_decoding import decode_optional
from trainsitter.model.units import format_size
from trainsitter.process import children, table
from trainsitter.process.module_command import module_command

_TIMEOUT = 15.0  # without persistence mode, the driver needs a second or so to start each card

Finding = str | bool | None
"""What is wrong with a card: False for nothing, and None if the card does not tell."""


class _Reading(msgspec.Struct):
    cards: list[CardHealth]
    on_bus: int


def main() -> None:
    reader = GPU_BACKEND.open()
    cards = [reader.health(card) for card in reader.cards()] if reader else []
    sys.stdout.buffer.write(msgspec.json.encode(_Reading(cards, GPU_BACKEND.count_on_bus(Path(sys.argv[1])))))


def _read(sysfs: Path) -> _Reading | None:
    if not GPU_BACKEND.is_installed():
        return _Reading([], GPU_BACKEND.count_on_bus(sysfs))
    return decode_optional(children.output_of(module_command(__name__, str(sysfs)), _TIMEOUT), _Reading)


def _judge(name: str, cards: list[CardHealth], find: Callable[[CardHealth], Finding], well: str, cause: str) -> Check:
    findings = [(each.card, find(each)) for each in cards]
    if bad := [(card, finding) for card, finding in findings if finding]:
        detail = "; ".join(f"GPU {card.index} {finding}" for card, finding in bad)
        return failed(name, detail, cause, [card.uuid for card, _ in bad if card.uuid])
    silent = [str(card.index) for card, finding in findings if finding is None]
    if len(silent) == len(cards):
        return Check(name, None, "not supported")
    return Check(name, True, well + (f"; not supported by GPU {', '.join(silent)}" if silent else ""))


def _silence(health: CardHealth) -> Finding:
    if health.recovery:  # it did answer, and the check of recovery says with what
        return False
    return (health.card.lost or health.failing) and "does not answer, or has fallen off the bus"


def _recovery(health: CardHealth) -> Finding:
    return None if health.recovery is None else health.recovery and f"needs {health.recovery}"


def _remapping(health: CardHealth) -> Finding:
    if health.remapping_failed:
        return "could not remap a row of its memory, and needs replacing"
    return health.remapping_pending and "needs a reset to take bad memory out of use"


def _ecc(health: CardHealth) -> Finding:
    count = health.card.uncorrected_errors
    return None if count is None else count > 0 and f"has uncorrected ECC errors ({count})"


def _throttling(health: CardHealth) -> Finding:
    if health.slowdowns is None:
        return None
    return bool(health.slowdowns) and f"is slowed by {' and '.join(health.slowdowns)}"


def _links(health: CardHealth, machine: list[CardHealth]) -> Finding:
    """Unused links are inactive too, so a card is compared with the others of its model."""
    if health.active_links is None or health.card.mig:
        return None
    linked = [each.active_links for each in machine if each.card.name == health.card.name and each.active_links]
    # Bridges join cards in pairs, and may leave some cards without any link.
    may_have_no_bridge = not health.active_links and (len(linked) < 3 or len(linked) % 2 == 0)
    if may_have_no_bridge or health.active_links == max(linked):
        return False
    return f"has {health.active_links} active NVLinks, where others have {max(linked)}"


def _is_in_our_slurm_job(pid: int) -> bool:
    job = os.environ.get("SLURM_JOB_ID")
    return bool(job) and f"SLURM_JOB_ID={job}".encode() in table.read(pid, "environ").split(b"\0")


def _check_memory(machine: list[CardHealth], settings: Settings) -> Check:
    limit = USUAL_MEMORY_LIMIT if settings.gpu_max_memory is None else settings.gpu_max_memory
    cards = [each.card for each in machine]

    def is_held(card: Card) -> bool:
        # Another task of our job may have started already.
        return (card.memory_used or 0) > limit and not (card.pids and all(map(_is_in_our_slurm_job, card.pids)))

    def holder(health: CardHealth) -> Finding:
        card = health.card
        if card.memory_used is None:
            return None
        who = f"pid {', '.join(map(str, card.pids[:3]))}" if card.pids else "a process that is not visible here"
        return card in held and f"has {format_size(card.memory_used)} held by {who}"

    held = [card for card in cards if is_held(card)]
    if held:  # numbering the cards may have to start CUDA
        held = [card for card in GPU_BACKEND.visible(cards, os.environ) if card in held]
    if settings.devices:
        held = [card for card in held if any(card in GPU_BACKEND.named(cards, name) for name in settings.devices)]
    return _judge("gpu_memory", machine, holder, "no stranger holds any on the job's cards", "gpu_setup")


def _check_presence(reading: _Reading, cards: list[CardHealth], listed: str, *, leased: bool) -> Check:
    count = len(reading.cards)
    allocated = os.environ.get("SLURM_GPUS_ON_NODE", "")
    other_maker = not count and not reading.on_bus and devices.has_other_accelerators()
    is_sliced = any(each.card.mig for each in reading.cards)  # Slurm then counts the slices
    expected = {
        "the PCI bus has": reading.on_bus,
        "Slurm has allocated": int(allocated) if allocated.isdecimal() and not (other_maker or is_sliced) else 0,
    }
    for source, number in expected.items():
        if number > count and not leased:
            detail = f"{GPU_BACKEND.library} sees {count} GPUs, but {source} {number}"
            return failed("gpus", detail, "gpu_hardware" if count else "gpu_setup")
    if other_maker:
        return Check("gpus", None, "this maker's accelerators cannot be checked")
    if not cards:
        return Check("gpus", True, "none to check")
    return _judge("gpus", cards, _silence, listed, "gpu_hardware")


def check_cards(settings: Settings, leased: Collection[str] | None) -> tuple[list[Check], dict[str, str]]:
    """Return the checks, and the node's equipment. If the job has `leased` its cards, only those are judged."""
    if leased is not None and not leased:
        return [], {}
    if (reading := _read(settings.sysfs)) is None:
        return [failed("gpus", GPU_BACKEND.no_answer, "gpu_hardware")], {}
    machine = reading.cards
    cards = [each for each in machine if leased is None or each.card.uuid in leased]
    models = Counter(each.card.name or "unknown" for each in machine)
    listed = ", ".join(f"{count} x {name}" for name, count in sorted(models.items())) or "none"
    checks = [_check_presence(reading, cards, listed, leased=bool(leased))]
    links = sum(each.active_links or 0 for each in machine)
    if cards:
        checks += [
            _judge("recovery", cards, _recovery, "none is pending", "gpu_hardware"),
            _judge("row_remapping", cards, _remapping, "none is pending or has failed", "gpu_hardware"),
            _judge("ecc", cards, _ecc, "no uncorrected error", "gpu_hardware"),
            _judge("throttling", cards, _throttling, "none by heat or hardware", "gpu_hardware"),
            _judge("nvlink", cards, lambda each: _links(each, machine), f"{links} links are active", "gpu_hardware"),
        ]
    if cards and leased is None:  # a lease is given only on a card with room for the job
        checks.append(_check_memory(machine, settings))
    return checks, {"gpus": listed, "nvlink": str(links or "none")}
