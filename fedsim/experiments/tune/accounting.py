"""What a search over settings costs in privacy, if only its best trial is made known.

Papernot and Steinke, "Hyperparameter Tuning with Renyi Differential Privacy", ICLR 2022,
https://arxiv.org/abs/2110.03620, Theorem 6. It needs trials that are drawn independently, and a
number of them that is Poisson distributed and secret.
"""

import warnings
from collections.abc import Iterable

import numpy as np
from opacus.accountants.analysis import rdp

from fedsim.core.privacy import DpEvent

ORDERS = np.array([1.25, 1.5, 1.75, 2.5, 3.5, *range(2, 17), 20, 24, 32, 48, 64, 128, 256, 512])


def search_epsilon(trials: Iterable[DpEvent], *, mean: float, delta: float) -> float:
    """Return the ε of the best of `mean` trials on average, each of which is one of `trials`."""
    curves = (
        rdp.compute_rdp(
            q=t.sample_rate, noise_multiplier=t.noise_multiplier, steps=t.steps, orders=ORDERS
        )
        for t in set(trials)
    )
    one = np.max(list(curves), axis=0)
    # For each order, the δ that one trial has at the ε that the theorem ties to that order.
    tied = np.log1p(1 / (ORDERS - 1))[:, None]
    log_deltas = (ORDERS - 1) * (one - tied + np.log1p(-1 / ORDERS)) - np.log(ORDERS)
    deltas = np.exp(log_deltas.min(1).clip(max=0))
    best = one + mean * deltas + np.log(mean) / (ORDERS - 1)
    with warnings.catch_warnings(action="ignore"):  # that the best order is the first or the last
        return float(rdp.get_privacy_spent(orders=ORDERS, rdp=best, delta=delta)[0])
