"""From weighted edges to records: each is a path that takes one count from each of its edges."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import TypeAlias

import torch

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.readout.dictionary import ClosedFormFit
from fedsim.attacks.toolkit.prefix_tree import Edge, TokenIds

EdgePath: TypeAlias = list[Edge]
"""A record's edges, from its first token on."""


def choose_paths(fit: ClosedFormFit) -> list[EdgePath]:
    """Return the records that the edges' weights support, the best supported first.

    Competing prefixes that end in the same phrase split one true edge's weight between them. So
    half of an edge's credit is its own count, which picks the right prefix, and half is the
    phrase's. A token that the embedding did not show needs more.
    """
    cache, seen, counts, errors = fit.cache, fit.seen, fit.counts(), _count_errors(fit)
    phrases = {edge: cache.record(edge)[-presets.PHRASE_LENGTH :] for edge in counts}
    pooled: dict[TokenIds, float] = defaultdict(float)
    for edge, count in counts.items():
        pooled[phrases[edge]] += count
    sibling: dict[int, float] = defaultdict(float)  # each prefix's best edge of a single record
    for (node, token), count in counts.items():
        if 3 * errors[node, token] < count < 1.5 and token in seen:
            sibling[node] = max(sibling[node], min(count, 1))
    used: Counter[Edge | TokenIds] = Counter()

    def credit(edge: Edge) -> float:
        own, phrase = counts[edge] - used[edge], pooled[phrases[edge]] - used[phrases[edge]]
        penalty = 0 if edge[1] in seen else presets.UNSEEN_TOKEN_PENALTY
        return (min(max(own, 0), 1) + min(max(phrase, 0), 1)) / 2 - presets.BREAK_EVEN - penalty

    def support(path: EdgePath) -> float:
        total = best = 0.0
        for position, edge in enumerate(path):
            at_most = 0.0
            if edge in counts:
                trust = (
                    1
                    / (1 + (2 * errors[edge]) ** 2)
                    * (1 if position else presets.FIRST_EDGE_TRUST)
                )
                total += credit(edge) * trust
                at_most = counts[edge] + (
                    3 * errors[edge] if errors[edge] > presets.VAGUE_ERROR else 0
                )
            best = max(best, total)
            beaten = position and at_most < min(
                presets.BREAK_EVEN, sibling[edge[0]] - presets.SIBLING_MARGIN
            )
            if beaten or total < best - presets.MAX_LAPSE:
                return -math.inf  # another path explains this stretch, and so what follows
        return total

    # Taking a path only lowers the others' support, so stale scores are upper bounds.
    queue = [(-support(path), path) for path in map(cache.edges_to, counts)]
    heapq.heapify(queue)
    chosen: list[EdgePath] = []
    while queue and -queue[0][0] > presets.MIN_SUPPORT:
        stale, path = heapq.heappop(queue)
        if (score := support(path)) < -stale - 1e-9:
            heapq.heappush(queue, (-score, path))
            continue
        chosen.append(path)
        used.update(key for edge in path if edge in counts for key in (edge, phrases[edge]))
        heapq.heappush(queue, (-support(path), path))

    spare = {edge: count for edge, count in counts.items() if edge[1] in seen and not used[edge]}
    _add_faint_endings(chosen, spare, fit)
    return chosen


def _add_faint_endings(paths: list[EdgePath], spare: dict[Edge, float], fit: ClosedFormFit) -> None:
    """Extend paths by a `spare` edge whose count was too low to be chosen.

    The model learns quickly how records end, which distorts the weight of their last edge.
    """
    usual, errors = usual_ending(p[-1][1] for p in paths), fit.by_edge(fit.errors / fit.unit_weight)
    following = defaultdict(list)
    for edge, count in spare.items():
        least, size = (
            (presets.FAINT_USUAL_ENDING, abs(count))
            if edge[1] == usual
            else (presets.FAINT_ENDING, count)
        )
        if size > max(least, presets.ENDING_Z * errors[edge]):
            following[fit.cache.ids(edge[0])].append(edge)
    for path in paths:
        if path[-1][1] != usual and (ends := following.pop(fit.cache.record(path[-1]), None)):
            path.append(max(ends, key=lambda edge: (edge[1] == usual, spare[edge])))


def _count_errors(fit: ClosedFormFit) -> dict[Edge, float]:
    """Return the standard error of each edge's count.

    Dropout and further local steps disturb each edge's own output gradient, which the fit takes for
    exact. That matters most where the model expected the token, so that the gradient is short.
    """
    counts, lengths = fit.weights / fit.unit_weight, fit.terms.rank_one().output_grads.norm(dim=1)
    errors, single = fit.errors / fit.unit_weight, (counts - 1).abs() < 0.5
    if single.any():
        scatter = presets.SCATTER_PER_MEDIAN * ((counts - 1).abs() * lengths)[single].median()
        errors = errors.maximum(scatter / lengths.clamp(min=1e-30))
    return fit.by_edge(errors)


def drop_duplicate_paths(paths: list[EdgePath], counts: dict[Edge, float]) -> list[EdgePath]:
    """Drop a path that repeats another, or its start, unless the edges count it exactly.

    A record in a minibatch of short ones weighs more than the rest, and so looks like two.
    """
    uses, taken = Counter(edge for path in paths for edge in path), set[Edge]()
    kept = []
    for path in sorted(paths, key=len, reverse=True):
        miscount = median(abs(counts[edge] - uses[edge]) for edge in path[len(path) // 2 :])
        if path[-1] not in taken or miscount < presets.WHOLE_COUNT:
            kept.append(path)
        taken.update(path)
    return kept


def usual_ending(last_tokens: Iterable[int]) -> int | None:
    """Return the commonest of the records' last tokens, if many end with it."""
    counts = Counter(last_tokens)
    least = presets.USUAL_ENDING_SHARE * counts.total()
    return next((token for token, count in counts.most_common(1) if count > least), None)


def verified(fit: ClosedFormFit, paths: Sequence[EdgePath]) -> list[bool]:
    """Mark the paths that fit as only a true record does.

    Its edges all have one weight, whereas an edge after a wrong prefix gets only part of it. And
    the residual holds no term for a token after its end.
    """
    weights, errors = fit.by_edge(fit.weights), fit.by_edge(fit.errors)
    uses = Counter(edge for path in paths for edge in path)
    typical = float(fit.terms.rank_one().output_grads.norm(dim=1).median())

    def confirmed(path: EdgePath) -> bool:
        own = [edge for edge in path if uses[edge] == 1] or path
        weight = median(weights[edge] / uses[edge] for edge in own)
        if not median(errors[edge] for edge in own) < presets.MAX_RELATIVE_ERROR * weight / 3:
            return False
        for edge in path:
            slack = presets.WEIGHT_TOLERANCE if uses[edge] == 1 else presets.SHARED_WEIGHT_TOLERANCE
            if abs(weights[edge] / uses[edge] - weight) > slack * weight + 4 * errors[edge]:
                return False
        end, left, _ = fit.project(torch.tensor(fit.cache.extend(path[-1:])))
        return bool(left.norm() / end.square().sum() < presets.LOOSE_END * weight * typical)

    return [confirmed(path) for path in paths]
