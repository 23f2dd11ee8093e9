"""Coordinates in which narrow layers' terms interfere least, from the update alone.

The update is a sum of many terms, so its own rows and columns show the directions that those share.
A few tokens have very large gradients in each attention head, and they differ from head to head.
Whitening each head with its own covariance keeps those tokens from dominating the inner products.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.dictionary import Push
from fedsim.attacks.toolkit.terms import Terms
from fedsim.attacks.toolkit.whitening import inverse_root


class _Maps(NamedTuple):
    """One layer's whitening, with each head in front.

    Attributes:
        left: For the inputs.
        right: For the output gradients.
        visible: The share of a term that still shows in a matrix to which the maps were fitted.
            As in a regression, it is 1 − h for rows of leverage h.
    """

    left: Tensor
    right: Tensor
    visible: Tensor


class HeadWhitening:
    """Cuts each layer's outputs into heads, and whitens both sides of each.

    A whitened update is one tensor of shape (heads of all layers, rank, head width), in which the
    entries have about unit variance.
    """

    def __init__(
        self, update: Sequence[Tensor], sample: Sequence[Tensor], width: int, shares: presets.Shares
    ) -> None:
        """Fit to an update, steadied by a sample of like gradients.

        Args:
            update: A matrix of shape (rank, outputs) for each layer.
            sample: A stack of such matrices for each layer.
            width: The outputs of a head.
            shares: How much the sample counts.
        """
        self._width, self._outputs = width, [matrix.shape[1] for matrix in update]
        self._wide_inputs = len(update[0]) > self._outputs[0]
        pairs = zip(self._oriented(update), self._oriented(sample), strict=True)
        self._maps = [_maps(self._by_head(one), self._by_head(like), shares) for one, like in pairs]
        self._heads = [len(maps.left) for maps in self._maps]

    def update(self, raw: Sequence[Tensor]) -> Tensor:
        """Whiten an update, or several that stand in front of each other."""
        pairs = zip(self._maps, map(self._by_head, self._oriented(raw)), strict=True)
        return torch.cat([left.mT @ heads @ right for (left, right, _), heads in pairs], -3)

    def terms(self, raw: Terms) -> Terms:
        """Whiten terms. Both factors get a dimension for the heads, before that of the parts."""
        inputs, grads = [], []
        raw = Terms(raw.grads, raw.inputs) if self._wide_inputs else raw
        for (left, right, visible), (x, g) in zip(self._maps, raw, strict=True):
            inputs.append(torch.einsum("npr,hrs->nhps", x, left * visible))
            grads.append(torch.einsum("nhpv,hvw->nhpw", self._by_head(g), right))
        return Terms(inputs, grads)

    def compare(self, white: Terms, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Return whitened terms' products with a residual, and their energies, as (terms, heads).

        `residuals` are stacked, and each is for an equal run of the terms.
        """
        products, energies = [], []
        for (x, g), residual in zip(white, residuals.split(self._heads, 1), strict=True):
            rows = (len(residual), -1)
            along = torch.einsum("nkhpr,nhrw->nkhpw", x.unflatten(0, rows), residual)
            products.append((along.flatten(0, 1) * g).sum((2, 3)))
            if x.shape[2] == 1:
                energies.append((x.square().sum(3) * g.square().sum(3))[..., 0])
            else:
                energies.append(((x @ x.mT) * (g @ g.mT)).sum((2, 3)))
        return torch.cat(products, 1), torch.cat(energies, 1)

    def subtract(self, residuals: Tensor, white: Terms, weights: Tensor) -> None:
        """Take a whitened term from each stacked residual in place, with a weight for each head."""
        by_layer = (part.split(self._heads, 1) for part in (residuals, weights))
        for (x, g), residual, weight in zip(white, *by_layer, strict=True):
            residual -= (x * weight[..., None, None]).mT @ g

    def total(self, white: Terms, weights: Tensor) -> Tensor:
        """Return the sum of whitened terms, with a weight for each term and head."""
        pairs = zip(white, weights.split(self._heads, 1), strict=True)
        return torch.cat([torch.einsum("nh,nhpr,nhpw->hrw", w, x, g) for (x, g), w in pairs])

    def push(self, residuals: Tensor) -> Push:
        """Return the directions in which a raw term's product is the whitened one's with these."""
        layers = zip(self._maps, residuals.split(self._heads, 1), self._outputs, strict=True)
        return [partial(self._move, maps, residual, outputs) for maps, residual, outputs in layers]

    def _move(self, maps: _Maps, residuals: Tensor, outputs: int, inputs: Tensor) -> Tensor:
        left = maps.left * maps.visible
        if self._wide_inputs:
            white = torch.einsum("nhpv,hvw->nhpw", self._by_head(inputs), maps.right)
            return torch.einsum("nhps,hrs->npr", white @ residuals.mT, left)
        white = torch.einsum("npr,hrs->nhps", inputs, left) @ residuals
        return torch.einsum("nhpw,hvw->nphv", white, maps.right).flatten(2)[..., :outputs]

    def _oriented(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        """Put the rank first. LoRA's A has it on the other side from B."""
        return [matrix.mT for matrix in matrices] if self._wide_inputs else matrices

    def _by_head(self, rows: Tensor) -> Tensor:
        """From (..., rows, outputs) to (..., heads, rows, head width). Zeros fill the last head."""
        if missing := -rows.shape[-1] % self._width:
            rows = pad(rows, (0, missing))
        return rows.unflatten(-1, (-1, self._width)).transpose(-2, -3)


def _maps(update: Tensor, sample: Tensor, shares: presets.Shares) -> _Maps:
    """Fit to an update of shape (heads, rank, head width), and to a stack of like matrices."""
    size = update.abs().max().clamp(min=1e-30)
    update, sample, (_, rank, width) = update / size, sample / sample.abs().max(), update.shape
    # The sample is scaled to the update's size, in coordinates where no one input dominates.
    white = _shared_inputs(_moments(sample.mT).mean(0)).T
    sample = sample * ((white @ update).square().mean() / (white @ sample).square().mean()).sqrt()

    def input_moments(right: Tensor) -> Tensor:
        ours, theirs = _moments((update @ right).mT), _moments((sample @ right).mT).mean(0)
        return ours.lerp(theirs, shares.inputs)

    ours = _moments(_shared_inputs(input_moments(torch.eye(width))).T @ update)
    theirs = _moments(_shared_inputs(_moments(sample.mT).mean(0)).T @ sample).mean(0)
    # A head has fewer rows than columns, so its covariance is shrunk toward the diagonal.
    variances = (moments := ours.lerp(theirs, shares.outputs)).diagonal(dim1=1, dim2=2)
    floor = presets.OUTPUT_SHRINKAGE * variances + 1e-4 * variances.mean(1, keepdim=True)
    right = inverse_root(moments + floor.diag_embed(), 0)
    leverage = (1 - shares.outputs) * (ours @ right * right).sum((1, 2), keepdim=True) / rank

    # Fitted too closely, a head's own inputs would cancel the terms that are sought.
    shared = _shared_inputs(moments := input_moments(right))
    moments = shared.T @ moments @ shared
    even = torch.eye(rank) * moments.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    left = shared @ inverse_root(moments.lerp(even, min(1, rank / width)), 0)
    left = left / (left.mT @ update @ right).square().mean().sqrt().clamp(min=1e-30)
    return _Maps(left / size, right, presets.VISIBLE * (1 - leverage))


def _shared_inputs(moments: Tensor) -> Tensor:
    """Return one map for the inputs of all heads, given each one's moments."""
    return inverse_root(moments.mean(0), presets.INPUT_FLOOR)


def _moments(rows: Tensor) -> Tensor:
    return rows.mT @ rows / rows.shape[-2]
