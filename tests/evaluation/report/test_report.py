import re
import shutil

import pytest

from fedsim import Run, Sentence
from fedsim.core.ground_truth import GroundTruth
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.page import write_report
from fedsim.evaluation.report.sentences import _pair
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import judge

pytestmark = pytest.mark.usefixtures("blank_charts")


def page(run):
    return run.report.read_text(encoding="utf-8")


def verdict(run):
    found = judge(Summary.of(run))
    return found.level, " ".join([found.headline, *found.details])


def test_page_runs_from_verdict_to_assumptions(leak_run):
    parts = ["read 24 of 24 private sentences", "<mark>", "<svg", "assumed to know"]
    places = [page(leak_run).index(part) for part in parts]
    assert places == sorted(places)


def test_users_text_stays_text_and_nothing_is_fetched(leak_run):
    assert "&lt;script&gt;alert(1)&lt;/script&gt; &amp;" in page(leak_run)
    assert not re.search(r"<script|<link|src=|href=\"[^#]|url\([^#]", page(leak_run))


def test_only_words_recovered_in_order_are_marked():
    truth = GroundTruth(ids=(1,), text="my PIN is 1234 today")
    pair = _pair(0, truth, Sentence(ids=(2,), text="today my pin was 1234\x1b"), None)
    assert pair.guess == [
        ("today ", False),
        ("my pin", True),
        (" was ", False),
        ("1234", True),
        ("\\x1b", False),
    ]


def test_dp_verdict_states_the_unit_and_the_bound(dp_run):
    level, text = verdict(dp_run)
    assert level == "bounded"
    assert re.search(r"Each record .* ε = (7\.9\d|8\.00), δ = 1e-05\.", text)
    assert "adding or removing one of its records" in page(dp_run)


def test_secure_verdict_blames_the_sum(secure_run):
    level, text = verdict(secure_run)
    assert level == "leak"
    assert "12 of 12" in text
    assert "masked uploads gave nothing. Their sum leaked" in text


@pytest.mark.slow
def test_failed_or_inapplicable_attack_is_never_called_privacy(run_narrow):
    failed = verdict(
        run_narrow(
            "attacks=last_layer_tokens",
            "defenses.secure_aggregation=true",
            "data={max_records: 600}",
            "clients.batch_size=64",
        )
    )
    skipped = verdict(run_narrow("attacks=embedding_tokens", "clients.frozen=[embeddings]"))
    assert (failed[0], skipped[0]) == ("unknown", "unknown")
    assert "not privacy" in failed[1]
    assert "embedding_tokens does not cover this set-up" in skipped[1]


def test_tokens_alone_are_a_partial_leak(run_narrow):
    assert verdict(run_narrow("attacks=embedding_tokens", "model.tied=false"))[0] == "partial"


def test_comparison_tells_runs_apart_and_needs_no_private_folder(leak_run, dp_run, tmp_path):
    copy = shutil.copytree(leak_run.path, tmp_path / "shared-copy")
    shutil.rmtree(copy / "private")
    write_report([leak_run, Run(copy), dp_run], tmp_path / "all.html")
    text = (tmp_path / "all.html").read_text(encoding="utf-8")
    for part in ("No defense (shared-copy)", "DP-SGD", "100% of the sentences", "Privacy spent"):
        assert part in text


def test_epsilon_is_never_rounded_down():
    assert formats.epsilon(1.001) == "1.01"
    assert formats.epsilon(1.641e24) == "1.65e+24"


def test_report_says_why_membership_has_no_score(run_narrow):
    run = run_narrow(
        "attacks=membership_model", "data.candidates=2", "clients={count: 1, batch_size: 1}"
    )
    assert "training reached none of the candidates" in run.report.read_text("utf-8")
