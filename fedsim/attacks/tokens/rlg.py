"""RLG: the predicted tokens, from a linear program on the head's update.

The head's gradient is Σₜ (pₜ − onehot(yₜ)) hₜᵀ, and each pₜ − onehot(yₜ) is negative only at its
label. Give token c the point q_c, its row in the top singular directions. Then c is a label if some
r has r·q_c < 0 and r·q_j ≥ 0 for all other j.

Dang, Thakkar, Ramaswamy, Mathews, Chin and Beaufays, "Revealing and Protecting Labels in
Distributed Training", NeurIPS 2021, https://arxiv.org/abs/2111.00556. Rounding makes the exact
program infeasible for most true labels, so we enforce its constraints by a steep penalty. That also
lets all candidates be solved together.
"""

import torch
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.toolkit.causes import why_no_span
from fedsim.attacks.toolkit.subspace import rounding_variance, signal_rank, whitening_scales
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess
from fedsim.models.families.base import Decoder
from fedsim.models.families.norm import Norm

_ROWS_PER_WIDTH = 4  # constraints kept; the rest are slack, and only add noise
_CANDIDATE_LEVERAGE = 0.2  # a label has at least 0.5 before noise
_PENALTIES = (1e1, 1e2, 1e3, 1e4, 1e5)
_FEASIBLE = 0.9  # share of the unconstrained optimum that a label keeps


class LastLayerTokens(Attack):
    """Find the predicted tokens with a linear program on the head's update."""

    def run(self, observation: Observation) -> Guess:
        model = observation.model
        if model.task != "causal_lm":
            raise NotApplicable("a classifier's head has a row for each class, not for each token")
        update = observation.require(model.adapter.head, part="the head")
        variance = rounding_variance(model.parameter(model.adapter.head), update)

        # Once to find the rows that carry the signal, and again on those alone.
        strength = update.norm(dim=1).square() / variance.sum(1)
        tokens = strength.argsort(descending=True)[: int((strength > 25).sum())]
        tokens = tokens[: 4 * _ROWS_PER_WIDTH * update.shape[1]]
        for _ in range(2):
            points = _points(update[tokens], variance[tokens])
            if points is None:
                return _without_rank(observation)
            order = points.square().sum(1).argsort(descending=True)
            order = order[: _ROWS_PER_WIDTH * update.shape[1]]
            tokens, points = tokens[order], points[order]

        assert points is not None
        certain = torch.zeros(len(update), dtype=torch.bool)
        if isinstance(model.adapter, Decoder):
            certain = _outside_state_cone(update, variance, model.adapter.final_norm)
        if certain.sum() > 2 * points.shape[1]:  # the norm itself moved between local steps
            certain[:] = False
        leverage = points.square().sum(1)
        certain[tokens[leverage > 1 - 1e-5]] = True  # r = −q_c already solves it
        (unsure,) = torch.where((leverage > _CANDIDATE_LEVERAGE) & ~certain[tokens])
        for penalty in _PENALTIES:  # a mild penalty converges sooner, and rules most out
            unsure = unsure[_separable(points, unsure, penalty)]
        certain[tokens[unsure]] = True
        found = tuple(certain.nonzero().flatten().tolist())
        return Guess(tokens=found) if found else _without_rank(observation)


def _without_rank(observation: Observation) -> Guess:
    note = f"The head's update shows no low rank, because {why_no_span(observation)}."
    return Guess(tokens=(), note=note, status="not_covered")


def _points(rows: Tensor, variance: Tensor) -> Tensor | None:
    """Return the rows in their top singular directions, or None if the rank cannot be told."""
    if len(rows) <= rows.shape[1]:
        return None
    row_scale, column_scale = whitening_scales(variance)
    even = rows * row_scale * column_scale
    energies, directions = torch.linalg.eigh(even.T @ even)
    energies, directions = energies.flip(0), directions.flip(1)
    split = signal_rank(energies, columns=len(rows))
    if split is None or split[0] == 0:
        return None
    rank = split[0]
    return (even @ (directions[:, :rank] / energies[:rank].sqrt())).float()


def _outside_state_cone(update: Tensor, variance: Tensor, norm: Norm) -> Tensor:
    """Mark the rows that cannot belong to a token that was never a label.

    Such a row is −Σ aₜ hₜ with every aₜ ≥ 0, and hₜ = γ ⊙ x̂ₜ + β with x̂ₜ centered and no longer
    than √d. That gives s = Σ aₜ from the row's sum, and bounds the rest by s √d. The test spares
    most tokens their program, and finds labels that share a prefix, which the program cannot.
    """
    offset = norm.bias / norm.gain
    if not offset.sum().abs() > 1e-6:
        return torch.zeros(len(update), dtype=torch.bool)
    rows = -update / norm.gain
    mass = rows.sum(1) / offset.sum()
    rest = (rows - mass[:, None] * offset).norm(dim=1)
    radius = len(offset) ** 0.5
    noise = ((variance + 1e-10 * update.square()) @ norm.gain**-2).sqrt()
    return rest - radius * mass > 6 * noise * (1 + (radius + offset.norm()) / offset.sum().abs())


def _separable(points: Tensor, candidates: Tensor, penalty: float) -> Tensor:
    """Minimize ½‖r‖² + r·q_c + ½ penalty Σ min(0, r·q_j)² for each candidate c.

    Args:
        points: Orthonormal columns, shape (tokens, rank).
        candidates: The rows to test.
        penalty: The price of violating a constraint.
    """
    own, each = points[candidates], torch.arange(len(candidates))
    condition = 1 + penalty
    momentum = (condition**0.5 - 1) / (condition**0.5 + 1)
    r = ahead = -own
    for _ in range(int(5 * condition**0.5)):  # Nesterov's method gains a factor e in √condition
        violation = (ahead @ points.T).clamp_(max=0)
        violation[each, candidates] = 0
        stepped = ahead - (ahead + own + penalty * violation @ points) / condition
        r, ahead = stepped, stepped + momentum * (stepped - r)
    return -(r * own).sum(1) > _FEASIBLE * own.square().sum(1)
