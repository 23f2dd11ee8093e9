"""Correlated noise, whose later rounds cancel much of the earlier ones'.

The model is the sum of all updates so far. Adding C⁻¹ z to the rounds' updates x, for a lower
triangular C and independent noise z, is the same as publishing C x + z: one Gaussian mechanism. A
buffered linear Toeplitz matrix has the column 1, Σᵢ ωᵢ, Σᵢ ωᵢ θᵢ, Σᵢ ωᵢ θᵢ², …, so it can be
applied with one buffer of the model's size for each i.

McMahan, Xu and Zhang, "A Hassle-free Algorithm for Strong Differential Privacy in Federated
Learning Systems", 2024, https://arxiv.org/abs/2408.08868. We fit ω and θ by a simplex search.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.special import expit, softmax

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Toeplitz:
    """The matrix C, by its buffers' decays θ and scales ω. With none, the noise is independent."""

    decays: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()

    def column(self, rounds: int) -> Floats:
        """Return its first column, which is not negative and never rises."""
        powers = np.array(self.decays)[:, None] ** np.arange(rounds - 1)
        return np.append(1.0, np.array(self.scales) @ powers)

    def sensitivity(self, rounds: int, separation: int) -> float:
        """Return the most that a client, in rounds at least `separation` apart, can move C x.

        For such a column, the worst case is to take part first, and then as early as possible.
        """
        column = np.pad(self.column(rounds), (0, -rounds % separation))
        return float(np.linalg.norm(column.reshape(-1, separation).cumsum(0).ravel()[:rounds]))

    def error(self, rounds: int) -> float:
        """Return the standard deviation of the sum of all rounds' noise, for z of unit variance."""
        # As power series, C is 1 + Σᵢ ωᵢ x / (1 − θᵢ x).
        above, below = np.ones(1), np.ones(1)
        for decay, scale in zip(self.decays, self.scales, strict=True):
            above = np.convolve(above, [1, -decay]) + np.convolve(below, [0, scale])
            below = np.convolve(below, [1, -decay])
        return float(np.linalg.norm(lfilter(below, above, np.ones(rounds))))

    def next_noise(self, fresh: Floats, buffers: NDArray[np.float32]) -> Floats:
        """Return the next row of C⁻¹ z, given that of z. `buffers` move on, in place."""
        noise = fresh - np.array(self.scales) @ buffers
        for buffer, decay in zip(buffers, self.decays, strict=True):
            buffer[:] = decay * buffer + noise
        return noise


@cache
def fitted(rounds: int, separation: int, buffers: int) -> Toeplitz:
    """Return the matrix that leaves the least noise in the last model, at any one ε."""

    def matrix(free: Floats) -> Toeplitz:
        scales = softmax(np.append(free[buffers:], 0))[:-1]  # which add up to less than 1
        return Toeplitz(tuple(expit(free[:buffers]).tolist()), tuple(scales.tolist()))

    def loss(each: Toeplitz) -> float:
        return each.sensitivity(rounds, separation) * each.error(rounds)

    if not buffers:
        return Toeplitz()
    # The buffers start with memories from one round to the separation.
    memories = np.geomspace(1, separation + 1, buffers)
    start = np.append(np.log(memories), -np.log(memories) - 1)
    found = minimize(lambda free: loss(matrix(free)), start, method="Nelder-Mead")
    return min(Toeplitz(), matrix(found.x), key=loss)
