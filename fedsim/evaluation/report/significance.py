"""Whether a score is surely above its baseline.

A score is a mean over records or tokens of numbers from 0 to 1, so it varies no more than a share
of as many trials, and gets Wilson's interval. So does its baseline. Each attack is tested on all
its scores together and on each alone, since one client in one round may leak. The 5% error is split
among those tests.
"""

from collections import defaultdict

from fedsim.core.results import Finding
from fedsim.evaluation.report.summary import MeanScore, Summary
from fedsim.evaluation.scoring.base import Metric
from fedsim.evaluation.scoring.intervals import surely_above, wilson
from fedsim.evaluation.scoring.reconstruction import BASELINE_DRAWS, secrets_in

_ERROR = 0.05


def sure_score(summary: Summary, metric: Metric, *, masked: bool = False) -> MeanScore | None:
    """Return the highest mean, or else the highest single score, that surely beats its baseline."""
    findings = {(f.round, f.attack, f.target): f for f in summary.findings if f.masked == masked}
    by_attack = defaultdict(list)
    for score in (score for score in summary.scores if score.metric == metric.name):
        if finding := findings.get((score.round, score.attack or "", score.target)):
            by_attack[score.attack].append((score, _trials(summary, finding, metric)))

    pooled = list(by_attack.values())
    single = [[scored] for group in pooled if len(group) > 1 for scored in group]
    for groups in (pooled, single):
        level = 1 - _ERROR / max(1, len(groups))  # two-sided, so each kind of test has half
        means = ((MeanScore.mean([s for s, _ in g]), sum(n for _, n in g)) for g in groups)
        sure = [
            mean
            for mean, n in means
            if n
            and surely_above(
                wilson(mean.value, n, level), wilson(mean.baseline, BASELINE_DRAWS * n, level)
            )
        ]
        if sure:
            return max(sure, key=lambda mean: mean.advantage)
    return None


def _trials(summary: Summary, finding: Finding, metric: Metric) -> int:
    """Count what a score is a mean over. Without `private/`, go by the settings and the guess."""
    if summary.data is None:
        clients = summary.config.clients
        records = clients.batch_size * clients.local_steps * len(finding.contributors)
        return max(records, len(finding.token_texts)) if metric.over == "tokens" else records
    batch = summary.batch(finding)
    if metric.over == "tokens":
        return len(
            {token for truth in batch for token in truth.ids} - {*summary.data.template_tokens}
        )
    return len(secrets_in(batch, summary.data.secrets) if metric.over == "secrets" else batch)


def sure_on_any_upload(summary: Summary, metric: Metric) -> MeanScore | None:
    """Return a `sure_score` on plain uploads and sums, or else on masked uploads."""
    return sure_score(summary, metric) or sure_score(summary, metric, masked=True)
