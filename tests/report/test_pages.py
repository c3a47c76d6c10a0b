"""Reports and the dashboard, in headless Chromium, on runs made by real jobs."""

import http.client
import os
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pexpect
import pytest
from harness import TRAINSITTER, wait_until
from playwright.sync_api import expect
from support import LOGS, fits, script

TOKEN = "hf_" + "a1" * 16
HOSTILE = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"
RANKS = f"""
    import os, sys, time
    rank = int(os.environ["RANK"])
    def barrier(): time.sleep(999)
    for step in range(300):
        print(f"step {{step}} loss {{90 if step == 123 else 1 / (step + 1):.4f}}") if rank == 0 else None
    open(f"done{{rank}}", "w").close()
    if rank == 2:
        while not all(os.path.exists(f"done{{other}}") for other in range(3)): time.sleep(0.02)
        print("\\x1b[31mkey {TOKEN}", {HOSTILE!r})
        time.sleep(999) if "hang" in sys.argv else int({HOSTILE!r})
    barrier()
"""


@pytest.mark.slow
def test_the_report_of_a_failure(cli, page):
    cli("run", "--nproc=3", "--", *script(RANKS))
    assert cli("report", "last", "-o", "r.html").returncode == 0 and TOKEN not in Path("r.html").read_text()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("r.html").absolute().as_uri())
    assert page.inner_text("h1").startswith("ValueError on rank 2") and page.title() != "run" and len(requests) == 1
    assert page.inner_text(".falls > span") == "rank 2" and "job.py" in page.inner_text(".own")
    assert "<script>" in page.inner_text("main") and "\x1b" not in page.content() and fits(page)
    assert "to 90" in page.inner_text("figcaption") and "ValueError" in page.inner_text(".hit")
    markdown = cli("report", "--markdown").stdout
    assert "ValueError on rank 2" in markdown and "<script>" not in "".join(markdown.split("```")[::2]).replace(
        "\\<", ""
    )
    assert re.search("Loss +[▁-▃]+█▁+ ", cli("show").stdout)


@pytest.mark.slow
def test_the_report_of_a_hang(cli, page):
    cli("run", "--nproc=3", "--hang-after=1s", "--on-hang=stop", "--", *script(RANKS), "hang")
    cli("report")
    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator("h3").all_inner_texts() == ["rank 2", "ranks 0-1"] and fits(page)


@pytest.mark.slow
def test_a_thousand_ranks_and_a_million_steps(cli, page):
    with open("big.log", "w") as log:
        log.writelines(
            f"step {step} loss {777 if step == 654_321 else 2 - step / 1e6:.5f}\n" for step in range(1_000_000)
        )
        for rank in [700, *range(700), *range(701, 1024)]:
            error = "CUDA out of memory." if rank == 700 else "Connection closed by peer [10.0.0.1]:1"
            rows = [
                "Traceback (most recent call last):",
                '  File "t.py", line 1, in <module>',
                f"RuntimeError: {error}",
            ]
            log.writelines(f"[rank{rank}]: {row}\n" for row in rows)
    cli("report", "big.log")
    page.goto(Path("report.html").absolute().as_uri())
    assert os.path.getsize("report.html") < 1 << 20 and page.locator(".track").count() < 12
    assert "to 777" in page.inner_text("figcaption") and page.inner_text(".hit").startswith("1000003")


def test_every_captured_log_makes_a_report(rules):
    from trainsitter.logs.sources import expand
    from trainsitter.report import data as report_data
    from trainsitter.report import pages

    for log in (LOGS / "captured").glob("*.log"):
        found = report_data.of_logs(expand([log]), "job", rules)
        rows = log.read_bytes().decode().split("\n")
        assert all(text[-20:] in rows[number - 1] for each in found.passages for number, text, hit in each.lines if hit)
        assert "job" in pages.as_html(found) and "job" in pages.as_markdown(found)


def test_the_step_rate_goes_by_when_lines_came():
    from trainsitter.report.run_charts import _step_rates
    from trainsitter.supervise.monitors.progress import ProgressMonitor

    points = []
    pulse = ProgressMonitor(lambda at, step, metrics: points.append((at, step, metrics["loss"])))
    for second in range(4):
        pulse._unread.add(f"step {10 * second} loss 1\n".encode(), second)
    pulse.catch_up()
    assert _step_rates(points) == [(1, 10), (2, 10), (3, 10)]


def test_a_report_never_replaces_its_log(cli):
    Path("job.log").write_text("KeyError: 1\n")
    assert cli("report", "job.log", "-o", "job.log").returncode == 2 and Path("job.log").read_text() == "KeyError: 1\n"


@pytest.mark.slow
def test_a_live_run_updates_and_its_log_follows_as_text(cli, page, dashboard):
    page.goto(dashboard("--prefix=/lab/me"))
    run = cli.start("run", "--name", HOSTILE, "--", "cat", stdin=-1)
    run.stdin.write(f"step 3/10 loss 0.5\n[rank1]: one {HOSTILE} {TOKEN}\n")
    run.stdin.flush()
    expect(page.locator("tbody tr")).to_contain_text("3/10")
    page.click("tbody a")
    expect(page.locator("#log")).to_contain_text(f"one {HOSTILE} ***")
    page.fill("#rank", "2")
    run.communicate("[rank2]: two\n")
    expect(page.locator("#log")).to_have_text("[rank2]: two")
    expect(page.locator("header")).to_contain_text("succeeded")
    assert page.title() != "run" and "/lab/me/run?" in page.url and fits(page)


@pytest.mark.slow
def test_filters_a_sweep_and_the_gpus(cli, page, dashboard, gpus):
    job = [sys.executable, "-c", "print('step 1 val_loss 9\\nstep 2 val_loss', 1 / {lr})"]
    cli("submit", "--gpus=1", "--project=p", "--sweep=lr=2,0,4", "--", *job)
    cli("wait")
    page.goto(dashboard())
    page.select_option("[name=cause]", "user_code")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="sweep").click()
    expect(page.locator("tr td:nth-child(3)")).to_have_text(["4", "2", "0"])
    expect(page.locator("figure .legend button")).to_have_count(2)  # the failed run printed nothing
    page.get_by_role("link", name="lr", exact=True).click()
    expect(page.locator("tr td:nth-child(3)")).to_have_text(["0", "2", "4"])
    page.get_by_role("link", name="GPUs").click()
    gpus(5, pid=4242, used=100)
    expect(page.locator("tbody tr").nth(5)).to_contain_text("in use by pid 4242")


def test_the_dashboards_guards(cli, dashboard):
    cli("run", "--", "true")
    Path("home/run.json").write_bytes(next(Path("home/runs").glob("*/run.json")).read_bytes())
    url = urlsplit(dashboard())

    def status(path, method="GET", **headers):
        connection = http.client.HTTPConnection(url.netloc, timeout=60)
        connection.request(method, path, headers=headers)
        return connection.getresponse().status

    assert (
        url.hostname == "127.0.0.1" and status(f"/?{url.query}") == status(f"/?{url.query}", Host="localhost:9") == 200
    )
    assert [
        status("/"),
        status("/?token=no"),
        status(f"/?{url.query}", Host="page.example"),
        status(f"/?{url.query}", "POST"),
    ] == [403, 403, 400, 405]
    assert [status(f"{path}{url.query}") for path in ("/run?id=..&", "/log?id=../..&", "/../run.json?")] == [404] * 3


def test_ls_watch(cli):
    terminal = pexpect.spawn(TRAINSITTER, ["ls", "--watch"], timeout=60, env=os.environ | {"TERM": "xterm"})
    terminal.expect("STATE")
    cli("run", "--name=later", "--", "true")
    terminal.expect("later")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert wait_until(lambda: not terminal.isalive()) and terminal.exitstatus == 130
