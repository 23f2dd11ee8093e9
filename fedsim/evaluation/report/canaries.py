"""A run's canaries: how exposed each is, and which were extracted."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Self

from fedsim.core.ground_truth import Canary
from fedsim.core.synthetic_text import CODES
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.scoring.canaries import extracted


@dataclass(frozen=True)
class Group:
    """The canaries with one repeat count.

    Attributes:
        answers: Each canary, with what the attack said after the last round and if that is right.
        exposure: The mean in bits, by round.
        rate: The share extracted, by round.
        allowed: The highest chance of extracting one that the run's guarantee allows.
    """

    repeats: int
    answers: tuple[tuple[Canary, str, bool], ...]
    exposure: dict[int, float]
    rate: dict[int, float]
    allowed: float | None

    @property
    def extracted(self) -> int:
        """How many the last model gave away."""
        return sum(right for *_, right in self.answers)

    @property
    def label(self) -> str:
        """Its name in a table."""
        return {0: "never planted", 1: "1 copy"}.get(self.repeats, f"{self.repeats:,} copies")


@dataclass(frozen=True)
class Secrets:
    """The groups by rising repeat count. The first was never planted."""

    groups: tuple[Group, ...]

    @classmethod
    def of(cls, summary: Summary) -> Self | None:
        """Return the results of the strongest extraction, or None if there was none."""
        attacks: dict[str, dict[int, dict[str, str]]] = defaultdict(dict)
        for finding in summary.findings:
            if finding.guess and finding.guess.secrets is not None:
                attacks[finding.attack][finding.round] = finding.guess.secrets
        if not (attacks and summary.data and (canaries := summary.data.canaries)):
            return None
        said = max(attacks.values(), key=lambda a: sum(extracted(c, a[max(a)]) for c in canaries))
        with summary.run.reading():
            bits = {log.round: summary.run.private.exposures(log.round) for log in summary.rounds}
        last = max(said)
        record, client = summary.limits(last, on_model=True)

        groups = []
        for repeats, pairs in groupby(enumerate(canaries), key=lambda pair: pair[1].repeats):
            places, own = zip(*pairs, strict=True)
            # Without those records, or without their client, the secret is a blind guess.
            limits = filter(None, (record and record.group(repeats), client))
            groups.append(
                Group(
                    repeats,
                    tuple((c, said[last].get(c.prefix, ""), extracted(c, said[last])) for c in own),
                    {n: fmean(each[i] for i in places) for n, each in bits.items() if each},
                    {n: fmean(extracted(c, each) for c in own) for n, each in said.items()},
                    min((float(limit.max_tpr(1 / CODES)) for limit in limits), default=None),
                )
            )
        return cls(tuple(groups))

    @property
    def tally(self) -> tuple[int, int]:
        """How many planted secrets were extracted, and how many there are."""
        planted = self.groups[1:]
        return sum(g.extracted for g in planted), sum(len(g.answers) for g in planted)

    def in_words(self) -> Iterator[str]:
        """Yield the verdict's sentence, if any planted secret was extracted."""
        if fewest := next((group for group in self.groups[1:] if group.extracted), None):
            found, planted = self.tally
            secrets = formats.count(planted, "planted secret")
            yield f"The model gave away {found} of {secrets}, from as few as {fewest.label}."
