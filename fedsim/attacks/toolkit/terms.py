"""What tokens add to linear layers' updates.

A linear layer's update is Σₜ aₜ δₜᵀ. Here aₜ is the layer's input at token t (its *activation*),
and δₜ the negative gradient of the loss at its output. Each summand is a *term*. Terms are kept as
their factors, since the inner product of two is (a₁ · a₂)(δ₁ · δ₂), and needs no matrix.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad


class RankOneTerms(NamedTuple):
    """Terms in one layer, as rows. Term i is the outer product `activations[i] ⊗ output_grads[i]`.

    Attributes:
        activations: What the layer read, shape (terms, inputs).
        output_grads: The negative gradient of the loss at its output, shape (terms, outputs).
    """

    activations: Tensor
    output_grads: Tensor

    def total(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the terms, shape (inputs, outputs)."""
        return self.activations.T @ (weights[:, None] * self.output_grads)

    def entry_sizes(self) -> Tensor:
        """Return the root of each entry's summed squares, shape (inputs, outputs)."""
        return (self.activations.square().T @ self.output_grads.square()).sqrt()


@dataclass(frozen=True)
class Terms:
    """Terms that reach over several layers. In each, term i is Σⱼ inputs[i, j] ⊗ grads[i, j].

    A *part* j is a position, so one term can be a token's gradient or a whole record's. Indexing
    selects terms, and iterating gives each layer's inputs and gradients.

    Attributes:
        inputs: For each layer, shape (terms, parts, inputs).
        grads: For each layer, shape (terms, parts, outputs).
    """

    inputs: Sequence[Tensor]
    grads: Sequence[Tensor]

    @classmethod
    def of(cls, *layers: RankOneTerms) -> Self:
        """Return the terms that have one part in each of these layers."""
        return cls([x[:, None] for x, _ in layers], [g[:, None] for _, g in layers])

    @classmethod
    def join(cls, some: Sequence[Self]) -> Self:
        """Put terms one after another. Those with fewer parts get empty ones."""
        inputs = zip(*(terms.inputs for terms in some), strict=True)
        grads = zip(*(terms.grads for terms in some), strict=True)
        return cls(list(map(_joined, inputs)), list(map(_joined, grads)))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.inputs, self.grads, strict=True)

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, rows: Any) -> Self:
        return self._each(lambda factor: factor[rows])

    def __add__(self, other: Self) -> Self:
        """Return the sum of each term and the one in the same place, with the parts of both."""
        inputs = [torch.cat(pair, 1) for pair in zip(self.inputs, other.inputs, strict=True)]
        grads = [torch.cat(pair, 1) for pair in zip(self.grads, other.grads, strict=True)]
        return type(self)(inputs, grads)

    def layers(self, which: slice) -> Self:
        """Return the terms in some of the layers."""
        return type(self)(self.inputs[which], self.grads[which])

    def rank_one(self, layer: int = 0) -> RankOneTerms:
        """Return all parts of all terms in one layer."""
        return RankOneTerms(self.inputs[layer].flatten(0, 1), self.grads[layer].flatten(0, 1))

    def by_part(self) -> Self:
        """Return each part as a term of its own."""
        return self._each(lambda factor: factor.flatten(0, 1)[:, None])

    def total(self, weights: Tensor) -> list[Tensor]:
        """Return the weighted sum in each layer, of shape (inputs, outputs)."""
        return [(x * weights[:, None, None]).flatten(0, 1).T @ g.flatten(0, 1) for x, g in self]

    def products(self, matrices: Sequence[Tensor]) -> Tensor:
        """Return each term's inner product with an update, which has a matrix for each layer."""
        pairs = zip(self, matrices, strict=True)
        return torch.stack([((x @ m) * g).sum((1, 2)) for (x, g), m in pairs]).sum(0)

    def dot(self, other: Self) -> Tensor:
        """Return each term's inner product with the one in the same place."""
        pairs = zip(self, other, strict=True)
        by_layer = [((x @ y.mT) * (g @ h.mT)).sum((1, 2)) for (x, g), (y, h) in pairs]
        return torch.stack(by_layer).sum(0)

    def gram(self, other: Self) -> Tensor:
        """Return all inner products, shape (these, others)."""
        products = torch.zeros(len(self), len(other))
        for (x, g), (y, h) in zip(self, other, strict=True):
            if x.shape[1] == y.shape[1] == 1:
                products.addcmul_(x[:, 0] @ y[:, 0].T, g[:, 0] @ h[:, 0].T)
            else:
                products.addmm_((x.mT @ g).flatten(1), (y.mT @ h).flatten(1).T)
        return products

    def _each(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(list(map(change, self.inputs)), list(map(change, self.grads)))


def _joined(factors: Sequence[Tensor]) -> Tensor:
    parts = max(factor.shape[1] for factor in factors)
    missing = [(factor, parts - factor.shape[1]) for factor in factors]
    return torch.cat([pad(factor, (0, 0, 0, n)) if n else factor for factor, n in missing])
