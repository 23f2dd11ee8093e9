"""Who was malicious, what that did to the model, and whom the strategy kept."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from fedsim.evaluation.report import formats
from fedsim.evaluation.report.summary import Summary

_KNOWS = {
    "own": "only its own data",
    "colluders": "its own clients' honest updates",
    "everyone": "every client's honest update",
}
_KEPT = 0.25  # of an equal share. A median gives even a far outlier a little weight


class Standing(NamedTuple):
    """How a strategy treated one client, in the rounds in which it had a choice."""

    client: int
    adversary: str
    kept: int
    rounds: int
    mean_share: float


def standings(summary: Summary) -> list[Standing]:
    """Return one for each client whose update a strategy saw singly and could have dropped."""
    adversaries = summary.data.adversaries if summary.data else ()
    names = {client: each.name for each in adversaries for client in each.clients}
    found = []
    for client in sorted({client for log in summary.rounds for client in log.shares}):
        rounds = [log.shares for log in summary.rounds if client in log.shares]
        kept = sum(shares[client] * len(shares) > _KEPT for shares in rounds)
        mean = fmean(shares[client] for shares in rounds)
        found.append(Standing(client, names.get(client, ""), kept, len(rounds), mean))
    return found


def poisoning(summary: Summary) -> Iterator[str]:
    """Yield the verdict's sentences about adversaries, if there are any."""
    if not (summary.data and summary.data.adversaries):
        return
    for metric, (*_, score) in summary.model_scores.items():
        if metric.outcome:
            beside = "" if score.baseline is None else f", beside {score.baseline:.0%} without it"
            yield f"{metric.outcome.format(score.value)}{beside}."
    metric, honest = summary.utility_metric, summary.without_adversaries
    if honest and 0 <= (last := len(summary.utility) - 1) < len(honest.utility):
        ours, theirs = (
            formats.quality(u[last], summary) for u in (summary.utility, honest.utility)
        )
        yield f"{metric.label} is {ours}, beside {theirs} with no adversary."
    for each in summary.data.adversaries:
        whose = f"client{'s' * (len(each.clients) > 1)} {', '.join(map(str, each.clients))}"
        yield f"The adversary {each.name} controls {whose}, and knows {_KNOWS[each.knows]}."
    if summary.any_epsilon and not summary.adversary_has_records:
        yield "No ε covers the records of the adversary's own clients."
    if rows := standings(summary):
        tallies = (
            f"{sum(r.kept for r in group)} of {sum(r.rounds for r in group)} {kind}"
            for kind in ("malicious", "honest")
            if (group := [r for r in rows if bool(r.adversary) == (kind == "malicious")])
        )
        yield f"The strategy kept {' and '.join(tallies)} updates."
    elif not any(log.aborted for log in summary.rounds):
        yield "The strategy kept every update, as it uses only their mean."
