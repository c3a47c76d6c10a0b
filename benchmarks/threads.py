"""Scores the cause and the advice of `diagnose` against the fixes that public threads found.

Each log in thread_logs/ was rebuilt from excerpts of the thread that its model-made label names as `source`.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import diagnosed, print_table

LOGS = Path(__file__).with_name("thread_logs")
MEASURES = ["Cause", "Fix", "Retry", "Not both certain and wrong"]


def marks(label):
    """Return whether each measure holds for this log, or None where its label does not say."""
    verdict = diagnosed((LOGS / label["file"]).read_bytes())
    cause = verdict["cause"] in (label["cause"], *label["also"])
    advice = " ".join(verdict["advice"][:3]).lower()
    fix = any(word in advice for word in label["fix_words"])
    retry = None if label["retryable"] is None else (verdict["retry"] in ("yes", "elsewhere")) == label["retryable"]
    return dict(zip(MEASURES, [cause, fix, retry, cause or verdict["confidence"] != "certain"], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--misses", action="store_true", help="name the logs that were missed, and in what")
    name_misses = parser.parse_args().misses
    labels = list(map(json.loads, (LOGS / "labels.jsonl").read_text().splitlines()))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(marks, labels))
    rows = []
    for measure in MEASURES:
        scored = {label["file"]: each[measure] for label, each in zip(labels, results, strict=True)}
        missed = [name for name, holds in scored.items() if holds is False]
        count = sum(holds is not None for holds in scored.values())
        rows.append([measure, f"{count - len(missed)}/{count}"])
        if name_misses:
            print(f"{measure}: {' '.join(missed)}", file=sys.stderr)
    print_table(["Measure", "Threads"], rows)


if __name__ == "__main__":
    main()
