"""Telling an update that was pruned or coarsely quantized from one that was not."""

from torch import Tensor

_MANY = 0.3  # a share of zeros that no dense gradient has
_FAR_ABOVE_ROUNDING = 1e3  # as a ratio of variances


def is_pruned(update: Tensor, rounding: Tensor) -> bool:
    """Whether many entries are zero, and not just because float32 lost them."""
    if not 0 < update.count_nonzero() < (1 - _MANY) * update.numel():
        return False
    return bool(update[update != 0].square().min() > _FAR_ABOVE_ROUNDING * rounding.mean())
