"""Reads the Flight Recorder dumps that the probe, or NCCL's watchdog, has written into the scratch folder."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trainsitter.logs.decoding import NotALog
from trainsitter.logs.flight_recorder import load_dump, summarize
from trainsitter.model.collectives import Call, RankRecord, pack_ranks
from trainsitter.model.json_decoding import read_optional

_DUMP = re.compile(r"(gloo|nccl|watchdog)_rank_(\d+)")
_GLOO = "gloo "


class _Transfer(msgspec.Struct):
    name: str
    peer: int | None


class _Groups(msgspec.Struct):
    time: int = 0
    members: dict[str, list[int]] = {}
    transfer: _Transfer | None = None


def _groups(scratch: Path, rank: int) -> _Groups:
    return read_optional(scratch / f"groups_rank_{rank}", _Groups) or _Groups()


def has_answered(scratch: Path, rank: int, since: int) -> bool:
    return _groups(scratch, rank).time >= since


def dump_files(scratch: Path) -> dict[int, dict[str, Path]]:
    """Return the files by rank and backend. The watchdog's dump is NCCL's too, and is the later one."""
    files: dict[int, dict[str, Path]] = {}
    with suppress(OSError):
        for path in sorted(scratch.glob("*_rank_*")):
            if named := _DUMP.fullmatch(path.name):
                files.setdefault(int(named[2]), {})["gloo" if named[1] == "gloo" else "nccl"] = path
    return files


def _with_gloo(nccl: RankRecord, gloo: RankRecord) -> RankRecord:
    """Add the groups of a job's gloo side, which are counted apart even where they have the same names."""
    groups = {_GLOO + name: each for name, each in gloo.groups.items() if each.entered is not None}
    pending = tuple(replace(call, group=_GLOO + call.group) for call in gloo.pending)
    return replace(nccl, groups=nccl.groups | groups, pending=nccl.pending + pending)


def _record(scratch: Path, rank: int, files: dict[str, Path]) -> RankRecord | None:
    groups = _groups(scratch, rank)
    members = {name: pack_ranks(ranks) for name, ranks in groups.members.items()}
    records = {}
    for backend, path in files.items():
        with suppress(OSError, NotALog):
            record = summarize(rank, load_dump(path.read_bytes()), members)
            if any(each.entered is not None for each in record.groups.values()):
                records[backend] = record
    if "nccl" in records:
        return _with_gloo(records["nccl"], records["gloo"]) if "gloo" in records else records["nccl"]
    found = records.get("gloo")
    if found and groups.transfer:
        call = Call("", 0, groups.transfer.name, is_p2p=True, peer=groups.transfer.peer)
        return replace(found, pending=(call, *found.pending))
    return found


def read_records(scratch: Path) -> list[RankRecord]:
    """Return the record of each rank that has made any collective."""
    records = (_record(scratch, rank, files) for rank, files in dump_files(scratch).items())
    return [record for record in records if record]
