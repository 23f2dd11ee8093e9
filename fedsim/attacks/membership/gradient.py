"""Matching each candidate's gradient against the whitened update, token by token.

An update is a sum of one term for each token, all with about the same weight. After whitening, the
terms are nearly orthogonal, so projecting the update on a candidate's term gives that weight or 0,
plus unit noise. A member shows all of its terms. A record that only resembles one shows some.

The method is fedsim's own. It is a matched filter, with a likelihood-ratio test on its output.
A language model's LoRA update is too narrow for that, and goes to `regression.py`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.membership.candidate_terms import Rotated, candidate_terms
from fedsim.attacks.membership.evidence import evidence
from fedsim.attacks.membership.regression import regression_log_ratios
from fedsim.attacks.toolkit.activations import by_length
from fedsim.attacks.toolkit.layers import LayerUpdate, layer_update, linear_updates, moved_along
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess
from fedsim.models.families.base import Role
from fedsim.models.lora import has_lora

_ROLES: tuple[Role, ...] = ("mlp_out", "attention_out", "mlp_in", "attention_in")
_SHARED = 0.3  # the chance that a non-member's term shows anyway, through another record
_DRIFT = 0.15  # how far a weight strays with dropout or several steps
_FAINT = 5.0  # standard deviations


class _Match(NamedTuple):
    """Inner products after whitening, each of shape (candidates, tokens).

    Attributes:
        update: Of a token's term with the update.
        itself: With itself.
        record: With its whole record's gradient.
        everyone: With the sum of all candidates' gradients.
    """

    update: Tensor
    itself: Tensor
    record: Tensor
    everyone: Tensor


class MembershipUpdate(Attack):
    """Test whether a candidate's gradient is part of the update, in a batch of any size."""

    follows_device = True
    tests_membership = True

    values: PositiveInt = 1_000_000
    """Layers are added until they hold this many values. More cost time, and help under noise."""

    def run(self, observation: Observation) -> Guess:
        if has_lora(observation.model.network) and observation.model.task == "causal_lm":
            return Guess(evidence=evidence(regression_log_ratios(observation)))
        layers, candidates = list(self._layers(observation)), observation.candidates
        if not layers:
            raise NotApplicable("no block's linear layer is trained")
        if not all(layer.update.any() for layer in layers):
            return Guess(evidence=(0.0,) * len(candidates))
        if (observation.hints.local_steps or 1) > 1:
            # The gradients were taken all along the way, and fit best near its middle.
            halfway = moved_along(observation.model, observation.update, 0.5)
            observation = replace(observation, model=halfway, memo={})
            layers = list(self._layers(observation))
        key = "candidate terms", tuple(layer.layers for layer in layers)
        if key not in observation.memo:
            observation.memo[key] = candidate_terms(observation.model, layers, candidates)

        products = torch.zeros(4, len(candidates), max(len(c.ids) for c in candidates)).double()
        for layer, terms in zip(layers, observation.memo[key], strict=True):
            for rows, found in zip(by_length(candidates), _match(layer, terms), strict=True):
                products[:, rows, : found.shape[2]] += found
        return Guess(evidence=evidence(_log_ratios(_Match(*products))))

    def _layers(self, observation: Observation) -> Iterator[LayerUpdate]:
        values = 0
        for layer in _cheapest_first(observation):
            if values >= self.values:
                return
            values += layer.update.numel()
            yield layer


def _cheapest_first(observation: Observation) -> Iterable[LayerUpdate]:
    model = observation.model
    # The last block is the cheapest, but in a classifier only one token reaches it.
    step = -1 if model.task == "causal_lm" else 1
    if not model.adapter.layers:
        return list(linear_updates(observation))[::-step]
    blocks = range(len(model.adapter.blocks))[::step]
    return filter(None, (layer_update(observation, b, role) for role in _ROLES for b in blocks))


def _match(layer: LayerUpdate, terms: Rotated) -> Iterator[Tensor]:
    """Yield a stacked `_Match` for each batch of terms."""
    whitening = terms.axes.scaled_to_unit_variance(layer.update)
    rows, columns = (axes.norm(dim=0) for axes in (whitening.activations, whitening.output_grads))
    both = torch.cat([whitening.matrix(layer.update), rows[:, None] * terms.total * columns], dim=1)
    for batch in terms.batches:
        inputs, grads = batch.activations * rows, batch.output_grads * columns
        update, everyone = ((half * grads).sum(2) for half in (inputs @ both).chunk(2, dim=2))
        overlaps = (inputs @ inputs.mT).double() * (grads @ grads.mT)
        yield torch.stack([update, overlaps.diagonal(dim1=1, dim2=2), overlaps.sum(2), everyone])


def _log_ratios(match: _Match) -> Tensor:
    """Return each candidate's log-likelihood ratio for being in the batch."""
    energy, answer = match.itself, match.update
    real = energy > 0
    # Every candidate is somewhat like any batch. That bias matters where a term is faint.
    likeness = match.everyone - match.record
    fit = (answer * likeness / energy)[real].sum() / (likeness.square() / energy)[real].sum()
    snr = _weight(answer, match) * energy[real].median().sqrt() / _FAINT
    answer = answer - fit.nan_to_num(0.0) / (1 + snr**2) * likeness

    weight = _weight(answer, match)
    shown = (weight * answer - weight**2 * energy / 2) / (1 + (_DRIFT * weight) ** 2 * energy)
    shared = torch.full_like(shown, math.log(_SHARED))
    return -torch.logaddexp(shared, math.log(1 - _SHARED) - shown).sum(1)


def _weight(answer: Tensor, match: _Match) -> Tensor:
    """Estimate a term's weight from the candidate that fits second best: the best may be luck."""
    fits = (answer.sum(1) / match.record.sum(1)).nan_to_num(0.0)
    return fits.topk(min(2, len(fits))).values[-1].clamp(min=0)
