"""Choosing the candidates that, as whole records, together explain the most of the update."""

import torch
from torch import Tensor

_MOST_RECORDS = 512
_NEGLIGIBLE = 0.01  # of the largest weight


def select_records(gram: Tensor, products: Tensor, least: float) -> dict[int, float]:
    """Return the chosen candidates' rows, with their weights.

    It chooses greedily. A candidate that joins parts of two records explains more than either, so
    each choice is then withdrawn in turn, to see whether others do better.

    Args:
        gram: The inner products of the candidates' whitened gradients.
        products: Those with the update.
        least: The lowest weight of a record. Two readings of one record cannot both have it.
    """

    def weights_of(rows: list[int]) -> Tensor:
        inner = gram[rows][:, rows]
        ridge = 1e-9 * inner.diagonal().diag()  # for a candidate that is there twice
        return torch.linalg.solve(inner + ridge, products[rows])

    def explained(rows: list[int]) -> float:
        weights = weights_of(rows).clamp(min=least)
        return float(weights @ (2 * products[rows] - gram[rows][:, rows] @ weights))

    def filled(rows: list[int], without: list[int]) -> list[int]:
        while len(rows) < _MOST_RECORDS:
            left = products - gram[:, rows] @ weights_of(rows).clamp(min=least)
            weights = (left / gram.diagonal()).clamp(min=least)
            gains = weights * (2 * left - weights * gram.diagonal())
            gains[rows + without] = 0
            if gains.max() <= 0:
                break
            rows = [*rows, int(gains.argmax())]
        return rows

    chosen = filled([], [])
    for row in [*chosen, *chosen]:
        others = [other for other in chosen if other != row]
        chosen = max(chosen, filled(others, [row]), key=explained)
    # One that was chosen early may have lost its weight to later ones.
    while chosen:
        weights = weights_of(chosen)
        if weights.min() >= max(least / 2, _NEGLIGIBLE * float(weights.max())):
            break
        del chosen[int(weights.argmin())]
    return dict(zip(chosen, weights_of(chosen).tolist(), strict=True))
