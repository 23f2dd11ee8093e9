"""The tokens of a batch, from the rows of the embedding's update (Melis et al., 2019)."""

import torch
from scipy.stats import chi2, norm
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.subspace import rounding_variance
from fedsim.guess import Guess

_FALSE_ALARMS = 0.01  # the chance that pure noise gives any token at all
_ROWS_PER_WIDTH = 16  # the largest rows set the covariance; the rest cost time and add little


class EmbeddingTokens(Attack):
    """Read which tokens were used from the embedding's update, tied to the head or not."""

    def run(self, observation: Observation) -> Guess:
        model = observation.model
        weight = model.parameter(model.adapter.embedding)
        update = observation.require(model.adapter.embedding, part="the token embedding")
        update = _without_weight_decay(update, weight)
        rounding = rounding_variance(weight, update).mean(1)
        used = _pulled_rows(update, rounding) if model.tied else _changed_rows(update, rounding)
        return Guess(tokens=tuple(used.nonzero().flatten().tolist()))


def _without_weight_decay(update: Tensor, weight: Tensor) -> Tensor:
    """Remove the shrinkage that weight decay applies to every row alike, if there is any."""
    decay = ((update * weight).sum(1) / weight.square().sum(1)).nanmedian()
    cleaned = update - decay * weight
    return cleaned if cleaned.norm(dim=1).median() < update.norm(dim=1).median() / 2 else update


def _changed_rows(update: Tensor, rounding: Tensor) -> Tensor:
    """Mark the rows of an untied embedding that moved by more than noise."""
    rows, width = update.shape
    energy = update.double().square().mean(1)
    if (energy == 0).float().mean() > 0.01:  # no noise: unused rows stay exactly as they were
        return energy > 0
    unusual = chi2.isf(_FALSE_ALARMS / rows, width) / chi2.median(width)
    return (energy > unusual * energy.median()) & (energy > 100 * rounding)


def _pulled_rows(update: Tensor, rounding: Tensor) -> Tensor:
    """Mark the used rows of a tied embedding, where the head changes every row.

    The head pushes each unused token away from the hidden states, and those states share a
    direction. So a row that moved the other way was predicted less often than it came, and is
    certainly used. That misses common words, which the model expects. They stand out in another
    way: their input gradients point where no other row does, which gives them high leverage.
    """
    rows, width = update.shape
    size = update.norm(dim=1, keepdim=True)
    if not size.any():
        return torch.zeros(rows, dtype=torch.bool)
    # Level the large rows, without magnifying the small ones, which are mostly rounding.
    scale = size.hypot(size.quantile(0.99).clamp(min=size.max() * 1e-6))
    large = size.flatten().argsort(descending=True)[: _ROWS_PER_WIDTH * width]
    level = (update[large] / scale[large]).double()
    energies, directions = torch.linalg.eigh(level.T @ level)

    # The weakest directions hold only noise, such as DP-SGD's.
    noise = (update @ directions[:, : width // 16].float()).square().mean(1).median()
    shrinkage = max(1 - (width / len(large)) ** 0.5, 0.1) ** 2  # from picking the weakest
    noise = torch.maximum(noise / shrinkage, 2 * rounding)
    away = torch.nn.functional.normalize(level.mean(0), dim=0).float()
    pulled = -(update @ away) > norm.isf(_FALSE_ALARMS / rows) * noise.sqrt()
    if not pulled.any():
        return pulled

    whiten = directions / energies.clamp(min=energies[-1] * 1e-12).sqrt()
    leverage = torch.zeros(rows)
    leverage[large] = (level @ whiten).square().sum(1).float()
    typical = torch.maximum(leverage[pulled].median(), 2 * leverage[large].median())
    return pulled | (leverage >= typical)
