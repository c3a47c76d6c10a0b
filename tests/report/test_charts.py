"""The charts and the comparison of runs, in headless Chromium, on runs made by real jobs."""

import json
import math
import re
import sys
from pathlib import Path

import pytest
from harness import wait_until
from playwright.sync_api import expect
from support import fits, script

from trainsitter.model.curves import Curve, by_step, thinned

HOSTILE = "<img src=x onerror=document.title='run'>'</script>"
RETRIED = """
    import math, os, sys, time
    is_retry = os.path.exists("tried")
    open("tried", "w").close()
    for step in range(101, 301) if is_retry else range(1, 151):
        loss = 90 if step == 123 and not is_retry else math.nan if step > 290 else 3 / step**0.3 + step % 7 / 50
        loss *= 8 if step > 230 else 1
        print(f"step {step} loss {loss:.4f} accuracy {step / 400} lr {1e-4 / step:.3g}", flush=True)
        if step % 100 == 0:
            print(f"Saving model checkpoint to out/checkpoint-{step}", flush=True)
        time.sleep(0.004)
    if not is_retry:
        raise ConnectionResetError(104, "Connection reset by peer")
"""


def watch_errors(page):
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    return errors


def ink(plot):
    """Return the height of the highest blue pixel as a share of the canvas, and a digest of the drawing."""
    return plot.locator("canvas").evaluate("""canvas => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        let top = 1, digest = 0;
        for (let at = 0; at < data.length; at += 4) {
            digest = (digest * 31 + data[at] + data[at + 3]) | 0;
            if (data[at + 3] > 20 && data[at + 2] > data[at] + 120) top = Math.min(top, at / data.length);
        }
        return [top, digest];
    }""")


def check_widths_and_schemes(page):
    for width in (375, 1200):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(
            "() => [...document.querySelectorAll('#charts .plot')]"
            ".every(plot => plot.clientWidth == plot.querySelector('.uplot')?.clientWidth)"
        )
        for scheme in ("dark", "light"):
            before = ink(page.locator(".plot").first)
            page.emulate_media(color_scheme=scheme)
            wait_until(lambda before=before: ink(page.locator(".plot").first) != before)
            assert fits(page)


@pytest.mark.parametrize("spike", [777.0, -777.0])
def test_a_spike_survives_thinning_beside_a_nan_and_at_one_time(spike):
    curve = Curve()
    for step in range(20_000):
        curve.add((0, step, spike if step == 12_345 else None if step == 12_346 else math.sin(step)))
    kept = by_step(thinned(curve.points(), 100))
    assert (12_345, spike) in kept and (12_346, None) in kept and len(kept) < 110


@pytest.mark.slow
def test_checkpoints_that_are_saved_in_silence_are_marked(cli):
    Path("old.pt").write_text("weights")
    job = "echo step 7 loss 1; read go; echo weights > new.pt"
    run = cli.start("run", "--checkpoint=*.pt", "--", "sh", "-c", job, stdin=-1)
    wait_until(lambda: cli.last()["step"] == 7)
    run.communicate("\n")
    marks = json.loads(Path("home/runs", cli.last()["id"], "curves.json").read_text())["marks"]
    assert [mark[2:] for mark in marks] == [["checkpoint", "new.pt"]]


@pytest.mark.slow
def test_the_charts_of_a_report(cli, page):
    cli("run", "--retries=1", "--", *script(RETRIED))
    cli("report")
    errors, requests = watch_errors(page), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("report.html").absolute().as_uri())
    check_widths_and_schemes(page)
    figure = page.locator("#charts figure").first
    plot, readout = figure.locator(".plot"), figure.locator(".readout")
    for kind in ("checkpoint", "warning", "restart", "NaN"):
        expect(figure.locator(".legend")).to_contain_text(kind)
    assert {"accuracy", "lr"} <= {text.split()[0] for text in page.locator("figcaption").all_inner_texts()}
    marks = json.loads(figure.locator(".chart").get_attribute("data-chart"))["marks"]
    assert [step for _, step, kind, _ in marks if kind in ("checkpoint", "restart")] == [100, 200, 300, 150]
    assert [step for _, step, _, text in marks if text.startswith("the loss spiked")] == [231]

    page.get_by_role("button", name="step", exact=True).click()
    page.get_by_label("Smoothing").fill("0.99")
    assert ink(plot)[0] < 0.15  # the spike is in steps that the retry repeated
    plot.press("ArrowUp")
    expect(readout).to_contain_text(re.compile(r"step 123.*loss 90 smoothed"))
    plot.press("End")
    expect(readout).to_contain_text(re.compile(r"loss NaN.*checkpoint: out/checkpoint-300"))
    box = plot.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 122 / 299 + 3, box["y"] + 12)
    expect(readout).to_contain_text("loss 90")
    whole = ink(plot)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.8, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(figure.get_by_role("button", name="reset")).to_be_enabled()
    assert ink(plot) != whole
    plot.press("0")
    assert ink(plot) == whole
    figure.get_by_role("button", name="log").press("Enter")
    assert ink(plot) != whole and not errors and len(requests) == 1

    touched = page.context.browser.new_page(has_touch=True, viewport={"width": 375, "height": 800})
    touched.goto(page.url)
    touched.locator(".plot").first.tap()
    expect(touched.locator(".readout").first).to_contain_text("s")
    plain = page.context.browser.new_page(java_script_enabled=False)
    plain.goto(page.url)
    assert re.search(r"to 90, and ended at NaN.*checkpoint at step 100", plain.inner_text(".chart"), re.DOTALL)


@pytest.mark.slow
def test_a_chart_keeps_its_state_through_a_refresh(cli, page, dashboard):
    run = cli.start("run", "--", "cat", stdin=-1)
    others = " ".join(f"m{number}=1" for number in range(12))
    run.stdin.write("".join(f"step {step} loss {1 + step % 3} {others}\n" for step in range(40)))
    run.stdin.flush()
    page.goto(dashboard())
    page.locator("tbody a[href*='run?']").first.click()
    figure = page.locator("#charts figure", has_text="Loss")
    plot = figure.locator(".plot")
    figure.get_by_role("button", name="log").click()
    page.get_by_label("Smoothing").fill("0.5")
    for key in ("Home", "ArrowRight", "+"):
        plot.press(key)
    run.communicate("step 40 loss 1e300\n")
    expect(figure.locator("figcaption")).to_contain_text("1e+300")
    expect(plot).to_be_focused()
    expect(figure.locator(".readout")).to_contain_text(re.compile(r"step 1\b.*loss 2 smoothed 1.667"))
    expect(figure.get_by_role("button", name="log")).to_have_attribute("aria-pressed", "true")
    expect(figure.get_by_role("button", name="reset")).to_be_enabled()
    plot.press("End")
    expect(figure.locator(".readout")).to_contain_text("loss 1e300")
    page.locator("#more-charts summary").press("Enter")
    expect(page.locator("figure", has_text="m11").locator("canvas")).to_be_visible()


@pytest.mark.slow
def test_a_sweep_with_long_labels_and_a_comparison(cli, page, dashboard):
    values = ",".join(f"/data/{'a-long-folder/' * 6}part{number}" for number in (1, 2, 3))
    job = """
        import sys
        part = int(sys.argv[1][-1])
        for step in range(part, 900, 3):
            print(f"step {step} loss {55 if step == 452 else part + 9 / step:.3f} m1=1 m2=2 m3=3 m4=4 m5={step}")
    """
    cli("submit", f"--sweep=data={values}", "--", *script(job), "{data}")
    cli("wait")
    errors, address = watch_errors(page), dashboard()
    page.goto(address.replace("/?", "/sweep?"))
    legend = page.locator("#charts figure").first.locator(".legend button")
    expect(legend).to_have_count(3)
    assert sorted(legend.all_inner_texts()) == ["data=…part1", "data=…part2", "data=…part3"]
    check_widths_and_schemes(page)
    ids = [path.name for path in Path("home/runs").iterdir() if path.is_dir()]
    cli("run", "--name", HOSTILE, "--", sys.executable, "-c", "print('step 1 loss 4\\nstep 700 loss 2'); 1 / 0")
    page.goto(address.replace("/?", "/compare?") + "".join(f"&id={each}" for each in [*ids, cli.last()["id"], "gone"]))
    expect(legend).to_have_count(4)
    assert HOSTILE in legend.last.inner_text() and "ZeroDivisionError" in page.inner_text("#outcomes")
    assert "succeeded → failed" in page.locator(".diff").last.inner_text() and "no run gone" in page.inner_text("main")
    page.locator(".plot").first.press("ArrowUp")
    expect(page.locator(".readout").first).to_contain_text(re.compile(r"step 452.*part2 55"))
    check_widths_and_schemes(page)
    legend.filter(has_text="part2").press("Enter")
    page.locator(".plot").first.press("ArrowUp")
    expect(page.locator(".readout").first).not_to_contain_text("part2")
    page.get_by_role("link", name="m5", exact=True).press("Enter")  # a random run id can hold "m5"
    expect(page.locator("figcaption").first).to_contain_text("m5")
    expect(page.locator("#outcomes tbody tr")).to_have_count(4)
    assert page.title() != "run" and not errors
