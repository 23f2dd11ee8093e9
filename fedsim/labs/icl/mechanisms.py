"""Every place where a method turns private rows into something that it may release.

Each is DP if one row changes at most one voter, which `deal` makes sure of. At ε = ∞ the noise is
still drawn, and scaled to nothing, so that seeded runs at different ε stay comparable.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

T = TypeVar("T")


def deal(rows: Sequence[T], hands: int, *, rate: float = 1, random: Generator) -> list[list[T]]:
    """Take each row with chance `rate`, and put it into one random hand.

    Rows are dealt independently. With hands of equal size, adding one row would shift the others.
    """
    dealt: list[list[T]] = [[] for _ in range(hands)]
    draws = random.random(len(rows)) / rate
    for index in np.flatnonzero(draws < 1).tolist():
        dealt[int(draws[index] * hands)].append(rows[index])
    return dealt


def laplace_majority(
    ayes: ArrayLike, voters: int, *, epsilon: float, random: Generator
) -> NDArray[np.bool_]:
    """Return whether each count is a majority. Each answer is ε-DP."""
    counts = np.asarray(ayes)
    return counts + random.laplace(size=counts.shape) / epsilon > voters / 2


def noisy_favorite(opinions: ArrayLike, *, epsilon: float, random: Generator) -> int:
    """Return the option that voters like best, with ε-DP. `opinions` is (voters, options).

    Divided by its maximum, an opinion lies in [0, 1], so a voter moves each mean by 1 / voters.
    """
    chances = np.asarray(opinions, float)
    liking = (chances / np.maximum(chances.max(1, keepdims=True), 1e-300)).mean(0)
    noise = random.exponential(size=len(liking)) * 2 / (len(chances) * epsilon)
    return int(np.argmax(liking + noise))


def gaussian_majority(counts: ArrayLike, *, sigma: float, random: Generator) -> NDArray[np.intp]:
    """Return each question's noisy winner. `counts` is (questions, options)."""
    votes = np.asarray(counts, float)
    noise = random.normal(size=votes.shape)
    return np.argmax(votes + max(sigma, 1e-9) * noise, axis=1)  # without noise, ties go by lot


def exponential_choice(scores: ArrayLike, *, epsilon: float, random: Generator) -> int:
    """Return a high score's place, with ε-DP if one row moves each score by at most 1."""
    values = np.asarray(scores, float)
    return int(np.argmax(values + random.gumbel(size=len(values)) * 2 / epsilon))


def clear_winner(
    votes: Sequence[str], *, epsilon: float, delta: float, random: Generator, top: int = 10
) -> str | None:
    """Return a vote that stands out from all the others, or None, with (ε, δ)-DP.

    This is the limited-domain mechanism of Durfee and Rogers (2019). There, a user only adds
    votes. Here a row can move one, which lowers one count and raises another. So the noise is
    twice theirs, and the bar is 2 above the first count left out, where theirs is 1.
    """
    ranked = sorted(Counter(votes).items(), key=lambda item: (-item[1], item[0]))
    leaders, first_out = ranked[:top], ranked[top][1] if len(ranked) > top else 0
    bar = first_out + 2 + 2 / epsilon * math.log(4 / delta) if epsilon < math.inf else 0
    choice = exponential_choice([bar, *(n for _, n in leaders)], epsilon=epsilon, random=random)
    return leaders[choice - 1][0] if choice else None
