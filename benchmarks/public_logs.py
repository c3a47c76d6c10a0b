"""Scores `diagnose` on whole logs from public repositories, against the model-made labels in public_logs.jsonl.

The logs belong to their authors and are not kept here. Each is read from a clone of its repository.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import diagnosed, print_table

LABELS = Path(__file__).with_suffix(".jsonl")


def verdict_of(clones, label):
    clone = clones / label["repository"]
    log = subprocess.run(["git", "-C", clone, "show", f"{label['commit']}:{label['path']}"], capture_output=True)
    if log.returncode:
        sys.exit(f"cannot read {label['path']} in {clone}: {log.stderr.decode(errors='replace').strip()}")
    return diagnosed(log.stdout)


def marks(label, verdict):
    """Return each measure that applies to this log, and whether it holds."""
    accepted = {label["cause"], *label["also"]}
    blame = {"cause": verdict["cause"] in accepted}
    if label["rank"] is not None:
        blame["rank"] = (verdict["culprit"] or {}).get("rank") == label["rank"]
    found = {f"Outcome: {label['outcome']}": verdict["outcome"] == label["outcome"]}
    if label["outcome"] == "failed":
        found |= {f"Failed jobs: {name}": is_right for name, is_right in blame.items()}
    elif label["cause"] == "none":
        found["Healthy jobs not called failed"] = verdict["outcome"] != "failed"
    return found | {"Not both certain and wrong": all(blame.values()) or verdict["confidence"] != "certain"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, help="a folder with a clone of each repository, at OWNER/NAME")
    clones = parser.parse_args().clones
    labels = list(map(json.loads, LABELS.read_text().splitlines()))
    if missing := sorted({each["repository"] for each in labels if not (clones / each["repository"]).is_dir()}):
        commands = (f"git clone --bare https://github.com/{name} {clones / name}" for name in missing)
        sys.exit("\n".join(["Some clones are missing. These commands make them:", *commands]))
    results = defaultdict(list)
    with ThreadPoolExecutor(2) as pool:
        for label, verdict in zip(labels, pool.map(partial(verdict_of, clones), labels), strict=True):
            for measure, holds in marks(label, verdict).items():
                results[measure].append(holds)
                if not holds:
                    print(f"{label['repository']} {label['path']} ({measure}): {verdict['summary']}", file=sys.stderr)
    print_table(["Measure", "Logs"], ([name, f"{sum(each)}/{len(each)}"] for name, each in sorted(results.items())))


if __name__ == "__main__":
    main()
