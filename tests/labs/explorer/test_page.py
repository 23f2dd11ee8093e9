"""The explorer in headless Chromium, against its own server on loopback."""

import shutil
import threading
from contextlib import ExitStack
from unittest.mock import patch

import httpx
import pytest

from fedsim import InputError, Run
from fedsim.labs.explorer import typed_round
from fedsim.labs.explorer.recorded_run import RecordedRun
from fedsim.labs.explorer.server import serving
from fedsim.runs.paths import claimed

pytestmark = [pytest.mark.slow, pytest.mark.engine]

HOSTILE = "</script><img src=x onerror=alert(1)>"
GERMAN, HINDI = "Mein Passwort ist Käsebrötchen42.", "मेरा पासवर्ड बहुत आसान है"
RUSSIAN = "Мой пароль"
STEPS = ("round", "words", "sentences", "noise", "masks", "recap")
PROJECTOR, PHONE = {"width": 1920, "height": 1080}, {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def address():
    with serving(typed_round.TypedRound()) as address:
        yield address


@pytest.fixture
def visit(browser):
    context, faults = browser.new_context(viewport=PROJECTOR), []
    context.set_default_timeout(300_000)

    def visit(where, step=""):
        address = where if isinstance(where, str) else servers.enter_context(serving(where))
        page = context.new_page()
        for event in ("dialog", "pageerror"):
            page.on(event, lambda what: faults.append(what))
        page.on("request", lambda r: r.url.startswith(address) or faults.append(r.url))
        page.goto(f"{address}#{step}")
        settled(page)
        return page

    with ExitStack() as servers:
        yield visit
        context.close()
    assert faults == []


def settled(page):
    page.wait_for_selector("main[aria-busy=false]")
    return page.inner_text("main")


def go(page, step):
    page.click(f"#step-{step}")
    page.wait_for_selector(f"#step-{step}[aria-current]")
    return settled(page)


def send(page, *texts):
    for client, text in enumerate(texts):
        page.fill(f"#client-{client}", text)
    page.click("#send")
    return settled(page)


def fits(page):
    size = "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
    page.set_viewport_size(PHONE)
    narrow = page.evaluate(size)[0]
    page.set_viewport_size(PROJECTOR)
    letters = page.evaluate("getComputedStyle(document.body).fontSize")
    return (narrow, page.evaluate(size), letters) == (360, [1920, 1080], "24px")


def on_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return 0 <= box["y"] < box["y"] + box["height"] <= page.viewport_size["height"]


def test_answer_is_hidden_until_sent_and_an_edit_dims_it(address, visit, barriers):
    page = visit(address)
    assert page.locator("mark").count() == 0
    assert "read 3 of 3" in send(page, HOSTILE, "a b", "c d")
    mark = page.locator("mark").first
    assert (mark.inner_text(), page.locator("img").count()) == (HOSTILE, 0)
    assert mark.evaluate("part => getComputedStyle(part).textDecorationLine") == "none"

    page.fill("#client-0", "Something else")
    assert "Send it again" in settled(page)
    assert page.locator(".read").first.evaluate("part => getComputedStyle(part).opacity") == "0.5"
    page.set_viewport_size(PHONE)
    for text, message in (("x " * 60_000, "too much text"), ("\n ", "Client 0 has 0 sentences")):
        send(page, text)
        assert message in page.inner_text("#error")
        assert on_screen(page, "#error")
    assert barriers(page) == []


def test_long_repeated_and_foreign_text_is_shown_whole(address, visit):
    page = visit(address)
    send(page, HINDI, f"{RUSSIAN}\n{RUSSIAN}", "我的密码")
    assert page.locator("mark").all_inner_texts() == [HINDI, RUSSIAN, RUSSIAN, "我的密码"]
    words = go(page, "words")
    assert "part of म" in words and "\ufffd" not in words
    go(page, "sentences")
    page.locator("#slider").press("End")
    assert page.inner_text(".caption") == "Position 67 of 67"
    assert page.inner_text(".growing .text") == HINDI
    assert fits(page)


def test_pointing_at_a_word_lights_its_row_its_cell_and_its_place(address, visit):
    page = visit(address)
    send(page, "My spare key is lost")
    go(page, "sentences")
    page.locator("#slider").fill("3")
    assert page.locator(".inside").all_text_contents() == ["is"]
    page.hover(".growing span:text('key')")
    lit = page.locator(".lit").evaluate_all("all => all.map(n => [n.tagName, n.textContent])")
    assert lit == [["g", "key"], ["TH", "key"], ["TD", "●"], ["SPAN", " key"]]


def test_back_and_reload_keep_the_place_and_the_text(address, visit):
    page = visit(address)
    send(page, "My spare key is lost")
    go(page, "sentences")
    page.locator("#slider").fill("3")
    page.reload()
    assert "My spare key is" in settled(page)
    assert (page.input_value("#slider"), "spare" in page.url) == ("3", False)
    page.go_back()
    page.wait_for_selector("mark:text('My spare key is lost')")


def test_slow_step_shows_progress_where_the_person_looks_and_gives_way(address, visit):
    page, may_answer, attack = visit(address), threading.Event(), typed_round._attack
    page.set_viewport_size(PHONE)
    with patch.object(typed_round, "_attack", lambda seen: may_answer.wait() and attack(seen)):
        try:
            page.evaluate("location.hash = 'noise?level=9'")
            page.wait_for_selector("#status:has-text('The server searches')")
            page.locator("#question").scroll_into_view_if_needed()
            assert on_screen(page, "#status")
            page.locator("#slider").fill("11")
        finally:
            may_answer.set()
        assert "more than 74% of the time" in settled(page)
    assert page.inner_text("#error") == ""


def test_more_noise_never_brings_a_sentence_back_and_the_lesson_names_it(visit):
    levels = [(0.0005, 2e6), (0.002, 1.3e5), (0.003, 5.7e4), (0.01, 5.4e3)]
    with patch.object(typed_round, "_noise_levels", lambda: levels):
        with patch("secrets.randbits", lambda _: 0):
            source = typed_round.TypedRound(typed_round.seated([GERMAN]))
        page, read, lessons = visit(source, "noise"), [], []
        for stop in range(len(levels)):
            page.locator("#slider").fill(str(stop))
            settled(page)
            read.append(GERMAN in page.locator("mark").all_inner_texts())
            lessons.append(page.inner_text("#lesson"))
    assert read[:2] == [True, True] and read == sorted(read, reverse=True) and not read[-1]
    assert ["Every sentence still" in lesson for lesson in lessons] == read

    # The slider's ends are under the charts' first and last points.
    thumb, slider = 1.4 * 24, page.locator("#slider").bounding_box()
    for plot in page.locator(".chart svg").all():
        box = plot.bounding_box()
        ends = (slider["x"] + thumb / 2, slider["width"] - thumb)
        assert (box["x"], box["width"]) == pytest.approx(ends, abs=1)


def test_offline_file_has_every_step_for_all(command, tmp_path, visit, barriers):
    with patch.object(typed_round, "_noise_levels", lambda: [(2e-4, 1.4e7), (0.6, 8.0)]):
        assert command("explore", "--text", HOSTILE, "--out", "slides.html")[0] == 0
    page = visit((tmp_path / "slides.html").as_uri())
    page.press("#send", "Enter")
    expected = (HOSTILE, "longest rows", "in the span", "still comes back", "pure noise", "Masks")
    for step, words in zip(STEPS, expected, strict=True):
        if step != "round":
            page.press("#next", "Enter")
            page.wait_for_selector(f"#step-{step}[aria-current]")
        assert words in settled(page)
        assert "?" in page.inner_text("#question")
        assert (fits(page), barriers(page)) == (True, []), step

    go(page, "masks")
    page.press("#slider", "ArrowRight")
    assert page.locator(".tile.gone").all_text_contents() == ["+A", "−A"]
    assert page.locator(".total .tile").all_text_contents() == ["sum", "own", "+B", "+C"]
    page.press("#slider", "End")
    assert "masks hide who wrote what" in settled(page)
    assert (page.locator("mark").count(), fits(page)) == (6, True)
    assert page.evaluate("document.getAnimations().length") == 0  # as reduced motion is on


@pytest.mark.parametrize(
    ("defense", "titles"),
    [
        ("dp_sgd", "no sentence came|do not name|No sentence|Noise bounds|no masks|is bounded"),
        ("secure_aggregation", "text came back|names the|grow back|no ε|pure noise|leaked"),
    ],
    ids=["noise", "masks"],
)
def test_every_title_of_a_recorded_run_follows_its_result(
    defense, titles, run_small, visit, barriers
):
    run = run_small("attacks=sequences", f"defenses={defense}", "eavesdrop.keep=first")
    page = visit(RecordedRun(run))
    for step, title in zip(STEPS, titles.split("|"), strict=True):
        text = go(page, step)
        assert title in page.inner_text("#title")
        assert defense != "dp_sgd" or "gives away" not in text
        assert (fits(page), barriers(page)) == (True, []), step


def test_new_round_leaves_the_slider_the_scroll_and_the_focus(run_small, visit):
    pages = []

    def watch(run, number):
        if number == 0:
            pages.append(visit(RecordedRun(run), "sentences"))
            assert "No round has finished" in settled(pages[0])
            assert "still running" in pages[0].inner_text("#run")
        elif number == 1:
            pages[0].set_viewport_size(PHONE)
            pages[0].locator("#slider").fill("4")
            pages[0].evaluate("scrollTo(0, 300)")

    settings = ("rounds=2", "attacks=span_check", "clients.count=1", "eavesdrop.keep=first")
    run_small(*settings, on_round=watch)
    (page,) = pages
    page.wait_for_selector("#run:has-text('finished')")
    assert page.locator("#round-menu option").count() == 2
    place = page.evaluate("[scrollY, document.activeElement.id, document.activeElement.value]")
    assert place == [300, "slider", "4"]
    page.select_option("#round-menu", "2")
    settled(page)
    assert page.locator(".grid td[data-tokens]").count() > 0


def test_status_follows_a_run_that_is_killed_and_resumed(run_small, visit, tmp_path):
    run = Run(shutil.copytree(run_small().path, tmp_path / "run"))
    run.mark("running")  # as a kill leaves it
    page = visit(RecordedRun(run))
    assert "stopped before its end" in page.inner_text("#run")
    with claimed(run.path, resume=True):
        page.wait_for_selector("#run:has-text('still running')")
        run.mark("failed", error="It was interrupted.")
    page.wait_for_selector("#run:has-text('failed. It was interrupted.')")
    run.mark("completed")
    page.wait_for_selector("#run:has-text('finished')")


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
        for body in ({"key": "noise/99"}, {"key": 1}, {"key": "round/1", "sentences": [["a b"]]}):
            assert client.post(f"{address}frame", json=body).status_code == 400
    with pytest.raises(InputError, match="--port"), serving(None, port=httpx.URL(address).port):
        pass
