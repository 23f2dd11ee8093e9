"""ROC curves with confidence bounds, and the limit that differential privacy puts on them.

The bounds take the candidates for independent draws, and the trained model as given.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.stats import beta, norm

Floats = NDArray[np.float64]
LOW_FPR = 0.01


class Rate(NamedTuple):
    """An estimate and its interval."""

    value: float
    low: float
    high: float


class DpBound(NamedTuple):
    """An (ε, δ) guarantee between two worlds."""

    epsilon: float
    delta: float

    def group(self, size: int) -> "DpBound":
        """Return the guarantee between worlds that are `size` steps apart."""
        total = min(size * self.epsilon, 700)  # beyond which exp overflows, and nothing is bounded
        steps = math.expm1(total) / math.expm1(min(self.epsilon, 700)) if self.epsilon else size
        return DpBound(size * self.epsilon, min(1.0, self.delta * steps))

    def max_tpr(self, chance: ArrayLike) -> Floats:
        """Return the most likely that an event can be, if it has `chance` in the other world."""
        chance, factor = np.asarray(chance, dtype=float), math.exp(min(self.epsilon, 700))
        either = factor * chance + self.delta, 1 - (1 - self.delta - chance) / factor
        return np.minimum(np.minimum(*either), 1.0)


@dataclass(frozen=True)
class Roc:
    """An attack's scores for members and for non-members, each in falling order."""

    members: Floats
    others: Floats

    @classmethod
    def of(cls, members: ArrayLike, others: ArrayLike) -> Self:
        """Sort the scores."""
        return cls(*(-np.sort(-np.asarray(part, dtype=float)) for part in (members, others)))

    def points(self) -> tuple[Floats, Floats]:
        """Return the false and true positive rates at every threshold, from (0, 0) to (1, 1)."""
        cuts = np.append(np.unique(np.append(self.members, self.others))[::-1], -np.inf)
        false, true = (_above(part, cuts) / len(part) for part in (self.others, self.members))
        return false, true

    def auc(self, confidence: float = 0.95) -> Rate:
        """Return the chance that a member outscores a non-member.

        The interval inverts Hanley and McNeil's variance (Newcombe, 2006), so that it keeps a
        width at an AUC of 1.
        """
        pairs = len(self.members) * len(self.others)
        wins = _above(self.members, self.others).sum() - _above(self.others, self.members).sum()
        value = float(pairs + wins) / (2 * pairs)
        size, z = (len(self.members) + len(self.others)) / 2 - 1, norm.isf((1 - confidence) / 2)

        def reach(auc: float) -> float:
            spread = 1 + size * ((1 - auc) / (2 - auc) + auc / (1 + auc))
            return z * math.sqrt(auc * (1 - auc) * spread / pairs)

        def lowest(seen: float) -> float:
            edge = 1 - 1e-12
            return (
                brentq(lambda auc: auc + reach(auc) - min(seen, edge), 0, edge) if seen > 0 else 0
            )

        return Rate(value, lowest(value), 1 - lowest(1 - value))

    def tpr_at(self, fpr: float = LOW_FPR, confidence: float = 0.95) -> Rate | None:
        """Return the share of members found at that rate, or None with too few non-members.

        The interval allows for both the threshold's error and the members' (Clopper and Pearson).
        """
        count, risk = len(self.others), (1 - confidence) / 4
        if count * fpr < 1:
            return None
        # With k non-members above it, the next one's score has a true rate of Beta(k + 1, n − k).
        passed = np.arange(count)
        found = _above(self.members, self.others)
        safe = found[beta.isf(risk, passed + 1, count - passed) <= fpr]
        tied = len(self.members) - _above(-self.members[::-1], -self.others)
        beyond = tied[beta.ppf(risk, passed + 1, count - passed) >= fpr]
        low = _least(safe[-1], len(self.members), risk) if len(safe) else 0.0
        missed = len(self.members) - beyond[0] if len(beyond) else 0
        high = 1 - _least(missed, len(self.members), risk)
        return Rate(float(found[int(count * fpr)] / len(self.members)), float(low), float(high))


def _above(falling: Floats, cuts: Floats) -> NDArray[np.intp]:
    return np.searchsorted(-falling, -cuts, side="left")


def _least(hits: ArrayLike, trials: int, risk: float) -> Floats:
    hits = np.asarray(hits)
    return np.where(hits > 0, beta.ppf(risk, np.maximum(hits, 1), trials - hits + 1), 0.0)
