"""`diagnose --slurm` reads the logs of the job that it is asked about, and no others."""

import os
import sys
from pathlib import Path

import pytest

from trainsitter.platforms.slurm_records import look_up

SACCT = """#!{python}
import sys
columns = sys.argv[sys.argv.index("-o") + 1].split(",")
for record in {records!r}:
    print("|".join(record.get(column, "") for column in columns))
"""


@pytest.fixture
def accounting(monkeypatch):
    """A controller that has forgotten every job. Call it with the records that sacct answers with."""
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", os.path.abspath("bin"))

    def answer(*records):
        common = {"State": "FAILED", "ExitCode": "1:0", "WorkDir": os.getcwd(), "User": "ml", "NodeList": "n[07-09]"}
        records = [common | {"JobName": "a[1]|b"} | record for record in records]
        Path("bin/sacct").write_text(SACCT.format(python=sys.executable, records=records))
        Path("bin/sacct").chmod(0o755)

    return answer


def found_among(job, names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("text\n")
    return [os.path.relpath(path) for path in look_up(job, []).logs]


@pytest.mark.parametrize(
    ("pattern", "own", "other"),
    [
        ("slurm-%A_%a.out", "slurm-4711_13.out", "slurm-4000_1.out"),
        ("%j.txt", "4720.txt", "4711_13.txt"),
        ("%6A/%3a.txt", "004711/013.txt", "004711/014.txt"),
        ("%20J.txt", "0000004720.txt", "0000004721.txt"),
        ("%x-%u.txt", "a[1]|b-ml.txt", "other-ml.txt"),
        ("%N.%2n.%t.%s.%b", "n07.00.0.batch.3", "n08.00.0.batch.3"),
        ("%N-%j.txt", "host-4720.txt", "host-4721.txt"),
        ("100%%j-%q-%j", "100%j-%q-4720", "100%4720-%q-4720"),
        (r"\%j.txt", "%j.txt", "4720.txt"),
        ("", "slurm-4711_13.out", "slurm-4711_1.out"),
    ],
)
def test_patterns_from_accounting(accounting, pattern, own, other):
    accounting({"JobID": "4711_13", "JobIDRaw": "4720", "StdOut": pattern})
    assert found_among("4711_13", [own, other]) == found_among("4720", []) == [own]


@pytest.mark.parametrize("pattern", ["slurm-%A_%a.out", "%x.out", "slurm-%j.out"])
def test_a_missing_log_is_not_replaced_by_a_siblings(accounting, pattern):
    accounting({"JobID": "4711_3", "JobIDRaw": "4711", "StdOut": pattern})
    assert found_among("4711_3", ["slurm-4711_4.out", "slurm-4712.out", "other.out"]) == []


def test_the_state_is_that_of_the_task(accounting):
    accounting({"JobID": "4711_3", "JobIDRaw": "4712", "State": "TIMEOUT"}, {"JobID": "4711_4", "JobIDRaw": "4711"})
    assert look_up("4711_3", []).state == "TIMEOUT"


@pytest.mark.parametrize(
    ("job", "own"), [("12", ["gpt2_12.err", "logs/slurm-0012.out"]), ("4000_12", ["slurm-4000_12.out"])]
)
def test_logs_by_their_name_alone(accounting, job, own):
    accounting()
    others = ["slurm-4000_12.out", "slurm-5_12.out", "slurm-112.out", "depth-12-4001.out", "slurm-4000_120.out"]
    assert found_among(job, own + others) == own


@pytest.mark.slow
def test_each_task_of_an_array_on_real_slurm(cli, slurm):
    errors = {3: "RuntimeError: CUDA out of memory.", 4: "OSError: [Errno 28] No space left on device"}
    script = f"case $SLURM_ARRAY_TASK_ID in 3) echo '{errors[3]}';; 4) echo '{errors[4]}';; esac; exit 1"
    patterns = ["%x-%4A-%3a-%N.txt", "%8j.%J.%u.%n.%t.%s.100%%.txt"]
    arrays = [slurm.submit(script, "--array=3,4", "--job-name=my job", f"--output={each}") for each in patterns]
    slurm.wait_until_idle()
    for array in arrays:
        for task, error in errors.items():
            assert [Path(path).read_text() for path in look_up(f"{array}_{task}", []).logs] == [error + "\n"]
    assert cli.json("diagnose", "--slurm", f"{arrays[0]}_3")["cause"] == "gpu_oom"
