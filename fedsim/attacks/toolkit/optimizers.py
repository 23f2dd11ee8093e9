"""From an optimizer's steps back to the gradient.

SGD only scales the gradient. Adam divides each entry by its own size, so its update shows little
more than signs. There are three ways back, each for a different state of knowledge:

- `undo_adam_step` inverts a single step exactly, if the weights are small enough to show it.
- `undo_rescaling` multiplies each entry by its usual size, which is all that can be done at first.
- `working_response` improves on that once part of the gradient is known.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.attacks.base import Hints

_ADAM_EPSILON = 1e-8
_USUAL_DECAYS = 0.0, 0.01, 0.1  # Hugging Face's default, torch's, and that of many recipes
_NEARLY = 0.01  # most entries of a first step are this near to the learning rate
_SIGN_KURTOSIS = 2.0  # signs have 1, noise has 3, and gradients have far more
_NEWTON_STEPS = 12  # each at most triples 1 / σ
_FLATTEST = 2e-3  # the least mean slope of tanh. It rests on the few entries near zero


def looks_like_signs(update: Tensor) -> bool:
    """Whether the entries within most rows have about one size."""
    squares = (update / update.abs().max().clamp(min=1e-30)).square()
    return bool((squares.square().mean(1) / squares.mean(1).square()).nanmedian() < _SIGN_KURTOSIS)


def undo_rescaling(
    updates: Sequence[Tensor], sizes: Sequence[Tensor], hints: Hints
) -> list[Tensor] | None:
    """Multiply each entry by the usual size of its gradient. Return None after plain SGD.

    Without a hint the update tells, since under SGD an entry grows with its usual gradient.
    """
    covariance = variance = 0.0
    for pair in zip(updates, sizes, strict=True):
        update, usual = (matrix.norm(dim=0).clamp(min=1e-30).log() for matrix in pair)
        moments = torch.stack([update, usual]).cov()
        covariance, variance = covariance + float(moments[0, 1]), variance + float(moments[1, 1])
    # The slope is near 0 under Adam. Under SGD it is 0.4 to 1, as `sizes` come from other text.
    rescaled = hints.optimizer != "sgd" if hints.optimizer else covariance < variance / 4
    return [u * size for u, size in zip(updates, sizes, strict=True)] if rescaled else None


def working_response(update: Tensor, estimate: Tensor, sizes: Tensor) -> Tensor:
    """Return a stand-in for the gradient whose signs `update` shows, on the scale of `estimate`.

    Given an estimate ĝ that is off by about σ, the step's expected value is tanh(ĝ / σ). An entry
    that differs from that says which way ĝ is off. This is logistic regression, and the result
    is the target of one step of Fisher scoring. Its noise shrinks as ĝ improves.

    Args:
        update: One matrix of Adam's update.
        estimate: ĝ, which may be zero.
        sizes: The usual size of each entry of the gradient, up to one factor.
    """
    signs = (update / update.abs().amax(1).median()).clamp(-1, 1)
    sizes = sizes + 1e-3 * sizes.median()
    if not estimate.any():
        return signs * sizes / sizes.mean()
    scaled = estimate / sizes
    gain = 0.5 / float(scaled.std())
    for _ in range(_NEWTON_STEPS):
        mean = (gain * scaled).tanh()
        step = ((signs - mean) * scaled).sum() / ((1 - mean**2) * scaled**2).sum()
        gain *= 1 + min(max(float(step) / gain, -0.5), 2)
    mean = (gain * scaled).tanh()
    slope = (1 - mean**2).mean().clamp(min=_FLATTEST)
    return estimate + (signs - mean) * sizes / (gain * slope)


def undo_adam_step(
    updates: Sequence[Tensor], weights: Sequence[Tensor], hints: Hints
) -> list[Tensor] | None:
    """Return the negative gradients, if the updates are one step of a new Adam or AdamW.

    That step is −lr g / (|g| + ε), less any decay. It falls short of lr by the share ε / |g|, and
    while the weights are about as small as the step, float32 keeps that share to a few percent.
    """
    step, weight = (torch.cat([m.flatten() for m in part]).double() for part in (updates, weights))
    usual = step.abs().median()
    off = (step.abs() - usual).abs()
    if not usual or off.median() > _NEARLY * usual:
        return None
    # Decay also moves each entry by a share of its weight, which shows among the largest steps.
    if weight.any():
        decays = [hints.weight_decay] if hints.weight_decay is not None else _USUAL_DECAYS
        step = min((step + usual * decay * weight for decay in decays), key=_spread_of_largest)
    rounding = torch.finfo(torch.float32).eps * (usual + weight.abs() / 2)
    shortfall = _learning_rate(step.abs(), float(rounding.max()), hints.lr) - step.abs()
    gradient = (_ADAM_EPSILON * step / shortfall.clamp(min=rounding)).float()
    parts = gradient.split([matrix.numel() for matrix in updates])
    return [part.view(matrix.shape) for part, matrix in zip(parts, updates, strict=True)]


def _spread_of_largest(step: Tensor) -> float:
    largest = step.abs().topk(len(step) // 10).values
    return float(largest[len(largest) // 100] - largest[-1])


def _learning_rate(sizes: Tensor, rounding: float, hint: float | None) -> float:
    """Return the rate that the largest steps fall just short of: a round number, if one fits."""
    largest = sizes.topk(2 + len(sizes) // 5000).values
    top, spread = float(largest[0]), float(largest[0] - largest[-1])
    for rate in (hint or 0, float(f"{top:.2e}")):
        if top - 2 * rounding <= rate <= top + 10 * (spread + rounding):
            return rate
    return top + spread
