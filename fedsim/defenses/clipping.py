"""The sum of per-example gradients, each clipped, on Opacus's hooks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from opacus.grad_sample import GradSampleModule, register_grad_sampler
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fedsim.models.model import Example, Model

_VALUES_AT_ONCE = 2**28  # of per-example gradients: 1 GB


def clipped_gradient_sum(
    model: Model, parameters: Sequence[nn.Parameter], batch: Sequence[Example], *, clip: float
) -> list[Tensor]:
    """Return Σ g · min(1, clip / ‖g‖), with g the gradient of one example's mean loss.

    Adding or removing an example changes the result by at most `clip`. An empty batch gives zeros.
    """
    total = [torch.zeros_like(parameter) for parameter in parameters]
    at_once = max(1, _VALUES_AT_ONCE // sum(parameter.numel() for parameter in parameters))
    with _per_example_hooks(model.network) as hooks:
        for start in range(0, len(batch), at_once):
            losses, counts = model.losses(batch[start : start + at_once])
            (losses / counts).sum().backward()
            samples: list[Tensor] = [vars(parameter)["grad_sample"] for parameter in parameters]
            norms = torch.stack([_energy(sample) for sample in samples]).sum(0).sqrt()
            factors = (clip / norms).clamp(max=1).float()
            if not norms.isfinite().all():  # one overflow must not show in the sum
                factors = factors.nan_to_num(0.0)
                samples = [sample.nan_to_num(0.0) for sample in samples]
            for part, sample in zip(total, samples, strict=True):
                part += torch.tensordot(factors.to(sample.device), sample, dims=1)
            hooks.zero_grad(set_to_none=True)
    return total


def _energy(sample: Tensor) -> Tensor:
    """Return each example's squared norm. Float32 reads low over millions of values."""
    rows = torch.linalg.vector_norm(sample, dim=-1).reshape(len(sample), -1)
    return rows.cpu().double().square().sum(1)


@contextmanager
def _per_example_hooks(network: nn.Module) -> Iterator[GradSampleModule]:
    network.train()  # the hooks record nothing otherwise
    hooks = GradSampleModule(network, loss_reduction="sum", strict=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")  # on token ids
            yield hooks
    finally:
        hooks.to_standard_module()


def _conv1d_samples(
    layer: Conv1D, activations: list[Tensor], backprops: Tensor
) -> dict[nn.Parameter, Tensor]:
    """GPT-2's linear layer, which Opacus would otherwise differentiate a second time."""
    samples = {}
    if layer.weight.requires_grad:
        samples[layer.weight] = activations[0].transpose(1, 2) @ backprops
    if layer.bias.requires_grad:
        samples[layer.bias] = backprops.sum(1)
    return samples


register_grad_sampler(Conv1D)(_conv1d_samples)
