"""Tests the notifications of `trainsitter.watch`."""

import subprocess
import sys

import pytest
from support import script

import trainsitter


def test_watch_in_a_block_and_as_a_decorator(web):
    job = script(f"""
        import trainsitter
        @trainsitter.watch(notify="{web.url}")
        def fit():
            with trainsitter.watch(notify="{web.url}"):
                trainsitter.progress(7, loss=0.5)
            return 3
        assert fit() == 3
        with trainsitter.watch(notify=["{web.url}"], name="second"):
            {{}}["label"]
    """)
    done = subprocess.run(job, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("KeyError: 'label'\n")
    first, second = web.bodies
    assert (first["event"], first["run"]["name"], first["run"]["step"], first["run"]["metrics"]) == (
        "success",
        "fit",
        7,
        {"loss": 0.5},
    )
    assert (second["subject"], second["verdict"]["location"]["line"]) == ("✗ second failed: KeyError", 9)


@pytest.mark.slow
def test_watch_leaves_it_to_a_supervisor_that_notifies(cli, web):
    job = [sys.executable, "-c", f"import trainsitter\nwith trainsitter.watch(notify='{web.url}'): 1 / 0"]
    cli("run", f"--notify={web.url}", "--", *job)
    assert [body["run"]["id"] for body in web.bodies] == [cli.last()["id"]]


def test_watch_around_a_generator(web):
    @trainsitter.watch(notify=web.url)
    def batches():
        yield 1
        raise ValueError("boom")

    with pytest.raises(ValueError, match="boom"):
        list(batches())
    assert [body["event"] for body in web.bodies] == ["failure"]
