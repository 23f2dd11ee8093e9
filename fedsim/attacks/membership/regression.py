"""Membership in a LoRA update, by ridge regression on all of the candidates' tokens at once.

An adapter is narrow, so the terms of different tokens overlap, and AdamW weighs a round's first
batch some 17 times more than its tenth. A projection would mistake the overlap with a heavy record
for a faint member. Regression lets each token's term take its own weight. The weights of a member's
tokens are all positive, while a record that only resembles one has some near zero.

The method is fedsim's own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim.attacks.base import Observation
from fedsim.attacks.toolkit.activations import by_length, record_terms
from fedsim.attacks.toolkit.layers import LayerUpdate, linear_updates
from fedsim.attacks.toolkit.least_squares import LeastSquares
from fedsim.attacks.toolkit.optimizers import undo_rescaling
from fedsim.attacks.toolkit.terms import Terms
from fedsim.attacks.toolkit.whitening import LayerWhitening, Whitening
from fedsim.core.errors import NotApplicable
from fedsim.models.model import Example, Model

# Tuned on one run of `configs/flowertune.yaml`.
_RIDGE = 0.2  # of a term's mean energy
_QUANTILE = 0.15  # of a record's weights: its least would be noise, and its median its template's
_SLOPE, _MIDPOINT = 6.0, 0.5  # from that weight, in standard deviations, to a log-likelihood ratio
_TERMS_AT_ONCE = 6000  # the cost of solving grows with their cube


@dataclass(frozen=True)
class _Design:
    """Some candidates' terms, and all that can be solved before an update arrives.

    Attributes:
        rows: The candidates' indices.
        lengths: How many terms each has.
        sizes: For each layer, the usual size of each entry of its gradient.
        whitening: The coordinates of `fit`.
        fit: The terms, with their Gram matrix factorized.
    """

    rows: list[int]
    lengths: list[int]
    sizes: list[Tensor]
    whitening: LayerWhitening
    fit: LeastSquares


def regression_log_ratios(observation: Observation) -> Tensor:
    """Return each candidate's log-likelihood ratio for being in a language model's LoRA update."""
    layers, candidates = _layers(observation), observation.candidates
    key = "regression", tuple(layer.layers for layer in layers)
    if key not in observation.memo:
        groups = _groups(candidates)
        observation.memo[key] = [_design(observation.model, layers, candidates, g) for g in groups]
    ratios = torch.zeros(len(candidates))
    for design in observation.memo[key]:
        ratios[design.rows] = _SLOPE * (_low_weights(design, layers, observation) - _MIDPOINT)
    return ratios


def _layers(observation: Observation) -> list[LayerUpdate]:
    """Return B's updates in the last third of the blocks, where a term is mostly one token's."""
    adapter = observation.model.adapter
    layers = [
        layer
        for layer in linear_updates(observation)
        if ".lora_B." in adapter.name(layer.layers[0].weight)
    ]
    if not layers:
        raise NotApplicable("LoRA's B matrices are frozen, or missing from the update")
    # A key's or a value's gradient comes from all the later tokens that look at it.
    shared = {
        module
        for block in (adapter.blocks if adapter.layers else ())
        for layer in block["attention_in"][1:]
        for module in layer.modules()
    }
    layers = [layer for layer in layers if layer.layers[0] not in shared] or layers
    return layers[: max(2, len(layers) * 2 // 5)]


def _groups(candidates: Sequence[Example]) -> Iterator[list[int]]:
    terms = sum(len(example.ids) - example.loss_from for example in candidates)
    count = min(-(-terms // _TERMS_AT_ONCE), len(candidates))
    return (list(range(start, len(candidates), count)) for start in range(count))


def _design(
    model: Model, layers: list[LayerUpdate], candidates: Sequence[Example], group: list[int]
) -> _Design:
    modules, rows, by_record = [layer.layers[0] for layer in layers], list[int](), []
    for places in by_length([candidates[row] for row in group]):
        rows += (batch := [group[place] for place in places])
        terms = record_terms(model, modules, [candidates[row] for row in batch])
        for place, example in enumerate(candidates[row] for row in batch):
            predicting = slice(max(example.loss_from - 1, 0), len(example.ids) - 1)
            by_record.append(terms[[place], predicting].by_part())
    raw = Terms.join(by_record)
    by_layer = [raw.rank_one(layer) for layer in range(len(layers))]
    whitening = LayerWhitening([Whitening.by_moments(terms) for terms in by_layer])
    white, sizes = whitening.terms(raw), [terms.entry_sizes() for terms in by_layer]
    ridge = _RIDGE * max(float(white.dot(white).mean()), 1e-30)
    fit = LeastSquares(white, whitening.matrices([layer.update for layer in layers]), ridge=ridge)
    return _Design(rows, list(map(len, by_record)), sizes, whitening, fit)


def _low_weights(design: _Design, layers: list[LayerUpdate], observation: Observation) -> Tensor:
    """Return a low quantile of each record's weights, in units of their noise."""
    updates, fit = [layer.update for layer in layers], design.fit
    gradients = undo_rescaling(updates, design.sizes, observation.hints) or updates
    fit.refit(design.whitening.matrices(gradients))
    # The leverage is the share of a term's true weight that the regression returns.
    shrunk, leverage = fit.weights, (1 - fit.ridge * fit.variances).clamp(min=1e-6)
    noise = 1.48 * (shrunk / leverage.sqrt()).abs().median()  # robust, as most weights are zero
    weights, trust = (
        pad_sequence(list(part.split(design.lengths)), batch_first=True)
        for part in (shrunk / leverage / noise, leverage)
    )
    weights, order = weights.sort(1)
    below = trust.gather(1, order).cumsum(1)
    return weights.gather(1, (below < _QUANTILE * below[:, -1:]).sum(1, keepdim=True))[:, 0]
