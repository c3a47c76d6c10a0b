"""Stores and reads the sums of a run's stack samples."""

import gzip
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from trainsitter.model.json_decoding import decode_optional
from trainsitter.model.samples import NodeSamples
from trainsitter.store.runs import node_folders

SAMPLES = "samples.json.gz"


def encode_samples(samples: NodeSamples) -> bytes:
    return gzip.compress(msgspec.json.encode(samples), 3)


def stored_samples(run_folder: Path, *, without: Path | None = None) -> list[NodeSamples]:
    """Return those of each node that has any, apart from the node whose folder is `without`."""
    found = []
    for folder in node_folders(run_folder):
        with suppress(OSError, EOFError, zlib.error):
            if folder != without:
                found.append(decode_optional(gzip.decompress((folder / SAMPLES).read_bytes()), NodeSamples))
    return [samples for samples in found if samples and samples.format == 1]
