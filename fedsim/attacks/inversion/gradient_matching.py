"""Gradient matching: optimize input embeddings until their gradient looks like the update.

DLG minimizes the squared distance, and TAG adds an L1 term. LAMP uses the cosine, and alternates
with changes of order that a language model helps to judge. Unlike the papers, all three start from
the recovered tokens and round back to them, so their work is only the order. That is why ours
takes 120 steps from the best of 24 starts, where LAMP's code takes 2,000 from 500, and has no
penalty on the embeddings' length.

Zhu, Liu and Han, "Deep Leakage from Gradients", NeurIPS 2019, https://arxiv.org/abs/1906.08935.

Deng et al., "TAG: Gradient Attack on Transformer-based Language Models", Findings of EMNLP 2021,
https://arxiv.org/abs/2103.06819.

Balunović, Dimitrov, Jovanović and Vechev, "LAMP: Extracting Text from Gradients with Language Model
Priors", NeurIPS 2022, https://arxiv.org/abs/2202.08827.
"""

import random
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from pydantic import PositiveFloat, PositiveInt
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, normalize

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.tokens.bag import longest_record, read_bag
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.permutations import move_phrases, swap_two
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess, Sentence
from fedsim.models.load import load_model, quiet
from fedsim.models.model import Example, Model

Objective: TypeAlias = Literal["dlg", "tag", "lamp"]
_STARTS, _ROUNDS, _REORDERINGS = 24, 4, 40
_L1_WEIGHT, _PRIOR_WEIGHT, _LABEL_SHARPNESS = 0.5, 0.02, 30.0
_MOST_RECORDS = 4


class GradientMatching(Attack):
    """Search for the inputs whose gradient matches the update, as DLG, TAG and LAMP do."""

    follows_device = True

    objective: Objective = "lamp"
    """`dlg` (L2), `tag` (L2 and L1) or `lamp` (cosine, with changes of order)."""
    steps: PositiveInt = 120
    """Steps of Adam on the embeddings."""
    blocks: PositiveInt = 2
    """How many of the first blocks to match."""
    prior: str | None = None
    """A public language model for `lamp`. Unset: the global model, if it predicts tokens."""
    seconds: PositiveFloat = 300
    """The CPU time after which it answers with what it has."""

    def run(self, observation: Observation) -> Guess:
        model, deadline = observation.model, Deadline("gradient_matching", self.seconds)
        records = (observation.hints.batch_size or 1) * len(observation.contributors)
        if records > _MOST_RECORDS:
            raise NotApplicable(
                f"it is for at most {_MOST_RECORDS} records, and this has {records}"
            )
        bag = read_bag(observation)
        if bag is not None and not len(bag.used):
            return Guess(tokens=(), sequences=())
        if bag is None or (length := longest_record(observation)) is None:
            raise NotApplicable("it needs the tokens and the length, from trained embeddings")
        problem = _Problem.of(observation, bag.used, self.objective, self.blocks)
        prior = load_model(self.prior) if self.prior else model

        shape = (records, length - model.frame)
        starts = (problem.table[problem.random_order(shape)] for _ in range(_STARTS))
        guess = min(starts, key=lambda start: float(problem.distance(start))).requires_grad_()
        best = problem.nearest(guess)
        for number in range(_ROUNDS):
            optimizer = torch.optim.Adam([guess], lr=0.2 * float(problem.table.std()))
            for _ in range(-(-self.steps // _ROUNDS)):
                if deadline.left():
                    with torch.enable_grad():
                        problem.distance(guess, differentiable=True).backward(inputs=[guess])
                    optimizer.step()
                    optimizer.zero_grad()
            order = problem.nearest(guess)
            if self.objective == "lamp":
                order = _reorder(problem, min(best, order, key=problem.exact), prior, deadline)
                guess = problem.table[order].requires_grad_()
            best = min(best, order, key=problem.exact)
            deadline.report(f"round {number + 1} of {_ROUNDS}")
        return Guess(
            tokens=tuple(bag.used.tolist()),
            sequences=tuple(Sentence(ids=ids, text=model.decode(ids)) for ids in problem.ids(best)),
        )


@dataclass(frozen=True)
class _Problem:
    """The distance to minimize. An *order* holds indices into `words`, shape (records, length)."""

    model: Model
    words: Tensor
    table: Tensor
    target: dict[str, Tensor]
    label: int
    objective: Objective

    @classmethod
    def of(cls, seen: Observation, bag: Tensor, objective: Objective, blocks: int) -> "_Problem":
        model, adapter = seen.model, seen.model.adapter
        layers = (m for block in adapter.blocks[:blocks] for role in block.values() for m in role)
        names = (adapter.name(parameter) for layer in layers for parameter in layer.parameters())
        target = {
            k: -seen.update[k] for k in names if k in seen.update and seen.update[k].ndim == 2
        }
        if not target:
            raise NotApplicable("the first blocks are frozen, or missing from the update")
        size = torch.nn.utils.get_total_norm(target.values())
        words = bag[~torch.isin(bag, torch.tensor(model.encode(""), dtype=torch.long))]
        table = model.parameter(adapter.embedding)[words]
        target = {name: part / size for name, part in target.items()}
        problems = [
            cls(model, words, table, target, label, objective)
            for label in range(model.network.config.num_labels if model.task != "causal_lm" else 1)
        ]
        probe = table[None, : model.max_length - model.frame]
        return min(problems, key=lambda problem: float(problem.distance(probe)))

    def distance(self, embeddings: Tensor, *, differentiable: bool = False) -> Tensor:
        """Compare unit gradients, because the learning rate need not be known."""
        model = self.model
        leaves = {name: model.parameter(name).requires_grad_() for name in self.target}
        frame = model.parameter(model.adapter.embedding)[list(model.encode(""))]
        frame = frame.expand(len(embeddings), -1, -1)
        # Only the plain attention kernel has second derivatives.
        with quiet(), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            inputs = torch.cat([frame[:, :1], embeddings, frame[:, 1:]], dim=1)
            logits = functional_call(model.network, leaves, (), {"inputs_embeds": inputs}).logits
            if model.task == "causal_lm":
                labels = (_LABEL_SHARPNESS * self._cosines(embeddings[:, 1:])).softmax(-1)
                loss = -(labels * logits[:, :-1].log_softmax(-1)[..., self.words]).sum()
            else:
                loss = cross_entropy(logits, torch.full((len(logits),), self.label))
            parts = torch.autograd.grad(loss, list(leaves.values()), create_graph=differentiable)
        size = torch.stack([part.square().sum() for part in parts]).sum().sqrt()
        pairs = list(zip(parts, self.target.values(), strict=True))
        if self.objective == "lamp":
            cosines = [(a * b).sum() / (a.norm() * b.norm() + 1e-20) for a, b in pairs]
            return 1 - torch.stack(cosines).mean()
        gaps = [ours / size - theirs for ours, theirs in pairs]
        distance = torch.stack([gap.square().sum() for gap in gaps]).sum()
        if self.objective == "tag":
            spread = sum(gap.numel() for gap in gaps) ** 0.5
            distance += _L1_WEIGHT * torch.stack([gap.abs().sum() for gap in gaps]).sum() / spread
        return distance

    def exact(self, order: Tensor) -> float:
        return float(self.distance(self.table[order]))

    def random_order(self, shape: tuple[int, int]) -> Tensor:
        count = shape[0] * shape[1]
        return (torch.randperm(max(count, len(self.words)))[:count] % len(self.words)).view(shape)

    def nearest(self, embeddings: Tensor) -> Tensor:
        """Round to the bag, using each of its words if there is room."""
        cosines = self._cosines(embeddings.detach()).flatten(0, 1)
        best, order = cosines.max(1)
        places, words = linear_sum_assignment((best[:, None] - cosines).cpu())
        order[places] = torch.tensor(words)
        return order.view(embeddings.shape[:2])

    def ids(self, order: Tensor) -> list[tuple[int, ...]]:
        frame = self.model.encode("")
        return [(*frame[:1], *row, *frame[1:]) for row in self.words[order].tolist()]

    def _cosines(self, embeddings: Tensor) -> Tensor:
        return normalize(embeddings, dim=-1) @ normalize(self.table).T


def _reorder(problem: _Problem, order: Tensor, prior: Model, deadline: Deadline) -> Tensor:
    def cost(order: Tensor) -> float:
        texts = map(problem.model.decode, problem.ids(order))
        batch = [Example(ids) for ids in map(prior.encode, texts) if len(ids) > 1]
        if prior.task != "causal_lm" or not batch:
            return problem.exact(order)
        losses, counts = prior.losses(batch)
        return problem.exact(order) + _PRIOR_WEIGHT * float(losses.sum() / counts.sum())

    lowest = cost(order)
    for _ in range(_REORDERINGS):
        change, candidate = random.choice((move_phrases, swap_two)), order.clone()
        row = random.randrange(len(order))
        candidate[row] = torch.tensor(change(tuple(order[row].tolist())))
        if deadline.left() and not candidate.equal(order) and (value := cost(candidate)) < lowest:
            order, lowest = candidate, value
    return order
