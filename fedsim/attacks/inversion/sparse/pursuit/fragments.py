"""Runs of tokens that the update confirms, where the search cannot finish their records.

Terms depend mostly on the last few tokens, so a prefix that starts wrongly often falls into a true
record and follows it for a while.
"""

import math
from collections.abc import Iterable
from itertools import groupby, pairwise
from statistics import fmean

from fedsim.attacks.inversion.sparse.pursuit.reading import Reading
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.core.results import Fragment
from fedsim.models.model import Model

_LEAST_PAIRS = 2
# On tuning batches, this share of edges was true: at log-odds of 0, at best, and the nats between.
_BARELY, _AT_BEST, _NATS = 0.6, 0.95, 15.0


def likely_fragments(model: Model, readings: Iterable[Reading]) -> tuple[Fragment, ...]:
    """Return the longest runs of likely tokens, the most telling first."""
    runs: dict[TokenIds, list[float]] = {}
    for reading in readings:
        places = enumerate(reading.gains, len(reading.ids) - len(reading.gains))
        for likely, group in groupby(places, key=lambda place: place[1] > 0):
            ends, gains = zip(*group, strict=True)
            if likely and len(gains) >= _LEAST_PAIRS:
                run = reading.ids[ends[0] - 1 : ends[-1] + 1]
                chances = [_AT_BEST - (_AT_BEST - _BARELY) * math.exp(-g / _NATS) for g in gains]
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
