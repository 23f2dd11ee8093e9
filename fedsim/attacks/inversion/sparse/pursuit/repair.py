"""Repairing records' first tokens, by their exact gradients in the early and the late layers.

The last blocks accept the rest of a record after almost any start. The early ones do not.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.first_tokens import FirstTokens
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.terms import Terms
from fedsim.attacks.toolkit.whitening import LayerWhitening

_MOST_DROPPED = 3
_WORTHWHILE = 2.0  # the least energy that a change must explain: one nat


def repaired(
    records: Sequence[TokenIds],
    gradients: Terms,
    *,
    target: Target,
    first_tokens: FirstTokens,
    whitening: LayerWhitening,
    residual: list[Tensor],
    unit_weight: float,
    deadline: Deadline,
) -> list[TokenIds]:
    """Return the records, with a better prefix for any that has one.

    Args:
        records: The guesses so far.
        gradients: Their exact gradients.
        target: The layers.
        first_tokens: Holds the first tokens to try.
        whitening: That of all the layers.
        residual: What the records leave of the whitened update.
        unit_weight: A record's weight.
        deadline: Ends the work early.
    """
    early, length = target.early_layers, presets.REPAIRED_TOKENS
    early_whitening = LayerWhitening(whitening.layers[early])
    bigrams = early_whitening.terms(gradients.layers(early)[:, :2])
    better = _better_firsts(bigrams, first_tokens, early_whitening, residual[early], unit_weight)
    surplus = -bigrams.products(residual[early]) / (unit_weight * bigrams.dot(bigrams))
    records = list(records)
    for index, firsts in enumerate(better):
        if not (firsts or surplus[index] > presets.SURPLUS) or not deadline.left():
            continue
        old, others = records[index][:length], records[:index] + records[index + 1 :]
        prefixes = [*dict.fromkeys([old, *(p for p in _edits(old, firsts, others) if len(p) > 1)])]
        terms = whitening.terms(target.gradients(prefixes))
        products, current = terms.products(residual), terms[[0] * len(terms)]
        change = terms.dot(terms) - 2 * terms.dot(current) + current.dot(current)
        gain, best = (2 * unit_weight * (products - products[0]) - unit_weight**2 * change).max(0)
        if gain > _WORTHWHILE:
            records[index] = prefixes[best] + records[index][length:]
            moved = terms[[int(best), 0]].total(torch.tensor([unit_weight, -unit_weight]))
            residual = [left - part for left, part in zip(residual, moved, strict=True)]
    return records


def _better_firsts(
    terms: Terms,
    first_tokens: FirstTokens,
    whitening: LayerWhitening,
    residual: Sequence[Tensor],
    unit_weight: float,
) -> list[list[int]]:
    """For each record, return up to two first tokens that fit the early layers better than its own.

    The gradient at the first position comes mostly from the later tokens, so it is kept, and
    only what the layers read there is changed.
    """
    gain = torch.zeros(len(terms), len(first_tokens.pool))
    layers = zip(terms, first_tokens.pool_inputs, whitening.layers, residual, strict=True)
    for (own, grads), inputs, (whole,), matrix in layers:
        own, grads, inputs = own[:, 0], unit_weight * grads[:, 0], inputs @ whole.activations
        energy = grads.square().sum(1, keepdim=True)
        wanted = grads @ matrix.T + energy * own
        gain += 2 * wanted @ inputs.T - energy * inputs.square().sum(1)
        gain -= (2 * wanted * own - energy * own.square()).sum(1, keepdim=True)
    pairs = zip(*gain.topk(2), strict=True)
    return [first_tokens.pool[places[gains > _WORTHWHILE]].tolist() for gains, places in pairs]


def _edits(
    prefix: TokenIds, firsts: Sequence[int], others: Sequence[TokenIds]
) -> Iterator[TokenIds]:
    yield prefix[1:]
    yield from ((first, *kept) for kept in (prefix[1:], prefix) for first in firsts)
    # Another guess may have the right start, and have stopped where this one took over.
    for other in others:
        for place in range(1, min(len(other), presets.REPAIRED_TOKENS)):
            for start in range(min(_MOST_DROPPED + 1, len(prefix))):
                if other[place] == prefix[start] and len(other) <= place + _MOST_DROPPED:
                    yield other[:place] + prefix[start:]
