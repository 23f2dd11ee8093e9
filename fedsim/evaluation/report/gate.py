"""Whether a run meets the conditions that a pipeline sets. What is not known does not."""

from collections.abc import Iterator

from fedsim.evaluation.report import formats
from fedsim.evaluation.report.result import Evidence
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import FLAWS, verdict_on


def unmet(
    summary: Summary,
    *,
    bounded: bool = False,
    max_epsilon: float | None = None,
    min_quality: float | None = None,
) -> Iterator[str]:
    """Yield a line for each condition that the run does not meet."""
    evidence, problems = Evidence(summary), {}
    if bounded:
        problems["--require bounded"] = _unbounded(evidence)
    if max_epsilon is not None:
        problems[f"--max-epsilon {max_epsilon:g}"] = _overspent(evidence, max_epsilon)
    if min_quality is not None:
        problems[f"--min-quality {min_quality:g}"] = _worse(summary, min_quality)
    for condition, problem in problems.items():
        if summary.manifest.status != "completed":
            problem = "the run did not finish."
        if problem:
            yield f"{condition} is not met: {problem}"


def _unbounded(evidence: Evidence) -> str:
    verdict, claim = verdict_on(evidence), evidence.claim
    if verdict.result == "bounded":
        return ""
    why = verdict.headline
    if verdict.result == "unknown":
        why = FLAWS[claim.flaw] if claim and claim.flaw else "No ε bounds what can leak."
    return f"the result is {verdict.result}. {why}"


def _overspent(evidence: Evidence, limit: float) -> str:
    if not (claim := evidence.claim):
        return "the run has no ε, as it has no differential privacy."
    if evidence.members and evidence.members.refuted:
        return "a membership attack refuted the run's ε."
    if claim.flaw and claim.flaw != "epsilon_too_large":  # which the limit itself decides
        return f"the run's ε is no guarantee. {FLAWS[claim.flaw]}"
    if claim.epsilon is None or claim.epsilon > limit:
        return f"ε is {formats.epsilon(claim.epsilon)} for each {claim.protection.unit}."
    return ""


def _worse(summary: Summary, limit: float) -> str:
    """The limit is a floor for an accuracy, and a ceiling for a perplexity."""
    metric, value = summary.utility_metric, summary.utility.get(summary.config.rounds)
    if value is None:
        return "the last model's quality was not measured."
    if value >= limit if metric.higher_is_better else value <= limit:
        return ""
    side = "below" if metric.higher_is_better else "above"
    return f"{metric.name} is {value:.4g}, which is {side} it."
