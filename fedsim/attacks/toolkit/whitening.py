"""Coordinates in which an update's terms interfere least.

Similar prefixes have nearly parallel activations, so the update's product with one term mixes in
those of all the others. Whitening shrinks the directions that they share. It is two-sided, as in a
Kronecker-factored preconditioner: one map for the activations, and one for the output gradients.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedsim.attacks.toolkit.terms import RankOneTerms, Terms

# Floors are added to each direction's energy, so that an empty one is not magnified without end.
# The output side has fewer samples for its width, and so needs more.
_ENERGY_FLOOR = 0.05  # of the median
_MOMENT_FLOORS = 0.01, 0.1  # of the mean
_INPUT_FLOOR, _OUTPUT_FLOOR = 0.01, 0.5  # of the median
_NOISE = 2.0  # how much more terms correlate with a narrow layer's residual than with white noise
_VALUES = 1.3  # the weight of terms that also reach earlier positions, as they are less noisy
_FULL_SHRINKAGE = 0.75  # inputs over a head's outputs, from which its covariance is mostly noise


def inverse_root(moments: Tensor, floor: float) -> Tensor:
    """Return the map that whitens vectors of these second moments. `floor` is of the median."""
    energies, axes = torch.linalg.eigh(moments)
    least = floor * energies.median().clamp(min=1e-4 * float(energies.mean())) + 1e-30
    return axes * (energies.clamp(min=0) + least).rsqrt()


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
    """A `Whitening` for each of several layers, or for each of their attention heads.

    In what it has whitened, each head counts as a layer.
    """

    layers: Sequence[Sequence[Whitening]]

    @classmethod
    def of(cls, sample: Terms, residual: Sequence[Tensor], *, head_width: int = 0) -> Self:
        """Whiten narrow layers: their outputs as in `sample`, and their inputs as in `residual`.

        A few tokens have very large gradients in each attention head, and they differ from head to
        head. With a `head_width`, each head's inputs are whitened by its own covariance, which
        keeps those tokens from dominating the inner products.
        """
        layers, fewest_parts = [], min((inputs.shape[1] for inputs in sample.inputs), default=1)
        for (inputs, grads), matrix in zip(sample, residual, strict=True):
            weight = _VALUES if inputs.shape[1] > fewest_parts else 1.0
            layers.append(list(_heads(inputs, grads, matrix, head_width, weight)))
        return cls(layers)

    def terms(self, raw: Terms) -> Terms:
        """Whiten terms."""
        white = [head.terms(RankOneTerms(raw.inputs[n], g)) for n, head, g in self._cut(raw.grads)]
        return Terms(*zip(*white, strict=True))

    def matrices(self, raw: Sequence[Tensor]) -> list[Tensor]:
        """Whiten an update."""
        return [head.matrix(columns) for _, head, columns in self._cut(raw)]

    def share(self, part: Sequence[Tensor], *, of: Sequence[Tensor]) -> float:
        """Return the whitened energy of one update over that of another."""
        ours, whole = (sum(float(m.square().sum()) for m in self.matrices(x)) for x in (part, of))
        return ours / whole

    def direction(self, white: Sequence[Tensor]) -> list[Tensor]:
        """Return matrices that give raw terms the products that `white` gives whitened ones."""
        parts = iter(white)
        return [
            torch.cat([head.activations @ next(parts) @ head.output_grads.T for head in heads], 1)
            for heads in self.layers
        ]

    def _cut(self, by_layer: Sequence[Tensor]) -> Iterator[tuple[int, Whitening, Tensor]]:
        """Yield each head with its layer's number and its own columns."""
        for number, (heads, whole) in enumerate(zip(self.layers, by_layer, strict=True)):
            columns = whole.split([len(head.output_grads) for head in heads], dim=-1)
            yield from ((number, *pair) for pair in zip(heads, columns, strict=True))


def _heads(
    inputs: Tensor, grads: Tensor, residual: Tensor, width: int, weight: float
) -> Iterator[Whitening]:
    inputs = inputs @ inverse_root(residual @ residual.T, _INPUT_FLOOR)
    # Each term counts once, however large: its Σ xⱼ ⊗ gⱼ has these moments on the right.
    mixed = inputs @ inputs.mT @ grads
    mixed /= (mixed * grads).sum((1, 2), keepdim=True).clamp(min=1e-30)
    columns = width or residual.shape[1]
    pairs = zip(*(part.flatten(0, 1).split(columns, 1) for part in (grads, mixed)), strict=True)
    rights = [inverse_root(g.T @ m, _OUTPUT_FLOOR) for g, m in pairs]
    half = residual @ torch.block_diag(*rights)
    shared = inverse_root(half @ half.T / half.shape[1], _INPUT_FLOOR)
    for right, white in zip(rights, (shared.T @ half).split(columns, 1), strict=True):
        left = weight * shared @ _head_alone(white) if width else shared
        yield Whitening(left / _NOISE, right)


def _head_alone(white: Tensor) -> Tensor:
    """Whiten one head's inputs. Fitted too closely, that would cancel the terms that are sought."""
    rank, width = white.shape
    moments = white @ white.T / width
    even = torch.eye(rank) * moments.diagonal().mean()
    return inverse_root(moments.lerp(even, min(1, rank / (_FULL_SHRINKAGE * width))), 0)


def _floored(energy: Tensor) -> Tensor:
    return energy + _ENERGY_FLOOR * energy.median()
