"""Coordinates in which an update's terms interfere least.

Similar prefixes have nearly parallel activations, so the update's product with one term mixes in
those of all the others. Whitening shrinks the directions that they share. It is two-sided, as in a
Kronecker-factored preconditioner: one map for the activations, and one for the output gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedsim.attacks.toolkit.terms import RankOneTerms, Terms

# Floors are added to each direction's energy, so that an empty one is not magnified without end.
# The output side has fewer samples for its width, and so needs more.
_ENERGY_FLOOR = 0.05  # of the median
_MOMENT_FLOORS = 0.01, 0.1  # of the mean


def inverse_root(moments: Tensor, floor: float) -> Tensor:
    """Return the map that whitens vectors of these second moments. `floor` is of the median.

    The moments may be a stack of matrices.
    """
    energies, axes = torch.linalg.eigh(moments)
    usual = energies.median(-1, keepdim=True).values.maximum(1e-4 * energies.mean(-1, keepdim=True))
    return axes * (energies.clamp(min=0) + floor * usual + 1e-30).rsqrt()[..., None, :]


@dataclass(frozen=True)
class Whitening:
    """Two square matrices, which multiply one layer's activations and output gradients."""

    activations: Tensor
    output_grads: Tensor

    @classmethod
    def like(cls, sample: RankOneTerms) -> Self:
        """Return the rotations to the principal axes of terms like the update's."""
        parts = (torch.nn.functional.normalize(part, dim=1) for part in sample)
        return cls(*(torch.linalg.eigh(part.T @ part).eigenvectors for part in parts))

    @classmethod
    def by_moments(cls, sample: RankOneTerms) -> Self:
        """Return the maps after which both sides of such terms have unit second moments."""
        maps = []
        for part, floor in zip(sample, _MOMENT_FLOORS, strict=True):
            moments = part.T @ part / len(part)
            moments.diagonal().add_(floor * moments.diagonal().mean())
            maps.append(inverse_root(moments, 0))
        return cls(*maps)

    def scaled_to_unit_variance(self, residual: Tensor) -> Self:
        """Rescale each axis, so that `residual` has unit variance along all of them.

        This needs no knowledge of the text or the noise: it is measured on the update itself.
        """
        left, right = (axes / axes.norm(dim=0) for axes in (self.activations, self.output_grads))
        unit = residual.abs().max()
        energy = (left.T @ (residual / unit @ right)).square()
        columns = torch.ones(energy.shape[1])
        for _ in range(3):
            rows = 1 / _floored((energy * columns).mean(1))
            columns = 1 / _floored((energy * rows[:, None]).mean(0))
        return type(self)(left * rows.sqrt(), right * columns.sqrt() / unit)

    def terms(self, raw: RankOneTerms) -> RankOneTerms:
        """Whiten terms."""
        inputs, grads = raw
        return RankOneTerms(inputs @ self.activations, grads @ self.output_grads)

    def matrix(self, raw: Tensor) -> Tensor:
        """Whiten an update of shape (inputs, outputs)."""
        return self.activations.T @ (raw @ self.output_grads)


@dataclass(frozen=True)
class LayerWhitening:
    """A `Whitening` for each of several layers."""

    layers: Sequence[Whitening]

    def terms(self, raw: Terms) -> Terms:
        """Whiten terms."""
        pairs = zip(self.layers, raw, strict=True)
        return Terms(*zip(*(layer.terms(RankOneTerms(*own)) for layer, own in pairs), strict=True))

    def matrices(self, raw: Sequence[Tensor]) -> list[Tensor]:
        """Whiten an update, which has a matrix for each layer."""
        return [layer.matrix(matrix) for layer, matrix in zip(self.layers, raw, strict=True)]


def _floored(energy: Tensor) -> Tensor:
    return energy + _ENERGY_FLOOR * energy.median()
