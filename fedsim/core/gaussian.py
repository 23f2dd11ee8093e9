"""The exact ε of the Gaussian mechanism.

Balle and Wang, "Improving the Gaussian Mechanism for Differential Privacy", ICML 2018,
https://arxiv.org/abs/1805.06530.
"""

import math

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr


def gaussian_epsilon(shift: float, delta: float) -> float:
    """Return the ε between two unit normals whose means are `shift` apart, rounded up."""

    def excess(epsilon: float) -> float:
        kept = math.exp(min(epsilon + log_ndtr(-shift / 2 - epsilon / shift), 0))
        return float(ndtr(shift / 2 - epsilon / shift) - kept - delta)

    # The privacy loss is normal, and passes this with a chance below δ.
    most = shift**2 / 2 + shift * math.sqrt(-2 * math.log(delta))
    if not shift or excess(0) <= 0:
        return 0.0
    return most if excess(most) >= 0 else float(brentq(excess, 0, most, xtol=1e-9)) + 1e-8
