"""The three things that a reader asks of a run: the defense, what was read, and the cost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Self

from fedsim.core.catalog import built_in
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import Verdict

_NOTABLE = 1.2  # the least ratio worth a word. Times differ nearly as much from run to run


@dataclass(frozen=True)
class Card:
    """A verdict's sentences sorted by their subject, with what the defense does and took."""

    defense: list[str]
    read: list[str]
    cost: list[str]

    @classmethod
    def of(cls, summary: Summary, verdict: Verdict, others: Iterable[Summary] = ()) -> Self:
        """One of the `others` may be the same training with no defense, to compare with."""
        known = built_in()["defenses"]
        does = [known[name].about if name in known else c for name, c in summary.claims.items()]
        if not (does or verdict.protection):
            does = ["Each client sends its update as it is."]
        plain = next((other for other in others if _is_undefended(other, summary)), None)
        return cls(
            defense=[*does, *verdict.protection],
            read=[d for d in verdict.details if d not in (*verdict.protection, *verdict.cost)],
            cost=[*([] if summary.reference else _cost(summary, plain)), *verdict.cost],
        )


def _is_undefended(other: Summary, summary: Summary) -> bool:
    """The untrained figure tells whether the model and the held-out records are the same."""
    same = [(s.utility.get(0), len(s.utility), s.config.clients.count) for s in (other, summary)]
    return bool(summary.claims) and not other.claims and same[0] == same[1]


def _cost(summary: Summary, plain: Summary | None) -> Iterator[str]:
    if len(summary.utility) < 2:
        yield "The trained model was not measured."
        return
    metric, (first, *_, last) = summary.utility_metric, summary.utility.values()
    better = "Higher" if metric.higher_is_better else "Lower"
    text = f"{metric.label} went from {formats.utility(first, metric)}"
    text += f" to {formats.quality(last, summary)}"
    if not plain:
        yield f"{text}. {better} is better."
        if summary.claims:
            yield "The same training with no defense is not at hand, so the price is not measured."
        return
    ours, theirs = (
        s.config.clients.batch_size * s.config.clients.local_steps for s in (summary, plain)
    )
    if ours > _NOTABLE * theirs:
        yield (
            f"{ours / theirs:.3g} times the records, "
            f"{ours:,} a round for each client and not {theirs:,}."
        )
        text = f"With those, {text[0].lower()}{text[1:]}"
    yield f"{text}, beside {formats.quality([*plain.utility.values()][-1], plain)} with no defense."
    (seconds, size), (plain_seconds, plain_size) = _round_takes(summary), _round_takes(plain)
    if summary.config.engine == plain.config.engine and seconds > _NOTABLE * plain_seconds > 0:
        yield f"A round takes {seconds / plain_seconds:.1f} times as long."
    if min(size, plain_size) and max(size / plain_size, plain_size / size) > _NOTABLE:
        yield f"Uploads are {size / plain_size:.2g} times the size."


def _round_takes(summary: Summary) -> tuple[float, float]:
    """Return the median round's seconds without attacks, and the bytes that its uploads need."""
    logs = summary.rounds[1:]
    seconds = median(log.seconds - log.attack_seconds for log in logs)
    return seconds, median(log.received_bytes * log.compression for log in logs)
