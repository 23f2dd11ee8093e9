"""The ε that a run can claim, and whether it bounds what that run's server can learn."""

from collections.abc import Iterator
from typing import NamedTuple

from fedsim.core.privacy import LARGEST_DELTA, LARGEST_EPSILON, Flaw, Protection
from fedsim.evaluation.report.summary import Summary


class Claim(NamedTuple):
    """An (ε, δ) over the whole run. Either is None if only the clients know it."""

    epsilon: float | None
    delta: float | None
    protection: Protection
    flaw: Flaw | None


def stated_claims(summary: Summary) -> Iterator[Claim]:
    """Yield the claim for a record or a person and that for a client, if the run has them."""
    record, logs = summary.protection(summary.local_unit), summary.rounds
    flaws: list[Flaw] = ["adversary_has_records"] if summary.adversary_has_records else []
    if summary.config.engine == "remote" and record in summary.protections:
        yield make_claim(record.budget, record.delta, record, *flaws)
    elif record.flaw:
        yield Claim(None, None, record, record.flaw)
    elif summary.epsilon:
        spent = [entry.guarantee for entry in summary.last_entries if entry.guarantee]
        # A failed round can be charged in the clients' logs and never scored.
        largest = max([*summary.epsilon.values(), *(g.epsilon for g in spent)])
        delta = max((g.delta for g in spent), default=record.delta)  # the logs are private
        yield make_claim(largest, delta, record, *flaws)

    if spent := [log.guarantee for log in logs if log.guarantee]:
        # A client's ε rests on the server's protocol, and is counted only when a round ends.
        if any(log.misled for log in logs):
            flaws.append("server_malicious")
        if summary.manifest.status != "completed":
            flaws.append("run_unfinished")
        yield make_claim(spent[-1].epsilon, spent[-1].delta, summary.protection("client"), *flaws)


def make_claim(
    epsilon: float | None, delta: float | None, protection: Protection, *of_run: Flaw
) -> Claim:
    """Return a claim with its first flaw. `of_run` has those that its figures do not show."""
    flaws: dict[Flaw, bool] = {
        "epsilon_simulated": protection.seeded,
        **dict.fromkeys(of_run, True),
        "epsilon_not_reported": epsilon is None or delta is None,
        "delta_too_large": (delta or 0) > LARGEST_DELTA,
        "server_trusted": not protection.against_server,
        # Last, so that it hides no other flaw from a gate that allows this ε.
        "epsilon_too_large": (epsilon or 0) > LARGEST_EPSILON,
    }
    return Claim(epsilon, delta, protection, next((flaw for flaw in flaws if flaws[flaw]), None))
