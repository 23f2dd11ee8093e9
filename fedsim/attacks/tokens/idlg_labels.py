"""A classifier's labels, from the rows of its head's update.

Along the direction that all of the head's inputs share, class c's row moves by the learning rate
times (its share of the batch − the mean probability that the model gave it).

After Zhao, Mopuri and Bilen, "iDLG: Improved Deep Leakage from Gradients", 2020,
https://arxiv.org/abs/2001.02610. Ours counts the labels of a whole batch, from the public learning
rate and batch size.
"""

import torch
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.tokens.bag import longest_record, read_bag
from fedsim.attacks.toolkit.activations import recording
from fedsim.attacks.toolkit.causes import distortions
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess
from fedsim.models.model import Example

_PROBES = 64


class Labels(Attack):
    """Recover how many records of each class a classifier's batch held."""

    def run(self, observation: Observation) -> Guess:
        if observation.model.task != "classification":
            raise NotApplicable("in next-token prediction the labels are the tokens")
        excess, chances = _excess(observation)
        hints, clients = observation.hints, len(observation.contributors)
        # A head's rows sum to zero, unless the update is noise.
        if not excess.sum().abs() < 0.01 * excess.abs().max():
            causes = " and ".join(distortions(observation)) or "it is not a plain gradient"
            note = f"The rows of the head's update do not sum to zero, because {causes}."
            return Guess(labels=(), note=note, status="not_covered")
        if hints.max_grad_norm or not (hints.lr and hints.batch_size):
            surplus = tuple((excess > 0).nonzero().flatten().tolist())
            note = "Counts need the hints lr and batch_size, and an unclipped gradient."
            return Guess(labels=surplus, note=note)
        steps = hints.local_steps or 1
        shares = (chances + excess / (hints.lr * steps)).clamp(min=0)
        # Round the running total, so that the counts add up.
        totals = (shares.cumsum(0) / shares.sum() * hints.batch_size * steps * clients).round()
        counts = totals.diff(prepend=torch.zeros(1)).long()
        return Guess(labels=tuple(torch.arange(len(counts)).repeat_interleave(counts).tolist()))


def _excess(observation: Observation) -> tuple[Tensor, Tensor]:
    """Return each row's move, and the model's mean prediction on records made of the bag."""
    model = observation.model
    update = observation.require(model.adapter.head, part="the head")
    bag, frame = read_bag(observation), model.encode("")
    words = (
        bag.used
        if bag and len(bag.used)
        else torch.arange(len(model.parameter(model.adapter.embedding)))
    )
    length = max(min(longest_record(observation) or 12, 24) - len(frame), 1)
    drawn = words[torch.randint(len(words), (_PROBES, length))].tolist()
    head = model.network.get_submodule(model.adapter.head.removesuffix(".weight"))
    with recording([head]) as (states, _):
        logits, _ = model.predict([Example((*frame[:1], *ids, *frame[1:]), 0) for ids in drawn])
    chances = logits[:, 0].softmax(1).mean(0)
    if (bias := model.adapter.head.replace(".weight", ".bias")) in observation.update:
        return observation.update[bias], chances
    inputs = states[head].flatten(0, -2).double()
    gram = inputs.T @ inputs
    gram.diagonal().add_(1e-6 * gram.diagonal().mean())
    return (update.double() @ torch.linalg.solve(gram, inputs.sum(0))).float(), chances
