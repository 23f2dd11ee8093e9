"""The randomness on which a DP guarantee rests: who is sampled, and the noise.

The discrete Gaussian's sampler is from Canonne, Kamath and Steinke, "The Discrete Gaussian for
Differential Privacy", NeurIPS 2020, https://arxiv.org/abs/2004.00010. Ours computes in floating
point, where theirs is exact.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedsim.core.seeds import new_secret
from fedsim.defenses.secagg.primitives import Keystream

_CHUNK = 1 << 18
_NORMALS_AT_ONCE = 1 << 14  # few enough that their arrays stay in the cache


class Randomness(Protocol):
    """A source of independent draws."""

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Return values from 0 to 1."""

    def normal(self, count: int) -> NDArray[np.float32]:
        """Return standard normal values."""

    def key(self) -> int:
        """Return 256 random bits."""


class Seeded:
    """Repeatable draws, through NumPy because torch keeps only 32 bits of a seed."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def uniform(self, count: int) -> NDArray[np.float64]:
        return self._generator.random(count)

    def normal(self, count: int) -> NDArray[np.float32]:
        return self._generator.standard_normal(count, dtype=np.float32)

    def key(self) -> int:
        return int.from_bytes(self._generator.bytes(32))


class Cryptographic:
    """Unpredictable draws: AES-256 in counter mode, keyed by the operating system."""

    def __init__(self) -> None:
        self._stream = Keystream(new_secret())

    def uniform(self, count: int) -> NDArray[np.float64]:
        bits = self._stream.words(2 * count).view(np.uint64) >> np.uint64(12)
        return (bits + 0.5) * 2.0**-52

    def normal(self, count: int) -> NDArray[np.float32]:
        """Return standard normal values, each half the sum of four Box–Muller draws.

        One draw reaches only some floats, which can give it away, and ends at 6.8 deviations.
        Opacus's secure mode adds four for the first reason, and that also lengthens the tails.
        """
        import torch  # only now, as a key exchange needs none

        values = np.empty(count + count % 2, np.float32)
        parts = [values[at : at + _NORMALS_AT_ONCE] for at in range(0, count, _NORMALS_AT_ONCE)]
        keys = [self._stream.words(8).tobytes() for _ in parts]
        # On as many threads as the training, or on many cores the noise would take most of a step.
        if (threads := min(torch.get_num_threads(), len(parts))) > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(_fill_with_normals, parts, keys))
        else:
            list(map(_fill_with_normals, parts, keys))
        return values[:count]

    def key(self) -> int:
        return int.from_bytes(self._stream.words(8).tobytes())


def _fill_with_normals(values: NDArray[np.float32], key: bytes) -> None:
    draws = Keystream(key).words(4 * len(values)).astype(np.float32).reshape(2, 4, -1)
    draws += 0.5
    uniform, angle = draws
    uniform *= 2.0**-32
    angle *= 2 * math.pi * 2.0**-32
    half_radius = np.sqrt(np.multiply(np.log(uniform, uniform), -0.5, uniform), uniform)
    first, second = values.reshape(2, -1)
    np.einsum("dn,dn->n", half_radius, np.cos(angle), out=first)
    np.einsum("dn,dn->n", half_radius, np.sin(angle, angle), out=second)


def discrete_gaussian(draws: Randomness, sigma: float, count: int) -> NDArray[np.float64]:
    """Return integers k with chances in proportion to exp(−k² / 2σ²).

    They are drawn by rejection from a discrete Laplace.
    """
    values, done, spread = np.empty(count), 0, math.floor(sigma) + 1
    while done < count:
        up, down, coin = 1 - draws.uniform(3 * min(count - done, _CHUNK)).reshape(3, -1)
        laplace = np.floor(-spread * np.log(up)) - np.floor(-spread * np.log(down))
        chance = np.exp(-((np.abs(laplace) - sigma**2 / spread) ** 2) / (2 * sigma**2))
        kept = laplace[coin <= chance]
        values[done : done + len(kept)] = kept
        done += len(kept)
    return values
