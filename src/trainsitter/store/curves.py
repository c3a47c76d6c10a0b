"""Reads a run's stored curves."""

from pathlib import Path

import msgspec

from trainsitter.model.curves import Mark, Point
from trainsitter.model.json_decoding import read_optional
from trainsitter.store.runs import node_folders


class StoredCurves(msgspec.Struct):
    metrics: dict[str, list[Point]] = {}
    resources: dict[str, list[Point]] = {}
    marks: list[Mark] = []


def stored_curves(folder: Path) -> StoredCurves:
    """Return the curves of the node that has the most metrics, among the run's first eight."""
    found = (read_optional(node / "curves.json", StoredCurves) for node in node_folders(folder)[:8])
    return max(filter(None, found), key=lambda curves: len(curves.metrics), default=StoredCurves())
