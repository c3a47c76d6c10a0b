"""The dashboard's list, its updating in place, its attempt tabs and its metrics."""

import sys
import time
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import msgspec
import pytest
import requests
from harness import wait_until
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from support import fits, script

from trainsitter.model.run import Run, Supervisor, now
from trainsitter.process import table
from trainsitter.store.runs import Store, remember_summaries
from trainsitter.web.listing import _differences

HOSTILE = "<img src=x onerror=\"document.title='run'\">\\"
LOOKS = [(1280, "light"), (1280, "dark"), (375, "light"), (375, "dark")]


def a_run(run_id, *arguments, **fields):
    usual = {"name": "train.py", "state": "succeeded", "cwd": "/", "host": "gpu-7", "created": now()}
    return Run(id=run_id, command=["python", "train.py", *arguments], **usual | fields)


def store(*runs):
    for run in runs:
        Path("home/runs", run.id).mkdir(parents=True, exist_ok=True)
        Store(Path("home")).save(run)


def check_looks(page):
    for width, scheme in LOOKS:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert fits(page)
        expect(page.locator("#updating")).to_be_in_viewport()


def refresh(page):
    page.evaluate("attempting(refresh)")


def samples(url):
    text = requests.get(url.replace("?", "metrics?"), timeout=60).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_runs_are_told_apart_by_what_differs():
    def differences(*commands):
        return list(_differences([a_run(str(n), *each.split()) for n, each in enumerate(commands)]).values())

    assert differences("--lr 1 --bs 8", "--lr 2 --bs 8 --amp") == [["--lr 1"], ["--lr 2", "--amp"]]
    assert differences("--a 1 --b -2", "--a -2 --b 1") == [["--a 1", "--b -2"], ["--a -2", "--b 1"]]
    assert differences("--lr 1") == [[]]
    for ending in ("", "/y" * 50):
        first, second = differences(*(f"--data={'/x' * 50}/{n}{ending}" for n in "AB"))
        assert "/A" in first[0] and "/B" in second[0] and len(first[0]) <= 40
    swept = [a_run(lr, "--lr", lr, params={"lr": lr, "bs": "8"}) for lr in "12"]
    assert _differences(swept) == {"1": ["lr=1"], "2": ["lr=2"]}
    assert "a1a1" not in str(differences("--token hf_" + "a1" * 16, ""))


@pytest.mark.slow
def test_the_list(page, dashboard):
    gone = Supervisor(pid=1, started=-1, machine=table.machine())
    store(
        a_run("aaa", "--lr", "0.1", metrics={"loss": 0.25}),
        a_run("bbb", "--lr", "0.2", state="failed", project=HOSTILE),
        a_run("ccc", HOSTILE, name=HOSTILE, state="waiting", waiting_for="2 free GPUs"),
        a_run("ddd", state="waiting", supervisor=gone),
    )
    url = dashboard()
    page.goto(url)
    rows, state, search = page.locator("tbody tr"), page.get_by_label("state"), page.get_by_label("Search runs")
    for text in ("--lr 0.1", "aaa", "gpu-7", "0.25"):
        expect(page.locator("#run-aaa")).to_contain_text(text)
    expect(page.locator("#run-ccc")).to_contain_text(HOSTILE)
    check_looks(page)

    def shows(count, chosen, typed=""):
        expect(rows).to_have_count(count)
        expect(state).to_have_value(chosen)
        expect(search).to_have_value(typed)

    page.locator("#pick-aaa").press("Space")
    state.focus()
    page.keyboard.press("ArrowDown")
    shows(1, "failed")
    expect(state).to_be_focused()
    page.locator("#pick-bbb").press("Space")
    rows.get_by_role("link").press("Enter")
    page.wait_for_url("**/run?*")
    page.go_back()
    shows(1, "failed")
    page.go_back()
    shows(4, "")
    search.press_sequentially("LR 0.1")
    shows(1, "", "LR 0.1")
    page.go_back()
    shows(4, "")
    page.go_forward()
    shows(1, "", "LR 0.1")
    page.get_by_role("button", name="Compare 2").press("Enter")
    page.wait_for_url("**/compare?*")
    assert parse_qs(urlsplit(page.url).query)["id"] == ["aaa", "bbb"]

    page.goto(f"{url}&state=stopped")
    shows(0, "stopped")
    for run_state, why in (("waiting", "for 2 free GPUs"), ("lost", "supervisor vanished")):
        page.goto(f"{url}&state={run_state}")
        expect(rows).to_contain_text(why)
        rows.get_by_role("link").click()
        expect(page.locator("#why")).to_contain_text(why)
        check_looks(page)


@pytest.mark.slow
def test_a_refresh_keeps_what_the_reader_did_and_says_when_it_stops(cli, page):
    store(*(a_run(f"r{number}", environment={"A": "b"}) for number in range(40)))
    server = cli.start("web", "--port=0")
    url = server.stdout.readline().strip()
    page.goto(url)
    status = page.locator("#updating")
    page.locator("#pick-r5").press("Space")
    place = page.locator("#run-r5").bounding_box()["y"]
    store(a_run("new"))
    expect(page.locator("#run-new")).to_be_attached()
    expect(page.locator("#pick-r5")).to_be_checked()
    expect(page.locator("#pick-r5")).to_be_focused()
    assert page.locator("#run-r5").bounding_box()["y"] == pytest.approx(place, abs=2)

    page.locator("#run-r5 small").select_text()
    expect(status).to_contain_text("Paused")
    store(a_run("newer"))
    refresh(page)
    assert page.evaluate("getSelection().toString()").startswith("r5") and not page.locator("#run-newer").count()
    page.evaluate("getSelection().removeAllRanges()")
    refresh(page)
    expect(page.locator("#run-newer")).to_be_attached()
    expect(status).to_have_text("Live")

    page.goto(url.replace("?", "run?id=r5&"))
    page.get_by_text("Environment").press("Enter")
    store(a_run("r5", environment={"A": "changed"}))
    refresh(page)
    expect(page.get_by_text("A=changed")).to_be_visible()
    expect(page.get_by_text("Environment")).to_be_focused()
    server.terminate()
    server.wait()
    refresh(page)
    expect(status).to_contain_text("Not updating since")
    check_looks(page)


@pytest.mark.slow
def test_each_attempt_has_a_tab(cli, page, dashboard):
    job = """
        import os
        if not os.path.exists("tried"):
            open("tried", "w").close()
            raise ConnectionResetError("the first failure")
        raise KeyError("the second failure")
    """
    cli("run", "--retries=1", "--retry-on=user_code,network", "--backoff=0s", "--", *script(job))
    url = dashboard().replace("?", f"run?id={cli.last()['id']}&")
    page.goto(url)
    expect(page.locator("[aria-current=page]")).to_contain_text("Attempt 2")
    expect(page.locator("h1")).to_contain_text("KeyError")
    page.locator("#attempt-tab-1").press("Enter")
    expect(page.locator("[aria-current=page]")).to_contain_text("Attempt 1")
    expect(page.locator("#report")).to_contain_text('raise ConnectionResetError("the first failure")')
    expect(page.locator("#log")).to_contain_text("ConnectionResetError: the first failure")
    check_looks(page)
    assert [requests.get(f"{url}&attempt={each}", timeout=60).status_code for each in (2, 3, "x")] == [200, 404, 404]


@pytest.mark.slow
def test_metrics_of_a_live_run(cli, dashboard):
    code = (
        "import time\nfor step in range(1, 31): print(f'step {step} loss 0.5', flush=True); time.sleep(0.05)\ninput()"
    )
    job = cli.start("run", "--name", HOSTILE, "--", sys.executable, "-c", code, stdin=-1)
    url = dashboard()
    while "step 30" not in job.stdout.readline():
        assert job.poll() is None
    stopped = time.time()

    def values():
        return {each.name[16:]: each.value for each in samples(url) if each.labels.get("name") == HOSTILE}

    found = wait_until(
        lambda: (each := values()).get("seconds_since_progress", 0) > 3 and each.get("step") == 30 and each, pause=0.5
    )
    assert found["steps_per_second"] > 0 and found["seconds_since_progress"] < time.time() - stopped + 10
    job.communicate("\n")
    assert 0 < values()["goodput_ratio"] <= 1 and "seconds_since_progress" not in values()


@pytest.mark.slow
def test_a_heartbeat_does_not_hide_a_stall_from_the_metrics(cli, dashboard):
    job = cli.start("run", "--", "sh", "-c", "echo step 1 loss 2; echo step 2 loss 1; read end", stdin=-1)
    run = wait_until(lambda: next((each for each in cli.json("ls") if each["step"] == 2), None))
    url = dashboard()
    Path("home/runs", run["id"], "run.json").touch()
    at_least = (now() - msgspec.convert(cli.last()["last_progress"], datetime)).total_seconds()
    (seconds,) = [each.value for each in samples(url) if each.name.endswith("seconds_since_progress")]
    assert seconds >= round(at_least, 1) > 0
    job.communicate("\n")


def test_metrics_are_guarded_and_bounded(dashboard):
    store(*(a_run(f"r{n}", step=n, ended=now() - timedelta(seconds=n)) for n in range(150)))
    url = dashboard("--token=secret")

    def status(**headers):
        return requests.get(url.replace("?token=secret", "metrics"), headers=headers, timeout=60).status_code

    assert [status(), status(Authorization="Bearer no"), status(Authorization="Bearer secret")] == [403, 403, 200]
    found = samples(url)
    assert {each.value for each in found if each.name == "trainsitter_run_step"} == set(range(100))
    assert {each.labels["state"] for each in found if each.name == "trainsitter_run_state" and each.value} == {
        "succeeded"
    }
    assert [each.value for each in found if each.labels == {"state": "succeeded"}] == [150]


def test_remembered_summaries_follow_their_records(tmp_path):
    runs = Store(tmp_path)
    runs.folder("a").mkdir(parents=True)
    remember_summaries(tmp_path)
    for name in ("first", "second"):
        runs.save(a_run("a", name=name, ended=now()))
        runs.summaries()[0].name = "changed by a caller"
        assert [summary.name for summary in runs.summaries()] == [name]
    runs.remove("a")
    assert runs.summaries() == []
