"""The explorer in headless Chromium, against its own server on loopback."""

from contextlib import ExitStack
from unittest.mock import patch

import httpx
import pytest

from fedsim import InputError
from fedsim.labs.explorer import typed_round
from fedsim.labs.explorer.recorded_run import RecordedRun
from fedsim.labs.explorer.server import serving

pytestmark = [pytest.mark.slow, pytest.mark.engine]

HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def address():
    with serving(typed_round.TypedRound()) as address:
        yield address


@pytest.fixture
def visit(browser):
    context, faults = browser.new_context(), []
    context.set_default_timeout(600_000)

    def visit(address):
        page = context.new_page()
        for event in ("dialog", "pageerror"):
            page.on(event, lambda what: faults.append(what))
        page.on("request", lambda r: r.url.startswith(address) or faults.append(r.url))
        page.goto(address)
        page.wait_for_selector("#title")
        return page

    yield visit
    context.close()
    assert faults == []


def settled(page):
    page.wait_for_selector("main[aria-busy=false]")
    return page.inner_text("main")


def fits(page):
    for width in (360, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page.evaluate("parseFloat(getComputedStyle(document.body).fontSize)") >= 24


def test_typed_text_comes_back_as_text_and_mistakes_get_a_message(address, visit):
    page = visit(address)
    page.fill("#client-1", HOSTILE)
    page.click("text=Train and send")
    settled(page)
    assert HOSTILE in page.locator("mark").all_inner_texts()
    assert page.locator("img").count() == 0

    for text, message in (("\n ", "Client 2 has 0 sentences"), ("x " * 60_000, "too much text")):
        page.fill("#client-2", text)
        page.click("text=Train and send")
        settled(page)
        assert message in page.inner_text("#error")
        assert (page.locator("mark").count(), page.input_value("#client-1")) == (0, HOSTILE)


def test_slow_step_shows_progress_and_gives_way(address, visit):
    page = visit(address)
    page.click("#step-3")
    page.locator("input[type=range]").fill("3")
    page.wait_for_selector("#status:has-text('The server searches')")
    page.locator("input[type=range]").fill("12")
    assert "Only here does ε promise something" in settled(page)
    assert page.inner_text("#error") == ""


def test_offline_file_has_every_step_and_works_by_keyboard(command, tmp_path, visit):
    with patch.object(typed_round, "_noise_levels", lambda: [(2e-4, 1.4e7), (0.6, 8.0)]):
        assert command("explore", "--text", HOSTILE, "--out", "slides.html")[0] == 0
    page = visit((tmp_path / "slides.html").as_uri())
    expected = (HOSTILE, "longest rows", "Which token stood where", "still come back", "pure noise")
    for words in expected:
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert words in settled(page)
        assert fits(page)
    page.locator("input[type=range]").press("End")
    assert "masks hide who wrote what" in settled(page)
    assert page.locator("mark").count() == 6


def test_running_experiment_gains_its_rounds(run_small, visit):
    with ExitStack() as stack:
        pages = []

        def watch(run, number):
            if number == 0:
                pages.append(visit(stack.enter_context(serving(RecordedRun(run)))))
                assert "No round has finished" in settled(pages[0])

        settings = ("attacks=span_check", "defenses=secure_aggregation", "eavesdrop.keep=all")
        run_small(*settings, on_round=watch)
        (page,) = pages
        page.wait_for_selector("#round")
        expected = ("Client 2 trained on", "longest rows", "The result", "LEAKED", "masked upload")
        for step, words in enumerate(expected):
            page.click(f"#step-{step}")
            assert words in settled(page)
            assert fits(page)


def test_server_answers_only_its_own_page(address):
    root, asked = address.rsplit("/", 2)[0], {"key": "overview"}
    with httpx.Client(trust_env=False, timeout=600) as client:
        assert client.post(f"{address}frame", json=asked, headers={"Origin": root}).is_success
        refused = [
            client.get(f"{root}/guessed/"),
            client.get(address, headers={"Host": "other.test"}),
            client.post(f"{address}frame", json=asked, headers={"Origin": "http://other.test"}),
        ]
        assert [reply.status_code for reply in refused] == [403] * 3
        for body in ({"key": "noise/99"}, {"key": 1}, asked | {"sentences": [["a b"]]}):
            assert client.post(f"{address}frame", json=body).status_code == 400
    with pytest.raises(InputError, match="--port"), serving(None, port=httpx.URL(address).port):
        pass
