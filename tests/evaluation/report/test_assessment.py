"""The page to hand on."""

import csv
import re
import shutil

import pytest

from fedsim import Run

WORDS = "zugzwang", "quokka", "xylophage", "ostrogoth", "fjordling", "vexillum"


@pytest.fixture(scope="module")
def odd_run(run_small, tmp_path_factory, texts):
    """Every cell, the file's name and its folder hold a word that nothing else does."""
    path = tmp_path_factory.mktemp(WORDS[0]) / f"{WORDS[1]}.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "case", "patient", "clinic"])
        for n, text in enumerate(texts[:22]):
            row = (
                f"{WORDS[2]} {7100 + n} {text}",
                7100 + n,
                f"{WORDS[3]}{n // 4}",
                WORDS[4] + "ab"[n % 2],
            )
            writer.writerow(row)
    columns = "secret: case, person: patient, client: clinic"
    data = f"data={{source: {path}, {columns}, plant: [{WORDS[5]} is the word.]}}"
    return run_small(data, "attacks=[embedding_tokens, sequences]")


def shared(command, run):
    assert command("report", run.path, "--share", "page.html")[0] == 0
    with open("page.html", encoding="utf-8") as page:  # noqa: PTH123
        html = page.read()
    return html, " ".join(re.sub(r"<style>.*</style>|<[^>]+>", " ", html, flags=re.S).split())


def test_it_counts_what_came_back_and_holds_none_of_it(command, odd_run):
    html, text = shared(command, odd_run)
    assert WORDS[2] in odd_run.report.read_text()
    assert not [
        word for word in (*WORDS, *map(str, range(7100, 7122))) if word in text.lower()[:-400]
    ]
    assert not [word for word in WORDS if word in html.lower()]
    assert "8 of 8 records word for word" in text
    truths = [truth.text for _, truth in odd_run.private.truths(1, (0, 1))]
    cases = [int(case) - 7100 for case in re.findall(rf"{WORDS[2]} (\d+)", " ".join(truths))]
    assert f"{len(cases)} of {len(cases)} identifiers" in text
    people = len({case // 4 for case in cases})
    assert f"{people} of {people} people" in text
    assert "does not show compliance" in text


def test_secrets_of_plain_records_are_scored_beside_a_baseline(odd_run):
    scores = [score for score in odd_run.scores if score.metric == "secret_recall"]
    assert [(score.value, score.baseline) for score in scores] == [(1, 0)] * 2


def test_a_guarantee_is_stated_with_its_unit_and_its_cost(command, dp_run):
    text = shared(command, dp_run)[1].replace("&nbsp;", " ")
    assert re.search(
        r"for each record, with ε = (7\.\d\d|8\.00) and δ = 1e-05, over all rounds\.", text
    )
    assert "The same training without differential privacy reached" in text
    assert "0 of" in text
    assert "Leak" not in text


def test_without_a_guarantee_or_the_truth_it_never_reads_as_a_pass(command, run_small, tmp_path):
    run = Run(shutil.copytree(run_small().path, tmp_path / "run"))
    shutil.rmtree(run.private.folder)
    text = shared(command, run)[1]
    assert "This is not a pass" in text
    assert "Nothing could be counted" in text


def test_it_never_takes_the_place_of_the_private_report(command, odd_run):
    status, _, errors = command("report", odd_run.path, "--share", odd_run.report)
    assert (status, "is the report with private text" in errors) == (2, True)


@pytest.mark.slow
def test_it_prints_on_a_few_pages_and_fits_a_phone(command, dp_run, browser, tmp_path):
    shared(command, dp_run)
    page = browser.new_page(viewport={"width": 375, "height": 700})
    page.goto((tmp_path / "page.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert len(re.findall(rb"/Type ?/Page\b", page.pdf(format="A4"))) in (2, 3)
