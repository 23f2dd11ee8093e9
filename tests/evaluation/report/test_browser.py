"""The reports in headless Chromium, with no network."""

import re

import pytest

from fedsim import ChatModel, run_icl, run_probes
from fedsim.evaluation.report.page import write_report
from fedsim.experiments.sweep.run import sweep

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)> =1+1 \x1b[31m $x^2$"


class Echo(ChatModel):
    def reply(self, prompts, *, max_tokens):
        return [f"{prompt.messages[0].content} {HOSTILE}" for prompt in prompts]


@pytest.fixture(scope="module")
def reports(run_small, run_narrow, narrow_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    leak = run_small(
        "attacks=span_check",
        "clients={count: 1, batch_size: 2}",
        f'data.plant=["{HOSTILE}"]'.replace("\x1b", "\\x1b"),
    )
    grid = {"rounds": 1, "attacks": "embedding_tokens", "model": {"name": str(narrow_folder)}}
    grid |= {"data": {"max_records": 30}, "sweep": {"clients.count": [1, 2]}}
    with pytest.MonkeyPatch.context() as patch:  # nobody visits these runs' own pages
        patch.setattr("fedsim.experiments.run.write_report", lambda *_: None)
        swept = sweep(grid, out=folder / "grid")
        private = run_narrow(
            "attacks=[membership_tokens, membership_model]",
            "data.canaries={repeats: [2], each: 1}",
            "defenses.dp_sgd.noise_multiplier=2",
            "clients.count=1",
        )
        plain = run_narrow("clients={count: 1, batch_size: 2}")
        costly = run_narrow("clients={count: 1, batch_size: 16}", "defenses=dp_sgd")
    write_report([leak, private], folder / "both.html")
    write_report([leak, plain, costly], folder / "cost.html")
    lab = {"methods": ["noisy_consensus"], "epsilons": 4, "shots": 2, "test_rows": 4}
    labs = {
        "icl": run_icl(lab, model=Echo(), out=folder / "icl").report,
        "probe": run_probes({"personas": 2}, models=[Echo()], out=folder / "probe").report,
    }
    return labs | {
        "run": leak.report,
        "both": folder / "both.html",
        "cost": folder / "cost.html",
        "sweep": swept.path / "report.html",
    }


@pytest.fixture
def visit(browser):
    context = browser.new_context(offline=True)

    def visit(path, width=1280):
        page, events = context.new_page(), []
        page.set_viewport_size({"width": width, "height": 800})
        for event in ("request", "dialog", "pageerror", "console"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        return page

    yield visit
    context.close()


@pytest.mark.parametrize("name", ["run", "both", "sweep", "icl", "probe"])
def test_page_fits_a_phone_and_a_projector(name, reports, visit, barriers):
    page = visit(reports[name])
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    for width, least in (360, 16), (1920, 24):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("parseFloat(getComputedStyle(document.body).fontSize)") >= least
    assert page.locator("svg").count() == page.locator("[role=img][aria-label]").count() > 0
    assert barriers(page) == []


@pytest.mark.parametrize("size", [(360, 800), (1920, 1080)])
def test_first_screen_says_what_leaked_what_stopped_it_and_the_cost(size, reports, visit):
    page = visit(reports["cost"], size[0])
    leaked, stopped, cost = page.locator(".answer > div").all_inner_texts()
    assert "word for word" in leaked and "DP-SGD bounds" in stopped
    assert "8 times the records" in cost and "with no defense" in cost
    assert "8 times the records" in page.locator(".card").last.inner_text()
    answer = page.locator(".answer").bounding_box()
    assert answer["y"] + answer["height"] < size[1]


def test_sweeps_first_screen_answers_too(reports, visit):
    leaked, stopped, cost = visit(reports["sweep"]).locator(".answer > div").all_inner_texts()
    assert "0 of 2 settings. Unknown, which is not safe: rows 1, 2" in leaked
    assert "No setting has an ε" in stopped and "best perplexity" in cost


def test_charts_come_before_the_tables_and_follow_a_dark_page(reports, visit):
    page = visit(reports["both"], 360)
    assert page.locator(".charts, table, details").first.get_attribute("class") == "charts"
    page.emulate_media(color_scheme="dark")
    ink = page.evaluate("getComputedStyle(document.body).color")
    assert ink == "rgb(233, 237, 242)"
    fills = page.locator(".charts text").evaluate_all("a => a.map(n => getComputedStyle(n).fill)")
    assert set(fills) == {ink}


def test_it_prints_on_a_few_pages_with_its_tables_open(reports, visit):
    page = visit(reports["cost"])
    assert not page.locator("details table").last.is_visible()
    page.emulate_media(media="print")
    assert page.locator("details table").last.evaluate("table => table.checkVisibility()")
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 4


def test_keyboard_opens_everything_and_reaches_wide_tables(reports, visit):
    page, reached = visit(reports["both"], 360), 0
    for _ in range(page.locator("summary, .scroll").count()):
        page.keyboard.press("Tab")
        reached += page.evaluate("getComputedStyle(document.activeElement).outlineStyle != 'none'")
        if page.evaluate("document.activeElement.matches('details:not([open]) > summary')"):
            page.keyboard.press("Enter")
    assert page.locator("details:not([open])").count() == 0
    assert reached == page.locator("summary, .scroll").count()


def test_users_text_is_text_and_is_marked_by_more_than_color(reports, visit):
    page = visit(reports["run"])
    mark = page.locator("mark", has_text="onerror").last
    assert mark.inner_text() == HOSTILE.replace("\x1b", "\\x1b")
    assert mark.evaluate("part => getComputedStyle(part).fontWeight") == "700"
    assert page.locator("img").count() == 0


def test_a_notebook_frames_the_same_page(reports, visit, tmp_path):
    from fedsim import Run

    (tmp_path / "cell.html").write_text(Run(reports["run"].parent)._repr_html_(), encoding="utf-8")
    frame = visit(tmp_path / "cell.html").frame_locator("iframe")
    assert "word for word" in frame.locator(".headline").inner_text()
