"""Whole records for an encoder, where no prefix can be tested before the rest is known.

The first block's span gives the tokens at each position. A record made of them misses the second
block's span by less the more of it is right, so changing one position at a time leads to the
records that lie in it.
"""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedsim.attacks.base import Observation
from fedsim.attacks.layers import input_span
from fedsim.attacks.sequences.endings import Reconstruction
from fedsim.attacks.sequences.vocabulary import pair_misfits
from fedsim.attacks.subspace import InputSpan
from fedsim.guess import Sentence
from fedsim.models.adapter import Encoder

_PATIENCE = 4  # fruitless rounds of restarts
_MOST_SWEEPS = 6
_CLEAR_MISFIT = 1e-4  # of a record, over that of its tokens drawn at random


def assemble_records(
    observation: Observation, token_span: InputSpan, bag: Tensor, *, tolerance: float
) -> Reconstruction | None:
    """Return the records, or None if the second block's update shows no span."""
    model, adapter = observation.model, observation.model.adapter
    assert isinstance(adapter, Encoder)
    # In the last block only the first token has a gradient.
    if len(adapter.blocks) < 3 or not (span := input_span(observation, 1, "attention_in")):
        return None
    first, last = model.encode("")
    misfits = pair_misfits(model, token_span, bag)
    # A token in the bag is somewhere, and others that fit as well as it does are there too.
    occurs = misfits <= (10 * misfits.amin(1, keepdim=True)).clamp(min=tolerance)
    inner = ~torch.isin(bag, torch.tensor([first, last]))
    options = [[first], *(bag[column & inner].tolist() for column in occurs.T[1:])]
    longest = next((n for n, tokens in enumerate(options) if not tokens), len(options))
    ends = [n for n in occurs[bag == last].any(0).nonzero().flatten().tolist() if 2 <= n <= longest]

    search = _Search(adapter, span, tolerance)
    nearest: dict[int, tuple[float, tuple[int, ...]]] = {}
    idle = 0
    while idle < _PATIENCE and search.explained < span.rank:
        idle += 1
        for end in ends:
            misfit, ids, exact = search.descend([*options[:end], [last]])
            if exact and ids not in search.found:
                search.found.append(ids)
                idle = 0
            elif not exact:
                nearest[end] = min(nearest.get(end, (misfit, ids)), (misfit, ids))

    complete = search.explained >= span.rank
    records = [(ids, True) for ids in search.found]
    missing = span.rank - search.explained
    for _, ids in sorted(nearest.values()):
        if missing > len(ids) / 2:
            records.append((ids, False))
            missing -= len(ids)
    sentences = (Sentence(ids=ids, text=model.decode(ids), verified=sure) for ids, sure in records)
    return Reconstruction(tuple(sentences), complete)


@dataclass
class _Search:
    adapter: Encoder
    span: InputSpan
    tolerance: float
    found: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def explained(self) -> int:
        return sum(map(len, self.found))

    def descend(self, options: list[list[int]]) -> tuple[float, tuple[int, ...], bool]:
        """Return the misfit and tokens of a record that no one change improves, and if it fits."""
        used = {pair for ids in self.found for pair in enumerate(ids)}
        # The records found already attract every search, so keep away from them at first.
        fresh = [
            [token for token in tokens if (position, token) not in used] or tokens
            for position, tokens in enumerate(options)
        ]
        record = torch.tensor([random.choice(tokens) for tokens in fresh])
        best = chance = float(self._distance(record[None]))
        for allowed in (fresh, options) if self.found else (options,):
            for _ in range(_MOST_SWEEPS):
                before = best
                for position, tokens in enumerate(allowed):
                    if len(tokens) > 1:
                        rivals = record.repeat(len(tokens), 1)
                        rivals[:, position] = torch.tensor(tokens)
                        distance, index = self._distance(rivals).min(0)
                        record, best = rivals[index], float(distance)
                if best >= before * (1 - 1e-3):
                    break
        misfit = float(self.span.misfit(self._states(record[None])).log().mean().exp())
        exact = misfit < self.tolerance or best < _CLEAR_MISFIT * chance
        return best, tuple(record.tolist()), exact

    def _distance(self, records: Tensor) -> Tensor:
        """The states' mean distance from the span, unsquared so that wrong tokens weigh less."""
        return (self._states(records) @ self.span.null).norm(dim=-1).mean(1)

    def _states(self, records: Tensor) -> Tensor:
        embedded = self.adapter.embed(records, torch.arange(records.shape[1]))
        return self.adapter.run_block(0, self.adapter.first_norm(embedded))
