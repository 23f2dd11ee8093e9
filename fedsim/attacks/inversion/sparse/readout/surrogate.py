"""The weights at which a client's gradients were taken, when it took several steps.

The server knows both ends of the client's path. On average the gradients were taken a little
before its middle, so a model placed there explains the update far better than the initial one.

Zhu, Yao and Blaschko, "Surrogate Model Extension (SME): A Fast and Accurate Weight Update Attack on
Federated Learning", ICML 2023, https://arxiv.org/abs/2306.00127. They attack image models. Ours
tries one fixed point of the path, and keeps it only if the records found so far fit better there.
"""

from collections.abc import Sequence

import torch

from fedsim.attacks.base import Observation
from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.readout.dictionary import ClosedFormFit
from fedsim.attacks.toolkit.layers import moved_along
from fedsim.attacks.toolkit.least_squares import LeastSquares
from fedsim.attacks.toolkit.prefix_cache import PrefixCache
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.terms import Terms
from fedsim.models.model import Model


def surrogate(
    observation: Observation, fit: ClosedFormFit, records: Sequence[TokenIds]
) -> Model | None:
    """Return a model on the way from θ to θ + Δθ, if `records` fit better there than at θ."""
    moved = moved_along(observation.model, observation.update, presets.SURROGATE_POSITION)
    own = set(fit.cache.edges_of(sample := records[: presets.SURROGATE_RECORDS]))
    target = fit.residual(fit.weights * torch.tensor([edge not in own for edge in fit.edges]))

    def unexplained(cache: PrefixCache) -> float:
        terms = fit.whitening.terms(Terms.of(cache.terms(sorted(set(cache.edges_of(sample))))))
        return float(LeastSquares(terms, target).residual()[0].square().sum())

    gain = 1 - unexplained(PrefixCache(moved, fit.tokens)) / unexplained(fit.cache)
    return moved if gain > presets.SURROGATE_GAIN * len(sample) / len(records) else None
