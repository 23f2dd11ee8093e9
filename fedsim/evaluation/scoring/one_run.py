"""A lower bound on ε from the membership guesses of a single run.

Each candidate is a member by lot. Under ε, a guess about one is right with a chance of at most
e^ε / (1 + e^ε), whatever the others show. So too many right guesses rule that ε out.

Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run", NeurIPS 2023,
https://arxiv.org/abs/2305.08846. We guess "member" for the highest scores and abstain on the rest,
try a ladder of counts, and split the error among them.

If the privacy curve is that of Gaussian noise, the same guesses rule out more: Mahloujifar, Melis
and Chaudhuri, "Auditing f-Differential Privacy in One Run", 2024, https://arxiv.org/abs/2410.22235.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtr, ndtri
from scipy.stats import binom

from fedsim.core.gaussian import gaussian_epsilon
from fedsim.evaluation.scoring.roc import Roc

_FEWEST_GUESSES = 8  # fewer, all right, show next to nothing
_LARGEST = 30.0  # which no number of candidates that fits in memory can pass

Test: TypeAlias = Callable[[int, int, int, float, float], float]
"""From the candidates, the guesses, the right ones, δ and the allowed error, to a bound on ε."""


def epsilon_from_guesses(
    candidates: int, guesses: int, right: int, delta: float, error: float
) -> float:
    """Return the largest ε under which so many right guesses have a chance of at most `error`."""
    shortfalls = np.arange(1, right + 1)

    def chance(epsilon: float) -> float:
        tails = binom.sf(right - 1 - np.append(0, shortfalls), guesses, expit(epsilon))
        # δ lets some candidates be given away outright, which makes up for fewer right guesses.
        slope = ((tails[1:] - tails[0]) / shortfalls).max(initial=0)
        return float(tails[0] + 2 * candidates * delta * slope)

    if chance(0) >= error:
        return 0.0
    return float(brentq(lambda epsilon: chance(epsilon) - error, 0, _LARGEST, xtol=1e-6))


def gaussian_epsilon_from_guesses(
    candidates: int, guesses: int, right: int, delta: float, error: float
) -> float:
    """Return the same for a Gaussian mechanism. Other mechanisms may have a far smaller ε."""

    def overflow(shift: float) -> float:
        """If so many are right with a chance of `error`, fewer are often right too. The expected
        shares of right and wrong guesses that this forces cannot pass the share guessed at all.
        """
        hits, misses = error * right / candidates, error * (guesses - right) / candidates
        for fewer in reversed(range(right)):
            forced = max(float(ndtr(ndtri(hits) - shift)) - misses, 0)
            hits, misses = min(hits + forced * fewer / (guesses - fewer), 1), misses + forced
        return hits + misses - guesses / candidates

    if overflow(0) <= 0:
        return 0.0
    return gaussian_epsilon(brentq(overflow, 0, _LARGEST, xtol=1e-6), delta)


def one_run_epsilon(
    roc: Roc, *, delta: float, confidence: float = 0.95, test: Test = epsilon_from_guesses
) -> float:
    """Return an ε that the training surely does not keep to at this δ. The true one is larger."""
    everyone = np.sort(np.append(roc.members, roc.others))[::-1]
    counts, bounds = _ladder(len(everyone)), [0.0]
    for count in counts:
        above = everyone[count]  # so that equal scores get the same guess
        right, wrong = int((roc.members > above).sum()), int((roc.others > above).sum())
        error = (1 - confidence) / len(counts)
        bounds.append(test(len(everyone), right + wrong, right, delta, error))
    return max(bounds)


def _ladder(candidates: int) -> list[int]:
    """Return numbers of guesses that fall from half of the candidates by factors of √2."""
    counts = (round(candidates / 2 / 2 ** (step / 2)) for step in range(40))
    return [count for count in counts if count >= _FEWEST_GUESSES]
