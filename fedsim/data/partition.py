"""Sharing records out among clients. Each function returns every client's record indices."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

Person: TypeAlias = list[int]
"""The indices of records that stay together. Without `data.person`, it is one record."""


def sparable(
    wanted: Iterable[Person], everyone: Iterable[Person], owners: Sequence[str | None]
) -> Iterator[Person]:
    """Yield those of `wanted` who can all be taken away, with no owner left without a record."""
    left = Counter(owners[index] for person in everyone for index in person)
    for person in wanted:
        taken = Counter(owners[index] for index in person)
        if all(left[owner] > count for owner, count in taken.items()):
            left.subtract(taken)
            yield person


def evenly(count: int, *, clients: int) -> list[list[int]]:
    """Deal the records round, like cards."""
    return [list(range(client, count, clients)) for client in range(clients)]


def by_label_skew(
    labels: Sequence[str], *, clients: int, concentration: float, generator: np.random.Generator
) -> list[list[int]]:
    """Split each label in proportions drawn from a Dirichlet distribution.

    A client that would get nothing takes one record from the largest.
    """
    partitions: list[list[int]] = [[] for _ in range(clients)]
    for label in sorted(set(labels)):
        indices = np.flatnonzero(np.asarray(labels) == label)
        cuts = generator.dirichlet([concentration] * clients).cumsum()[:-1] * len(indices)
        for partition, part in zip(
            partitions, np.split(indices, cuts.round().astype(int)), strict=True
        ):
            partition += part.tolist()
    for partition in partitions:
        if not partition:
            partition.append(max(partitions, key=len).pop())
    return [sorted(partition) for partition in partitions]


def by_owner(owners: Sequence[str]) -> list[list[int]]:
    """Make one client of each owner, in the order of their names."""
    partitions: dict[str, list[int]] = {owner: [] for owner in sorted(set(owners))}
    for index, owner in enumerate(owners):
        partitions[owner].append(index)
    return list(partitions.values())
