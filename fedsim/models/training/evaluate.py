"""How good the model is on held-out records."""

from collections.abc import Sequence

import torch

from fedsim.models.model import Example, Model

_BATCH = 8


@torch.no_grad()
def measure_utility(model: Model, examples: Sequence[Example]) -> dict[str, float]:
    """Return the `perplexity` for each token, or a classifier's `accuracy`."""
    model.network.eval()
    ordered = sorted(examples, key=lambda example: len(example.ids))  # less padding
    if model.task == "classification":
        return {"accuracy": share_answered(model, ordered)}
    batches = (ordered[start : start + _BATCH] for start in range(0, len(ordered), _BATCH))
    losses, counts = (torch.cat(x).cpu() for x in zip(*map(model.losses, batches), strict=True))
    return {"perplexity": float((losses.double().sum() / counts.sum()).exp())}


@torch.no_grad()
def share_answered(model: Model, examples: Sequence[Example]) -> float:
    """Return the share of examples whose label, or every predicted token, is the model's choice."""
    model.network.eval()
    batches = (examples[start : start + _BATCH] for start in range(0, len(examples), _BATCH))
    right = (((p.argmax(-1) == y) | (y < 0)).all(1) for p, y in map(model.predict, batches))
    return sum(int(some.sum()) for some in right) / len(examples)
