"""FedAvg that adds replies as they arrive, so that its memory does not grow with the cohort.

McMahan, Moore, Ramage, Hampson and Agüera y Arcas, "Communication-Efficient Learning of Deep
Networks from Decentralized Data", AISTATS 2017, https://arxiv.org/abs/1602.05629.
"""

import numpy as np
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

from fedsim.core.update import Arrays


class WeightedMean:
    """Adds arrays as they come, in float64."""

    def __init__(self) -> None:
        self._totals: dict[str, NDArray[np.float64]] = {}
        self._weight = 0.0

    def add(self, arrays: Arrays, weight: float) -> None:
        """Count one client's arrays."""
        self._weight += weight
        for name, array in arrays.items():
            if name not in self._totals:
                self._totals[name] = np.zeros(array.shape)
            self._totals[name] += np.multiply(array, weight, dtype=np.float64)

    def result(self) -> Arrays:
        """Return the mean, which is empty if nothing was added."""
        return {k: (total / self._weight).astype(np.float32) for k, total in self._totals.items()}


class StreamingFedAvg(FedAvg):
    """Federated averaging, weighted by each client's number of records."""

    works_on_sum = True  # the round adds each update to a `WeightedMean`, and holds no replies
