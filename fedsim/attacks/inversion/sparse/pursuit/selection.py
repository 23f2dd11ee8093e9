"""Choosing the paths through the tree that, taken as whole records, explain the most."""

import torch

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fit import Fit
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree
from fedsim.attacks.toolkit.prefix_tree import TokenIds

_SWEEPS = 4
_MOST_RECORDS = 512


def select_records(tree: TermTree, fit: Fit, *, one_weight: bool) -> list[TokenIds]:
    """Choose greedily, and then let each choice give way to a better one, a few times over."""
    paths = [tree.edges_to(edge, given=tree.given) for edge in fit.edges]
    if missing := sorted({edge for path in paths for edge in path} - set(fit.edges)):
        fit.add_edges(missing, tree.edge_terms(missing))
    row = {edge: index for index, edge in enumerate(fit.edges)}
    uses = torch.zeros(len(paths), len(row))
    for marks, path in zip(uses, paths, strict=True):
        marks[[row[edge] for edge in path]] = 1
    products, gram = (
        uses @ fit.terms.products(fit.target),
        uses @ fit.terms.gram(fit.terms) @ uses.T,
    )
    energy, cost = gram.diagonal(), presets.RECORD_COST + presets.TOKEN_COST * uses.sum(1)
    chosen: list[tuple[int, float]] = []

    def add_best() -> bool:
        left = products - sum(gram[path] * weight for path, weight in chosen)
        weight = (
            torch.full_like(left, fit.unit_weight) if one_weight else (left / energy).clamp(min=0)
        )
        gain = 2 * weight * left - weight**2 * energy - cost
        if found := len(gain) > 0 and bool(gain.max() > 0):
            chosen.append((best := int(gain.argmax()), float(weight[best])))
        return found

    for _ in range(_SWEEPS):
        while len(chosen) < _MOST_RECORDS and add_best():
            pass
        for _ in range(len(chosen)):
            del chosen[0]
            add_best()
    if not one_weight:  # a record's weight drifts along it, which its own beginning would make up
        inner = {edge for path, _ in chosen for edge in paths[path][:-1]}
        chosen = [(path, weight) for path, weight in chosen if paths[path][-1] not in inner]
    return [tree.record(paths[path][-1]) for path, _ in chosen]
