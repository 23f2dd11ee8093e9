"""From trials to a lower bound on how far a canary moves its client's updates.

Noise of multiplier σ over R rounds lets no test tell the two cases apart better than two unit
normals that are μ = √R / σ apart. So a test's error rates bound μ from below, whatever the code
really does.

Dong, Roth and Su, "Gaussian Differential Privacy", JRSS B 2022, https://arxiv.org/abs/1905.02383.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest, norm

Features = NDArray[np.float64]
"""Shape (trials, features)."""


def separation(absent: Features, present: Features, *, practice: int, confidence: float) -> float:
    """Return a lower bound on μ. The first `practice` trials of each kind only choose the test."""
    direction, threshold = _discriminant(absent[:practice], present[:practice])
    false_alarms = int((absent[practice:] @ direction > threshold).sum())
    misses = int((present[practice:] @ direction <= threshold).sum())
    return separation_from(false_alarms, misses, len(absent) - practice, confidence)


def separation_from(false_alarms: int, misses: int, trials: int, confidence: float) -> float:
    """Return the bound from Clopper and Pearson's upper limits on both error rates."""
    rates = [binomtest(n, trials).proportion_ci(confidence).high for n in (false_alarms, misses)]
    return max(float(norm.isf(rates).sum()), 0.0)


def _discriminant(absent: Features, present: Features) -> tuple[NDArray[Any], float]:
    """Fisher's. It finds by itself any combination of rounds in which the noise cancels."""
    spread = np.cov(absent.T) + np.cov(present.T)
    gap = present.mean(0) - absent.mean(0)
    ridge = 1e-9 * (np.trace(spread) + gap @ gap) + 1e-300
    direction = np.linalg.solve(spread + ridge * np.eye(len(gap)), gap)
    return direction, float(direction @ (present.mean(0) + absent.mean(0)) / 2)
