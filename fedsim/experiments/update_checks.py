"""Mistakes in an update file that would make every attack fail, and so look like privacy."""

import torch

from fedsim.attacks.base import Observation
from fedsim.attacks.tokens.embedding_rows import without_weight_decay
from fedsim.attacks.toolkit.activations import recording
from fedsim.core.errors import InputError
from fedsim.models.model import Example

_MOST_ROWS = 0.75  # noise moves half of the rows each way
_PROBE_SHAPE = 8, 16  # random records and their tokens


def require_update(observation: Observation) -> None:
    """Raise `InputError` if the arrays are all zero, or are weights."""
    model, update = observation.model, observation.update
    size = sum(float(delta.square().sum()) for delta in update.values())
    if not size:
        raise InputError("every value is zero. Were the initial weights copied before training?")
    distance = sum(
        float((delta - model.parameter(k)).square().sum()) for k, delta in update.items()
    )
    if distance < size / 4:
        raise InputError("it holds whole weights. Subtract the initial weights from them.")


def is_ascent(observation: Observation) -> bool | None:
    """Whether the update has a gradient's sign, not a step's. None if the head does not tell.

    A step of descent lowers the logit of every token that the batch lacks, which is most of them.
    It does so on other text too, since a model's hidden states share a direction.
    """
    model, head = observation.model, observation.model.adapter.head
    if model.task != "causal_lm" or head not in observation.update:
        return None
    update = without_weight_decay(observation.update[head], model.parameter(head))
    ids = torch.randint(len(update), _PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
    layer = model.network.get_output_embeddings()
    with recording([layer]) as (states, _):
        model.predict([Example(tuple(row)) for row in ids.tolist()])
    change = update @ states[layer].flatten(0, 1).mean(0)
    if (change > 0).float().mean() > _MOST_ROWS:
        return True
    return False if (change < 0).float().mean() > _MOST_ROWS else None
