import pytest

from fedsim import Guess, Sentence
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import judge
from fedsim.evaluation.scoring.scorer import score_finding


def test_records_read_add_up_over_the_rounds(leak_run):
    summary = Summary.of(leak_run)
    shares = [s.value for s in leak_run.scores if (s.metric, s.target) == ("read_so_far", 1)]
    assert shares == [4 / summary.data.records[1], 8 / summary.data.records[1]]
    assert "By round 2, it had" in judge(summary).details[0]


def test_record_that_is_read_again_counts_once(run_small):
    run = run_small("rounds=2", "attacks=sequences", "data.max_records=5", "clients.count=1")
    assert [score.value for score in run.scores if score.metric == "read_so_far"] == [1, 1]


def test_a_few_right_records_are_precise_beside_as_few_blind_ones(leak_run):
    finding = next(f for f in leak_run.server.findings(1) if f.attack == "sequences")
    (_, truth), *_ = leak_run.private.truths(1, finding.contributors)
    guess = Guess(sequences=(Sentence(ids=truth.ids, text=truth.text),))
    found = score_finding(leak_run, finding.model_copy(update={"guess": guess}))
    scores = {score.metric: score for score in found}
    assert (scores["rougeL"].value, scores["guess_rougeL"].value) == pytest.approx((0.25, 1))
    assert scores["guess_rougeL"].baseline < 0.7
