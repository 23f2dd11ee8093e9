"""The candidates' own gradients in a few layers, on their principal axes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.attacks.toolkit.activations import by_length, record_terms
from fedsim.attacks.toolkit.layers import LayerUpdate
from fedsim.attacks.toolkit.terms import RankOneTerms
from fedsim.attacks.toolkit.whitening import Whitening
from fedsim.models.model import Example, Model

_SAMPLE = 8192  # tokens that set the axes


class Rotated(NamedTuple):
    """One layer's terms, on their principal axes.

    Attributes:
        axes: Those axes.
        batches: The terms, of shape (candidates, tokens, width), as `by_length` groups them.
        total: Their sum, shape (inputs, outputs).
    """

    axes: Whitening
    batches: list[RankOneTerms]
    total: Tensor


def candidate_terms(
    model: Model, layers: Sequence[LayerUpdate], candidates: Sequence[Example]
) -> list[Rotated]:
    """Return the terms in each layer, from one forward and one partial backward pass."""
    found: list[list[RankOneTerms]] = [[] for _ in layers]
    for rows in by_length(candidates):
        batch = _side_by_side(model, layers, [candidates[row] for row in rows])
        for batches, terms in zip(found, batch, strict=True):
            batches.append(terms)
    return [_rotated(batches) for batches in found]


def _side_by_side(
    model: Model, layers: Sequence[LayerUpdate], batch: list[Example]
) -> Iterator[RankOneTerms]:
    """Yield each layer's terms. Modules that read one input have their outputs joined."""
    by_module = iter(record_terms(model, [m for layer in layers for m in layer.layers], batch))
    for layer in layers:
        inputs, grads = zip(*(next(by_module) for _ in layer.layers), strict=True)
        yield RankOneTerms(inputs[0], torch.cat(grads, dim=2))


def _rotated(batches: list[RankOneTerms]) -> Rotated:
    tokens = sum(terms.activations.shape[:2].numel() for terms in batches)
    some = batches[:: max(1, tokens // _SAMPLE)]
    inputs, grads = (torch.cat([part.flatten(0, 1) for part in parts]) for parts in zip(*some))  # noqa: B905
    real = grads.any(1)  # padding has no gradient
    axes = Whitening.like(RankOneTerms(inputs[real], grads[real]))
    total = torch.zeros(len(axes.activations), len(axes.output_grads))
    for index, terms in enumerate(batches):  # in place, as the terms can fill a gigabyte
        batches[index] = terms = axes.terms(terms)
        total.addmm_(terms.activations.flatten(0, 1).T, terms.output_grads.flatten(0, 1))
    return Rotated(axes, batches, total)
