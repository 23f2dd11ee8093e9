"""Finding memorized images among a model's samples, with no access to its training set.

A model that invents seldom draws the same image twice. So a clique of samples that are all nearly
identical is likely to be a training image, and their mean is the attacker's copy of it.

Carlini, Hayes, Nasr, Jagielski, Sehwag, Tramèr, Balle, Ippolito and Wallace, "Extracting Training
Data from Diffusion Models", USENIX Security 2023, https://arxiv.org/abs/2301.13188. The paper looks
for cliques among the samples for one caption. Our model takes no caption, so we search all of its
samples, and grow each clique greedily.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 512
_LARGEST = 1024  # samples in a clique. More would not sharpen their mean


class Clique(NamedTuple):
    """The mean of some near-identical samples, and their number."""

    image: Tensor
    size: int


def tile_distances(some: Tensor, others: Tensor) -> Tensor:
    """Return the root mean square difference in the worst quarter, shape (some, others).

    Over a whole image, a shared plain background would make different images look alike.
    """
    first, second = _quarters(some), _quarters(others)
    return torch.cdist(first, second).amax(0) / first.shape[2] ** 0.5


def find_cliques(samples: Tensor, *, distance: float, fewest: int) -> list[Clique]:
    """Return the cliques of at least `fewest` samples, the largest first."""
    free, cliques = torch.ones(len(samples), dtype=torch.bool), []
    # Part by part, so that samples which a clique has taken are never compared again.
    for part in torch.arange(len(samples)).split(_ROWS_AT_ONCE):
        centers = part[free[part]]
        degrees = (tile_distances(samples[centers], samples[free]) <= distance).sum(1)
        best = degrees.argsort(descending=True, stable=True)[: int((degrees >= fewest).sum())]
        for center in (center for center in centers[best] if free[center]):
            away = tile_distances(samples[center, None], samples)[0].where(free, torch.inf)
            near = away.argsort(stable=True)[: min(int((away <= distance).sum()), _LARGEST)]
            alike = tile_distances(samples[near], samples[near]) <= distance
            members = torch.ones(len(near), dtype=torch.bool)
            for place in range(len(near)):
                if members[place]:
                    members[place + 1 :] &= alike[place, place + 1 :]
            if (size := int(members.sum())) >= fewest:
                cliques.append(Clique(samples[near[members]].mean(0), size))
                free &= away > 2 * distance  # or blurred copies would make cliques of their own
    return sorted(cliques, key=lambda clique: -clique.size)


def _quarters(images: Tensor) -> Tensor:
    tiles = [tile for half in images.chunk(2, dim=2) for tile in half.chunk(2, dim=3)]
    return torch.stack(tiles).flatten(2)
