"""Intervals for shares."""

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

from fedsim.evaluation.scoring.roc import Rate


def wilson(share: float, trials: int, level: float = 0.95) -> Rate:
    """Return a share with Wilson's interval."""
    pull = NormalDist().inv_cdf((1 + level) / 2) ** 2 / trials
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Rate(share, max(0.0, min(middle - reach, share)), min(1.0, max(middle + reach, share)))


class Share(NamedTuple):
    """So many of so many. Each of the `unknown` trials may have been a hit too."""

    hits: int
    trials: int
    unknown: int = 0

    @classmethod
    def of(cls, outcomes: Iterable[bool | None]) -> "Share":
        """Count the true ones. None is unknown."""
        every = list(outcomes)
        return cls(every.count(True), len(every), every.count(None))

    def __str__(self) -> str:
        if not self.trials:
            return "–"
        least, most = (
            wilson(n / self.trials, self.trials) for n in (self.hits, self.hits + self.unknown)
        )
        value = f"{least.value:.0%}" + (f" to {most.value:.0%}" if self.unknown else "")
        return f"{value} [{100 * least.low:.0f}, {100 * most.high:.0f}] of {self.trials:,}"


def surely_above(share: Rate, baseline: Rate) -> bool:
    """Whether the interval of two shares' difference is above 0, given their Wilson intervals.

    This is method 10 of Newcombe, "Interval Estimation for the Difference Between Independent
    Proportions", Statistics in Medicine, 1998.
    """
    error = math.hypot(share.value - share.low, baseline.high - baseline.value)
    return share.value - baseline.value > error
