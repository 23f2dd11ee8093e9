"""The tokens of a batch, from the rows of the embedding's update.

A token's row has a gradient only if the token was in the batch.

Melis, Song, De Cristofaro and Shmatikov, "Exploiting Unintended Feature Leakage in Collaborative
Learning", IEEE S&P 2019, https://arxiv.org/abs/1805.04049. When the embedding is tied to the head,
every row changes. Telling the used rows apart then, by their direction and their leverage, is
fedsim's own method.
"""

from typing import NamedTuple

import torch
from scipy.stats import chi2, norm
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.toolkit.optimizers import looks_like_signs
from fedsim.attacks.toolkit.subspace import is_pruned, rounding_variance
from fedsim.core.results import Guess
from fedsim.models.model import Example, Model

_FALSE_ALARMS = 0.01  # the chance that pure noise gives any token at all
_THINNED = 0.7  # of the share of targets at the top of the ranking
_TIED = 1e-4  # float32 leaves leverages this far apart
_CLIFF = 1.5  # the slope of log size on log rank; Zipf's law gives used rows one of about 1
_SHEER = 4.0  # a few surviving rows may all be used, so they need this slope to be split
_FEW_ROWS = 500
_CLIFF_WIDTH = 1.2  # the ratio of ranks over which that slope is taken
_CLIFF_RANKS = (4, 4096)  # earlier ranks are too few to judge, and later ones are the faint tail
_GAUSSIAN = 2.5  # noise has a kurtosis of 3, and AdamW's steps of equal size have one near 1
_EVEN = 0.95  # a quartile over the median, among rows of noise
_NEARLY_EVEN = 0.9  # the same, if a good part of the rows are used ones
_FEWEST_FOR_NOISE = 64  # fewer used rows can be that even by chance
_ROWS_PER_WIDTH = 16  # the largest rows set the covariance; the rest cost time and add little
_FULL_STEP = 0.7  # of the largest row. A used row's gradient is far above Adam's ε throughout
_UNUSED_COSINE = 0.4  # the least median, among unused rows, at which the used ones stand apart
_USED_COSINE = 0.16  # of that median
_EXPECTED_TOKENS = 128


class EmbeddingTokens(Attack):
    """Read which tokens were used from the embedding's update, tied to the head or not."""

    follows_device = True

    def run(self, observation: Observation) -> Guess:
        return Guess(tokens=tuple(embedding_rows(observation).used.nonzero().flatten().tolist()))


class TokenMasks(NamedTuple):
    """What the embedding's rows show, each of shape (vocabulary,).

    Attributes:
        used: The best guess at the batch's tokens.
        possible: A generous one, for attacks that can rule tokens out but not add them.
        predicted: Tokens that were certainly a label. Only a tied embedding shows any.
    """

    used: Tensor
    possible: Tensor
    predicted: Tensor


def embedding_rows(observation: Observation) -> TokenMasks:
    """Read the rows, or raise `NotApplicable` if they are frozen."""
    model = observation.model
    weight = model.parameter(model.adapter.embedding)
    update = observation.require(model.adapter.embedding, part="the token embedding")
    moved = torch.linalg.vector_norm(update, torch.inf, dim=1) > 0
    if not model.tied and moved.float().mean() < 0.5:  # no decay or noise, and much less to do
        rounding = torch.zeros(len(update))
        rounding[moved] = rounding_variance(weight[moved], update[moved]).mean(1)
        return TokenMasks(
            _without_noise_rows(update, moved, rounding), moved, torch.zeros_like(moved)
        )
    update = without_weight_decay(update, weight)
    rounding = rounding_variance(weight, update).mean(1)
    if model.tied:
        return _rows_of_signs(model, update) or head_rows(update, rounding)
    changed = changed_rows(update, rounding)
    used = _without_noise_rows(update, changed, rounding)
    return TokenMasks(used, changed, torch.zeros_like(changed))


def without_weight_decay(update: Tensor, weight: Tensor) -> Tensor:
    """Remove the shrinkage that weight decay applies to every row alike, if there is any."""
    decay = ((update * weight).sum(1) / weight.square().sum(1)).nanmedian()
    cleaned = update - decay * weight
    return cleaned if cleaned.norm(dim=1).median() < update.norm(dim=1).median() / 2 else update


def changed_rows(update: Tensor, rounding: Tensor) -> Tensor:
    """Mark the rows of an untied embedding that moved by more than noise."""
    rows, width = update.shape
    energy = update.double().square().mean(1)
    if (energy == 0).float().mean() > 0.01:  # no noise: unused rows stay exactly as they were
        return energy > 0
    unusual = chi2.isf(_FALSE_ALARMS / rows, width) / chi2.median(width)
    return (energy > unusual * energy.median()) & (energy > 100 * rounding)


def _without_noise_rows(update: Tensor, changed: Tensor, rounding: Tensor) -> Tensor:
    """Drop the changed rows that hold only noise, which a defense added to some rows alone."""
    rows = update[changed].double()
    if len(rows) < _FEWEST_FOR_NOISE:
        return changed
    sizes = rows.norm(dim=1)
    smaller_half = rows[sizes <= sizes.median()]
    kurtosis = (smaller_half.pow(4).mean(1) / smaller_half.square().mean(1).square()).median()
    if sizes.quantile(0.25) <= _NEARLY_EVEN * sizes.median() or kurtosis < _GAUSSIAN:
        return changed
    above_noise = changed.clone()
    above_noise[changed] = changed_rows(update[changed], rounding[changed])
    return above_noise if above_noise.any() else changed


def head_rows(update: Tensor, rounding: Tensor) -> TokenMasks:
    """Mark the used rows of a tied embedding, where the head changes every row.

    The head pushes each unused token away from the hidden states, and those states share a
    direction. So a row that moved the other way was predicted less often than it came, and is
    certainly used. That misses common words, which the model expects. They stand out in another
    way: their input gradients point where no other row does, which gives them high leverage.
    """
    rows, size = len(update), update.norm(dim=1, keepdim=True)
    if not size.any():
        return TokenMasks(*[torch.zeros(rows, dtype=torch.bool)] * 3)
    if is_pruned(update, rounding):
        return _surviving_rows(size.flatten())
    found = _rows_by_leverage(update, size, rounding)
    # Noise hides a row's direction before its size. It also evens out the unused rows, apart from
    # the direction that they share.
    if size.quantile(0.25) <= _EVEN * size.median():
        return found
    shared = torch.nn.functional.normalize((update / size.clamp(min=1e-30)).mean(0), dim=0)
    above_noise = changed_rows(update - (update @ shared)[:, None] * shared, rounding)
    if above_noise.any():
        largest = size.flatten().topk(min(_generous(int(above_noise.sum())), rows)).indices
        used = above_noise | found.predicted
        return TokenMasks(used, used.index_fill(0, largest, True), found.predicted)
    return found


def _rows_of_signs(model: Model, update: Tensor) -> TokenMasks | None:
    """Mark the used rows of a tied embedding after Adam, which gives most rows one size.

    Unused rows still share a direction. So do the rows of common words that came less often than
    the model expected, so all that it expects most are possible.
    """
    size = update.norm(dim=1)
    full = size > _FULL_STEP * size.max()
    if 4 * full.sum() < len(update) or not looks_like_signs(update[full]):
        return None
    cosine = torch.cosine_similarity(update, update[full].mean(0, keepdim=True)).where(full, 1)
    usual = cosine[full].median()
    if usual < _UNUSED_COSINE or not (used := cosine < _USED_COSINE * usual).any():
        return None
    tokens = used.nonzero().flatten()
    possible = used.index_fill(0, cosine.argsort()[: 2 * len(tokens) + 32], True)
    if model.task == "causal_lm":
        generator = torch.Generator(tokens.device).manual_seed(0)
        jumbles = tokens[torch.randint(len(tokens), (16, 8), generator=generator)]
        logits, _ = model.predict([Example(tuple(ids)) for ids in jumbles.tolist()])
        expected = logits.softmax(2).mean((0, 1)).topk(min(_EXPECTED_TOKENS, len(update)))
        possible[expected.indices] = True
    return TokenMasks(used, possible, cosine < -_USED_COSINE * usual)


def _rows_by_leverage(update: Tensor, size: Tensor, rounding: Tensor) -> TokenMasks:
    rows, width = update.shape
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
    is_target = -(update @ away) > norm.isf(_FALSE_ALARMS / rows) * noise.sqrt()
    if not is_target.any():
        return TokenMasks(is_target, is_target, is_target)

    whiten = directions / energies.clamp(min=energies[-1] * 1e-12).sqrt()
    leverage = ((update @ whiten.float()) / scale).square().sum(1)
    # An unused token is never a target. So down the ranking, the used end where targets thin out.
    ranking = leverage.argsort(descending=True)
    share = is_target[ranking[: int(is_target.sum())]].float().mean()
    end = int((is_target[ranking].float() - _THINNED * share).cumsum(0).argmax()) + 1
    # In a small batch all used rows have leverage 1, and only rounding orders them.
    end = int((leverage >= leverage[ranking[end - 1]] * (1 - _TIED)).sum())
    used, possible = is_target.clone(), is_target.clone()
    used[ranking[:end]] = True
    possible[ranking[: _generous(end)]] = True
    return TokenMasks(used, possible, is_target)


def _surviving_rows(sizes: Tensor) -> TokenMasks:
    """Pruning spares the used rows most. Sorted by size, they end where the sizes fall steeply."""
    ranking = sizes.argsort(descending=True)[: int((sizes > 0).sum())]
    end, logs = len(ranking), sizes[ranking].log()
    first, last = _CLIFF_RANKS[0], min(_CLIFF_RANKS[1], end // 3)
    if first < last:
        tops = torch.arange(first, last)
        feet = (tops * _CLIFF_WIDTH).ceil().long()
        # Two more ranks in the width keep a chance gap near the top from winning.
        slopes = (logs[tops - 1] - logs[feet - 1]) / ((feet + 2) / tops).log()
        most = 2 * end > len(sizes)  # which no batch uses, so any slope is a better guess
        if most or slopes.max() > (_SHEER if end < _FEW_ROWS else _CLIFF):
            top, foot = int(tops[slopes.argmax()]), int(feet[slopes.argmax()])
            end = top + int(logs[top - 1 : foot].diff().argmin())
    used, possible, predicted = torch.zeros(3, len(sizes), dtype=torch.bool)
    used[ranking[:end]] = True
    possible[ranking[: _generous(end)]] = True
    return TokenMasks(used, possible, predicted)


def _generous(count: int) -> int:
    """How far down a ranking nearly all used tokens are, if `count` seem to be used."""
    return int(1.35 * count) + 32
