import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim import Run
from fedsim.core.client_log import ClientLog, LogEntry
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import judge
from fedsim.evaluation.scoring import scorer
from fedsim.evaluation.scoring.base import Metric, Scorer
from fedsim.experiments.sweep.run import sweep

MOOD = Metric("mood", "Mood", "headline", "Moods guessed", reveals="guessed the writers' moods")


class MoodScorer(Scorer):
    metrics = (MOOD,)

    def score(self, finished):
        for finding in finished.findings:
            yield MOOD.score(finding.round, 0.9, 0.2, attack=finding.attack, target=finding.target)


@pytest.mark.slow
def test_a_new_metric_reaches_the_verdict_the_tables_the_charts_and_a_sweep(monkeypatch, tmp_path):
    monkeypatch.setattr("fedsim.models.tiny._WIDTH", 32)
    monkeypatch.setattr(scorer, "SCORERS", [MoodScorer, *scorer.SCORERS])
    config = {"rounds": 1, "attacks": ["embedding_tokens"], "data": {"max_records": 20}}
    done = sweep(config | {"sweep": {"clients.count": [1]}}, out=tmp_path)
    run = done.outcomes[0].summary.run
    assert judge(Summary.of(run)).headline.startswith("The server guessed the writers' moods")
    for page in (run.report, tmp_path / "report.html"):
        assert ">Mood</th>" in page.read_text(encoding="utf-8")
        assert "Moods guessed" in page.read_text(encoding="utf-8")
    assert "embedding_tokens,mood,0.9" in (tmp_path / "results.csv").read_text(encoding="utf-8")
    assert "Mood" in (tmp_path / "table.tex").read_text(encoding="utf-8")


def test_every_score_has_a_declared_metric(leak_run, dp_run):
    assert {s.metric for s in leak_run.scores + dp_run.scores} <= scorer.declared_metrics().keys()


@pytest.mark.slow
def test_a_late_round_reads_no_more_files_than_an_early_one(run_small, monkeypatch):
    monkeypatch.setattr("fedsim.models.tiny._WIDTH", 32)
    small = ("clients={count: 1, batch_size: 1, frozen: ['*.h.*']}", "data.max_held_out=2")
    run = run_small("rounds=8", "attacks=[embedding_tokens, membership_tokens]", *small)
    run.replace_scores([])
    scoring, opened, open_file = scorer.RunScorer(run), [], Path.open

    def counting(path, *arguments, **options):
        opened[-1] += 1
        return open_file(path, *arguments, **options)

    logs = run.server.rounds()
    monkeypatch.setattr(Path, "open", counting)
    for log in logs:
        opened.append(0)
        scoring.score(log)
    assert opened[7] == opened[2] > 0


def test_scores_cut_off_by_a_kill_are_written_again(leak_run, tmp_path):
    run = Run(
        shutil.copytree(
            leak_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors")
        )
    )
    file = run.path / "scores.jsonl"
    file.write_bytes(file.read_bytes()[:-300])
    scoring = scorer.RunScorer(run)
    for log in run.server.rounds():
        scoring.score(log)
    assert run.scores == leak_run.scores


@given(st.lists(st.integers(1, 9), max_size=12).map(sorted), st.integers(0, 10))
def test_latest_entry_is_found_whichever_rounds_a_client_missed_or_repeated(
    tmp_path_factory, rounds, wanted
):
    log = ClientLog(tmp_path_factory.mktemp("log"))
    for index, number in enumerate(rounds):
        log.add(LogEntry(round=number, weights_sha256=str(index), records=()))
    assert log.latest(wanted) == [None, *(e for e in log.entries() if e.round <= wanted)][-1]
