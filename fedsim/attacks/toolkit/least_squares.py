"""Ridge regression of an update on a set of terms that grows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedsim.attacks.toolkit.terms import Terms

_JITTER = 1e-4  # the least ridge, of a term's energy: float32 cannot tell closer terms apart


class LeastSquares:
    """The weights with which some terms best add up to a target.

    With G the terms' Gram matrix plus the ridge, and G = L Lᵀ, it keeps L⁻¹. New terms only append
    rows to that, so adding a few is cheap, and yet all weights are fitted again. No tensor is
    changed in place, so a shallow copy of a fit is independent of it.

    Attributes:
        terms: The terms so far.
        target: A matrix for each of their layers.
        ridge: The variance of the noise over the square of a plausible weight.
        weights: One for each term.
        variances: Of those weights, if the noise has unit variance.
    """

    def __init__(self, terms: Terms, target: Sequence[Tensor], *, ridge: float = 0.0) -> None:
        self.terms, self.target, self.ridge = terms[:0], target, ridge
        self.weights = self.variances = torch.zeros(0)
        self._inverse: tuple[Tensor, ...] = ()  # its rows, in the blocks in which they came
        self.add(terms)

    def add(self, terms: Terms) -> None:
        """Add terms, and fit all weights again."""
        cross = terms.gram(self.terms)
        spanned = self._inverse_times(cross)
        factor = torch.linalg.cholesky(self._outside(terms.gram(terms), spanned))
        corner = torch.linalg.solve_triangular(factor, torch.eye(len(terms)), upper=False)
        rows = torch.cat([-corner @ self._times_inverse(spanned), corner], dim=1)
        with_residual = terms.products(self.target) - cross @ self.weights
        self.weights = pad(self.weights, (0, len(terms))) + (corner @ with_residual) @ rows
        self.variances = pad(self.variances, (0, len(terms))) + rows.square().sum(0)
        self.terms, self._inverse = Terms.join([self.terms, terms]), (*self._inverse, rows)

    def refit(self, target: Sequence[Tensor]) -> None:
        """Fit the same terms to another target, which needs no new factorization."""
        self.target, products = target, self.terms.products(target)
        self.weights = self._times_inverse(self._inverse_times(products[None]))[0]

    def residual(self, weights: Tensor | None = None) -> list[Tensor]:
        """Return the target less the terms, at their fitted weights or at others."""
        explained = self.terms.total(self.weights if weights is None else weights)
        return [whole - part for whole, part in zip(self.target, explained, strict=True)]

    def orthogonalized(self, gram: Tensor, cross: Tensor) -> Tensor:
        """Return the Gram matrix of what other terms have outside the span of the fitted ones.

        Args:
            gram: Their own inner products.
            cross: Those with the fitted terms, shape (others, fitted).
        """
        return self._outside(gram, self._inverse_times(cross))

    def _outside(self, gram: Tensor, spanned: Tensor) -> Tensor:
        outside = gram.addmm(spanned, spanned.T, alpha=-1)
        outside.diagonal().add_((_JITTER * gram.diagonal()).clamp(min=max(self.ridge, 1e-30)))
        return outside

    def _inverse_times(self, vectors: Tensor) -> Tensor:
        """Return L⁻¹ v for each row v."""
        parts = (vectors[:, : rows.shape[1]] @ rows.T for rows in self._inverse)
        return torch.cat([vectors[:, :0], *parts], dim=1)

    def _times_inverse(self, vectors: Tensor) -> Tensor:
        """Return v L⁻¹ for each row v."""
        product = torch.zeros_like(vectors)
        for rows in self._inverse:
            count, end = rows.shape
            product[:, :end] += vectors[:, end - count : end] @ rows
        return product
