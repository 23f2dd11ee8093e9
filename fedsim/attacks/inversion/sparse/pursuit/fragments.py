"""Runs of tokens that the update confirms, where the search cannot finish their records.

Terms depend mostly on the last few tokens, so a prefix that starts wrongly often falls into a true
record and follows it for a while.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean

import torch

from fedsim.attacks.inversion.sparse.fit import Fit
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.core.results import Fragment
from fedsim.models.model import Model

_LEAST_PAIRS = 2
_AT_ONCE = 64
# On tuning batches, this share of edges was true: at log-odds of 0, at best, and the nats between.
_BARELY, _AT_BEST, _NATS = 0.6, 0.95, 15.0


def edge_log_odds(tree: TermTree, fit: Fit) -> dict[TokenIds, float]:
    """Return what each edge explains of the update plus its ln p, by the tokens up to its end."""
    nodes, tokens = torch.tensor(fit.edges, dtype=torch.long).view(-1, 2).T
    log_odds = fit.weights.clamp(min=0) ** 2 * fit.energies / 2
    for rows in filter(len, log_odds.nonzero().flatten().split(_AT_ONCE)):
        log_odds[rows] += tree.log_probabilities(nodes[rows]).gather(1, tokens[rows, None])[:, 0]
    return dict(zip(map(tree.record, fit.edges), log_odds.tolist(), strict=True))


def likely_fragments(model: Model, log_odds: Mapping[TokenIds, float]) -> tuple[Fragment, ...]:
    """Return the longest runs of likely edges, the most telling first."""
    runs: dict[TokenIds, list[float]] = {}
    for ids in log_odds:
        chances: list[float] = []
        while (nats := log_odds.get(ids[: len(ids) - len(chances)], 0)) > 0:
            chances.append(_AT_BEST - (_AT_BEST - _BARELY) * math.exp(-nats / _NATS))
        if len(chances) >= _LEAST_PAIRS:
            run = ids[-len(chances) - 1 :]
            runs[run] = max(runs.get(run, []), chances, key=sum)
    kept: list[TokenIds] = []
    pairs: set[tuple[int, int]] = set()
    for run in sorted(runs, key=lambda run: -sum(runs[run])):
        # One that mostly repeats a better one competes with it, and so is probably wrong.
        if len((own := set(pairwise(run))) - pairs) > len(own) / 2:
            kept.append(run)
            pairs |= own
    return tuple(
        Fragment(ids=run, text=model.decode(run), confidence=fmean(runs[run])) for run in kept
    )
