"""The sum of per-example gradients, each clipped."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from fedsim.core.errors import describe
from fedsim.core.seeds import derive_seed
from fedsim.models.model import Example, Model
from fedsim.models.per_sample_gradients import PerSampleGradients, per_sample_gradients

_log = logging.getLogger("fedsim")
EXAMPLES_AT_ONCE, _FEATURES_AT_ONCE = 32, 4096
_OVERFLOW = 1e30  # times the clip; float32 still holds the inverse with all its digits
# Tested against a loop. In other types a layer may scale its rows, or mix a batch's examples.
_FACTORED = {
    "gpt2",
    "gpt_neo",
    "gpt_neox",
    "llama",
    "mistral",
    "qwen2",
    "phi3",
    "bert",
    "distilbert",
}


def clipped_gradient_sum(
    model: Model,
    parameters: Sequence[nn.Parameter],
    batch: Sequence[Example],
    *,
    clip: float,
    dropout_key: int = 0,
    untrusted: bool = False,
) -> list[Tensor]:
    """Return Σ g · min(1, clip / ‖g‖), with g the gradient of one example's mean loss.

    Adding or removing an example changes the result by at most `clip`. An empty batch gives zeros.

    In a padded batch, an example's dropout masks depend on its row and on the longest example, so
    removing one would change all the others' gradients. So does rounding in bfloat16. There, and in
    an untested type of model, each example runs alone, seeded from `dropout_key` and its content.

    So it does in an `untrusted` model, which may be built to mix examples, or to fail on those
    that hold some word. An example that fails there adds nothing.
    """
    network = model.network
    factored = model.head_only or network.config.model_type in _FACTORED
    if (
        untrusted
        or not factored
        or network.dtype != torch.float32
        or (network.training and model.has_dropout)
    ):
        alone = [[example] for example in batch]
        return clipped_person_sum(
            model, parameters, alone, clip=clip, dropout_key=dropout_key, untrusted=untrusted
        )
    totals = {p: torch.zeros_like(p, dtype=torch.float32) for p in parameters}
    ordered = sorted(batch, key=lambda example: len(example.ids))  # less padding
    at_once = _FEATURES_AT_ONCE if model.head_only else EXAMPLES_AT_ONCE
    for start in range(0, len(batch), at_once):
        _add_together(model, totals, ordered[start : start + at_once], clip)
    return list(totals.values())


def clipped_person_sum(
    model: Model,
    parameters: Sequence[nn.Parameter],
    people: Sequence[Sequence[Example]],
    *,
    clip: float,
    dropout_key: int = 0,
    untrusted: bool = False,
) -> list[Tensor]:
    """Return the same sum, with g the mean of the gradients of all of one person's examples.

    Adding or removing a person changes it by at most `clip`, however many examples they have. Each
    person runs alone (Charles et al., "Fine-Tuning Large Language Models with User-Level
    Differential Privacy", 2024, https://arxiv.org/abs/2407.07737).
    """
    totals = {p: torch.zeros_like(p, dtype=torch.float32) for p in parameters}
    copies = Counter[str]()
    for examples in filter(None, ([e for e in person if e.ids] for person in people)):
        content = "".join(repr((example.ids, example.label)) for example in examples)
        copies[content] += 1
        torch.manual_seed(derive_seed(dropout_key, content, copies[content]) % 2**63)
        try:
            _add_alone(model, totals, examples, clip)
        except Exception as error:
            if not untrusted:
                raise
            _log.warning("The model failed on a record, which is left out: %s", describe(error))
    return list(totals.values())


def _add_alone(
    model: Model, totals: dict[nn.Parameter, Tensor], examples: Sequence[Example], clip: float
) -> None:
    """Add the examples' mean gradient, clipped."""
    parts: Sequence[Tensor] = ()
    for start in range(0, len(examples), EXAMPLES_AT_ONCE):
        losses, counts = model.losses(examples[start : start + EXAMPLES_AT_ONCE])
        share = (losses / counts.clamp(min=1)).sum() / len(examples)
        more = torch.autograd.grad(share, list(totals), materialize_grads=True)
        parts = [a + b for a, b in zip(parts, more, strict=True)] if parts else more
    norm = math.hypot(*(float(vector_norm(part.cpu(), dtype=torch.float64)) for part in parts))
    if 0 < norm < _OVERFLOW * clip:  # an overflow gets no weight, or it would show in the sum
        for total, part in zip(totals.values(), parts, strict=True):
            total.add_(part.float(), alpha=min(1, clip / norm))


def _add_together(
    model: Model, totals: dict[nn.Parameter, Tensor], batch: Sequence[Example], clip: float
) -> None:
    def mean_losses() -> Tensor:
        losses, counts = model.losses(batch)
        return losses / counts.clamp(min=1)

    losses, gradients = per_sample_gradients(model.network, list(totals), mean_losses)
    if losses.isfinite().all():
        add_clipped(totals, gradients, clip)
        return
    # An overflow at a position that only one example reaches is also in the others' padding.
    for example in batch:
        _add_alone(model, totals, [example], clip)


def add_clipped(
    totals: dict[nn.Parameter, Tensor],
    gradients: dict[nn.Parameter, PerSampleGradients],
    clip: float,
) -> None:
    """Add each example's gradient to `totals`, shortened to at most `clip`."""
    norms = torch.stack([part.squared_norms() for part in gradients.values()]).sum(0).sqrt()
    # An example that overflows gets no weight, or it would show in the sum.
    weights = (clip / norms).clamp(max=1).nan_to_num(0.0).float().to(next(iter(totals)).device)
    for parameter, part in gradients.items():
        part.add_to(totals[parameter], weights)
