"""Matching pursuit down the prefix tree, from the first position to the last."""

import math
from collections import defaultdict
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.presets import Thresholds
from fedsim.attacks.inversion.sparse.readout.dictionary import ClosedFormFit, Correlations
from fedsim.attacks.inversion.sparse.readout.head_prior import HeadPrior
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import Edge


class _Entry(NamedTuple):
    """A prefix to go on from.

    Attributes:
        capacity: How many records may pass through it.
        weak_steps: How many of its last edges were followed without being detected.
    """

    capacity: int
    weak_steps: int


_Beam: TypeAlias = dict[int, _Entry]


def grow(
    fit: ClosedFormFit,
    head: HeadPrior | None,
    bigrams: list[Edge],
    thresholds: Thresholds,
    longest: int,
    deadline: Deadline,
) -> None:
    """Walk down from these initial bigrams and the fit's own, and add the edges that lead on.

    A token that the model already predicts has a loss near zero, so it adds almost nothing to
    the gradient and cannot be detected directly. Nor can one that dropout has distorted. When
    no continuation stands out, the search therefore tries the most probable token, and keeps it
    if the token after it is detected.
    """
    cache, first = fit.cache, _Entry(1 + 2 * thresholds.extra_branches, thresholds.max_weak_steps)
    earlier = [edge for edge in fit.edges if len(cache.paths[edge[0]]) == 1]
    beam = dict.fromkeys(cache.extend([*earlier, *bigrams]), first)
    for position in range(1, longest - 1):
        if not beam or not deadline.left():
            break
        lookaheads = _add_edges(fit, head, beam, thresholds)
        heavy = fit.weights > presets.FIRST_PASS.min_count * fit.unit_weight
        fit.estimate_unit_weight(
            heavy & (fit.weights > 2 * presets.SIGNIFICANT_Z * fit.errors), 0.5
        )
        onward = _edges_to_follow(fit, beam, lookaheads, thresholds)
        if position + 2 < longest:
            beam = dict(zip(cache.extend(list(onward)), onward.values(), strict=True))


def _edges_to_follow(
    fit: ClosedFormFit, beam: _Beam, lookaheads: dict[int, list[int]], thresholds: Thresholds
) -> dict[Edge, _Entry]:
    """Return the next beam. No more records leave a prefix than have reached it."""
    heavy = fit.weights > thresholds.min_count * fit.unit_weight
    detected, children = (heavy & (fit.weights > 2 * fit.errors)).tolist(), defaultdict(list)
    for ((node, token), count), sure in zip(fit.counts().items(), detected, strict=True):
        if node in beam:
            children[node].append((sure, count, token))
    onward: dict[Edge, _Entry] = {}
    for node, (capacity, weak_steps) in beam.items():
        ranked = sorted(children[node], reverse=True)
        taken = [(count, token) for sure, count, token in ranked if sure]
        for count, token in taken[: capacity + thresholds.extra_branches]:
            onward[node, token] = _Entry(min(max(round(count), 1), capacity), weak_steps=0)
        if weak_steps < thresholds.max_weak_steps:
            weak = [token for sure, _, token in ranked if not sure]
            if sum(count for count, _ in taken) < presets.MOSTLY_CONTINUED * capacity:
                weak += lookaheads[node][: 1 if weak_steps else thresholds.lookaheads]
            for token in weak[: thresholds.lookaheads + thresholds.extra_branches]:
                onward.setdefault((node, token), _Entry(1, weak_steps + 1))
    return onward


def _add_edges(
    fit: ClosedFormFit, head: HeadPrior | None, beam: _Beam, thresholds: Thresholds
) -> dict[int, list[int]]:
    """Add the best new edges after the beam, and return each prefix's likeliest tokens."""
    cache, nodes, unit = fit.cache, torch.tensor(list(beam)), fit.unit_weight
    capacity, weak_steps = torch.tensor(list(beam.values())).T
    min_count = torch.where(weak_steps > 0, thresholds.min_count_after_weak, thresholds.min_count)
    found = fit.correlate(nodes)
    prior = cache.log_probabilities(nodes, fit.tokens) - presets.LOG_STOP
    if head:
        prior += head.evidence(cache.norm(cache.hidden[nodes]))
    row, column = _shortlist(fit, nodes, found, prior, capacity, min_count * unit)

    gram, products = fit.test_exactly(found, nodes, row, fit.tokens[column])
    odds = prior[row, column] - presets.SIGNIFICANT_Z**2 / 2 * (weak_steps[row] > 0)
    chosen = _select(gram, products, odds, row, capacity, min_count[row] * unit, unit)
    tokens = fit.tokens[column[chosen]]
    fit.add_new(list(zip(nodes[row[chosen]].tolist(), tokens.tolist(), strict=True)))

    best = _lookahead_score(found, prior, unit).topk(min(thresholds.lookaheads, prior.shape[1]))
    return dict(zip(beam, fit.tokens[best.indices].tolist(), strict=True))


def _lookahead_score(found: Correlations, prior: Tensor, unit_weight: float) -> Tensor:
    """Rank the tokens to try from a dead end, in log-odds."""
    visible = found.product > presets.LOOKAHEAD_MIN_COUNT * unit_weight * found.energy
    z_score = found.z_score.clamp(-presets.SIGNIFICANT_Z, 2 * presets.SIGNIFICANT_Z)
    similarity = (found.max_cosine - presets.SIMILAR_COSINE).clamp(min=0)
    return prior + z_score.where(visible, 0) + presets.SIMILARITY_BONUS * similarity


def _log_ratio(product: Tensor, energy: Tensor, weight: Tensor | float) -> Tensor:
    """The log-likelihood ratio of an edge with this weight. It is positive from half of that."""
    return weight * product - weight**2 * energy / 2


def _shortlist(
    fit: ClosedFormFit,
    nodes: Tensor,
    found: Correlations,
    prior: Tensor,
    capacity: Tensor,
    min_weight: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the row and bag column of the edges that are worth an exact test."""
    lenient = 2 * presets.SHORTLIST_LENIENCE * min_weight[:, None]
    score, z_score = _log_ratio(found.product, found.energy, lenient) + prior, found.z_score.clone()
    score[z_score < presets.SHORTLIST_Z] = -math.inf
    rows = {node: row for row, node in enumerate(nodes.tolist())}
    for node, token in fit.edges:
        if node in rows:
            place = rows[node], fit.column[token]
            score[place] = z_score[place] = -math.inf
    # A wrong token in its place takes most of an edge's term, which the rough energy ignores.
    clearest, column = z_score.max(1, keepdim=True)
    score.scatter_reduce_(1, column, clearest - presets.SIGNIFICANT_Z / 2, "amax")
    best, column = score.topk(min(2 * int(capacity.max()) + 1, score.shape[1]), dim=1)
    best[torch.arange(best.shape[1]) > 2 * capacity[:, None]] = -math.inf
    flat = best.flatten().topk(min(int((best > 0).sum()), presets.MAX_CANDIDATES)).indices
    return flat // best.shape[1], column.flatten()[flat]


def _select(
    gram: Tensor,
    products: Tensor,
    prior: Tensor,
    row: Tensor,
    capacity: Tensor,
    min_weight: Tensor,
    unit_weight: float,
) -> Tensor:
    """Pick candidates greedily, each time taking out of the rest what the pick explains."""
    products, energy, prior = products.clone(), gram.diagonal().clone(), prior.clone()
    basis, left, chosen = torch.empty_like(gram), capacity.tolist(), list[int]()
    while True:
        refused = _log_ratio(products, energy, 2 * min_weight) + prior <= 0
        refused |= products <= min_weight * energy / 2
        refused |= energy < presets.MIN_NEW_ENERGY * gram.diagonal()
        if refused.all():
            return torch.tensor(chosen, dtype=torch.long)
        likelihood = _log_ratio(products, energy, unit_weight) + prior
        best = likelihood.masked_fill_(refused, -math.inf).argmax()
        earlier, length = basis[: len(chosen)], energy[best].sqrt()
        basis[len(chosen)] = direction = (gram[best] - earlier[:, best] @ earlier) / length
        products -= direction * (products[best] / length)
        energy -= direction.square()
        chosen.append(int(best))
        left[row[best]] -= 1
        if not left[row[best]]:
            prior[row == row[best]] = -math.inf
