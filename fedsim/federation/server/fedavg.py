"""FedAvg that adds replies as they arrive, so that its memory does not grow with the cohort.

McMahan, Moore, Ramage, Hampson and Agüera y Arcas, "Communication-Efficient Learning of Deep
Networks from Decentralized Data", AISTATS 2017, https://arxiv.org/abs/1602.05629.
"""

import torch
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from fedsim.core.update import Arrays
from fedsim.models.model import as_tensor

_CHUNK = 1 << 17  # values; few enough to stay in the cache, and enough for several threads


class WeightedMean:
    """Adds arrays as they come, in float64."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self._weight = 0.0

    def add(self, weights: Arrays, update: Arrays, weight: float) -> None:
        """Count one client's θ + Δθ, rounded to float32 as a strategy would get it."""
        self._weight += weight
        for name, array in update.items():
            if name not in self._totals:
                self._totals[name] = torch.zeros(array.shape, dtype=torch.float64)
            tensors = self._totals[name], as_tensor(weights[name]), as_tensor(array)
            for total, start, change in zip(
                *(t.flatten().split(_CHUNK) for t in tensors), strict=True
            ):
                total.add_(start + change, alpha=weight)

    def result(self) -> Arrays:
        """Return the mean, which is empty if nothing was added."""
        return {k: (total / self._weight).float().numpy() for k, total in self._totals.items()}


class StreamingFedAvg(FedAvg):
    """Federated averaging, weighted by each client's number of records."""

    works_on_sum = True  # the round adds each update to a `WeightedMean`, and holds no replies
