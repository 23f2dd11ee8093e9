"""Real updates as integers modulo 2³², at the finest scale that cannot overflow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 16


class OutOfRange(ValueError):
    """A value is too large to be summed."""


@dataclass(frozen=True)
class FixedPoint:
    """A public encoding.

    Each client multiplies its update by its share of the total weight. The shares sum to 1, so
    the sum is bounded like one update, however large the cohort is.

    Attributes:
        max_value: The largest size of one entry of an update.
        cohort: The most clients in a sum. Each can round up by half a unit.
    """

    max_value: float
    cohort: int

    @property
    def scale(self) -> float:
        """Integer units in 1.0."""
        return (2**31 - 1 - self.cohort) / self.max_value

    def encode(self, values: NDArray[np.float32], *, share: float) -> NDArray[np.uint32]:
        """Return `share` times the values, rounded."""
        if not 0 < share <= 1:
            raise ValueError(f"a share of the weight lies in (0, 1], but is {share}")
        # Written so that NaN fails too. The message leaves out the value, which is private.
        if not (-self.max_value <= float(values.min()) and float(values.max()) <= self.max_value):
            raise OutOfRange(f"an entry of its update is outside ±{self.max_value:g}")
        encoded = np.empty(len(values), np.int32)
        for start in range(0, len(values), _CHUNK):
            part = slice(start, start + _CHUNK)
            encoded[part] = np.rint(values[part].astype(np.float64) * (share * self.scale))
        return encoded.view(np.uint32)

    def decode(self, total: NDArray[np.uint32], *, share: float) -> NDArray[np.float32]:
        """Return the weighted mean of clients whose shares sum to `share`."""
        return total.view(np.int32).astype(np.float32) * np.float32(1 / (share * self.scale))
