"""Updates that were pruned or quantized, so that each entry is known only to lie in a range."""

from typing import NamedTuple

import torch
from torch import Tensor

_MOSTLY = 0.3  # the share of zeros that no dense gradient has
_FAR_ABOVE_ROUNDING = 1e3  # as a ratio of variances
_MOST_LEVELS = 256


class Ranges(NamedTuple):
    """The least and the most that each entry can have been."""

    low: Tensor
    high: Tensor


def is_pruned(update: Tensor, rounding: Tensor) -> bool:
    """Whether many entries are zero, and not just because float32 lost them."""
    sizes = update[update != 0].abs()
    if not 0 < len(sizes) < (1 - _MOSTLY) * update.numel():
        return False
    return bool(sizes.min().square() > _FAR_ABOVE_ROUNDING * rounding.mean())


def ranges(update: Tensor, rounding: Tensor) -> Ranges | None:
    """Return what top-k pruning or quantization leaves open, or None if neither was used."""
    sizes = update[update != 0].abs()
    if not len(sizes) or sizes.min().square() <= _FAR_ABOVE_ROUNDING * rounding.mean():
        return None
    least, most = sizes.min(), sizes.max()
    if least == most and len(sizes) > (1 - _MOSTLY) * update.numel():  # only signs
        far = torch.full_like(update, torch.inf)
        return Ranges(update.clamp(max=0).where(update >= 0, -far), far.where(update > 0, 0))
    if most < _MOST_LEVELS * least and len(sizes[: 16 * _MOST_LEVELS].unique()) <= _MOST_LEVELS:
        return Ranges(update - least / 2, update + least / 2)
    if len(sizes) < (1 - _MOSTLY) * update.numel():
        return Ranges(update.where(update != 0, -least), update.where(update != 0, least))
    return None
