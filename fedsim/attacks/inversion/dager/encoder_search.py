"""Whole records for an encoder, where no prefix can be tested before the rest is known.

The first block's span gives the tokens at each position. A record made of them misses the second
block's span by less the more of it is right, so changing one position at a time leads to the
records that lie in it.

This local search is fedsim's own, on the subspace test of `attack.py`.
"""

import random
from dataclasses import dataclass, field
from itertools import combinations
from typing import TypeAlias

import torch
from torch import Tensor

from fedsim.attacks.base import Observation
from fedsim.attacks.inversion.dager.last_token import Reconstruction
from fedsim.attacks.toolkit.layers import input_span
from fedsim.attacks.toolkit.span_tokens import pair_distances
from fedsim.attacks.toolkit.subspace import InputSpan
from fedsim.core.results import Sentence
from fedsim.models.families.base import Encoder

_Options: TypeAlias = list[list[int]]  # the tokens to try at each position
_PATIENCE, _THOROUGH_FROM = 5, 3  # fruitless rounds of restarts
_LEAST_SHARE = 0.04
_RANK_SLACK = 4  # states too faint to count in the rank
_MOST_SWEEPS = 6
_CLEAR_DISTANCE = 1e-4  # of a record, over that of its tokens drawn at random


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
    distances = pair_distances(model, token_span, bag)
    # A token in the bag is somewhere, and others that fit as well as it does are there too.
    occurs = distances <= (10 * distances.amin(1, keepdim=True)).clamp(min=tolerance)
    likely = occurs & (_position_shares(observation, bag, occurs) > _LEAST_SHARE)
    inner = ~torch.isin(bag, torch.tensor([first, last]))

    def options(pairs: Tensor, end: int) -> _Options:
        tokens = (bag[column & inner].tolist() for column in pairs.T[1:end])
        return [[first], *tokens, [last]]

    search = _Search(adapter, span, tolerance)
    nearest: dict[int, tuple[float, tuple[int, ...]]] = {}
    idle = 0
    while idle < _PATIENCE and search.explained < span.rank:
        idle += 1
        ends = (occurs if idle == _PATIENCE else likely)[bag == last].any(0).nonzero().flatten()
        for end in ends.tolist():
            every = options(occurs, end)
            if not (2 <= end <= span.rank - search.explained + _RANK_SLACK and all(every)):
                continue
            few = [some or tokens for some, tokens in zip(options(likely, end), every, strict=True)]
            thorough = idle >= _THOROUGH_FROM
            # A near miss is often a true record at the wrong length, so it is tried at the others.
            by_length = sorted(nearest.keys() - {end}, key=lambda other: abs(other - end))
            others = [nearest[other][1][:-1] for other in by_length[:2]]
            for start in ((), *(others if idle == _PATIENCE else ())):
                distance, ids, exact = search.descend(few, every if thorough else None, start[:end])
                if exact and ids not in search.found:
                    search.found.append(ids)
                    nearest = {e: n for e, n in nearest.items() if e != end and _unlike(n[1], ids)}
                    idle = 0
                    break
                if not exact:
                    nearest[end] = min(nearest.get(end, (distance, ids)), (distance, ids))

    complete = search.explained >= span.rank
    records = [(ids, search.confirms(ids)) for ids in search.found]
    missing = span.rank - search.explained
    for _, ids in sorted(nearest.values()):
        if missing > len(ids) / 2:
            records.append((ids, False))
            missing -= len(ids)
    sentences = (Sentence(ids=ids, text=model.decode(ids), verified=sure) for ids, sure in records)
    return Reconstruction(tuple(sentences), complete)


def _unlike(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(set(enumerate(one)) & set(enumerate(other))) <= len(one) / 2


def _position_shares(observation: Observation, bag: Tensor, occurs: Tensor) -> Tensor:
    """Return how much of each token's gradient lies at each position, or ones if that is frozen.

    A repeated token joins positions, so the span also admits pairs that never occurred. But a
    position's row is the sum of the gradients that its tokens' rows hold, which a regression shows.
    """
    adapter, update = observation.model.adapter, observation.update
    if not (adapter.positions and adapter.positions in update and adapter.embedding in update):
        return torch.ones(occurs.shape)
    tokens, positions = update[adapter.embedding][bag].double(), update[adapter.positions].double()
    positions = positions[adapter.first_position :]
    sizes = tokens.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return (positions[: occurs.shape[1]] @ torch.linalg.pinv(tokens / sizes)).T / sizes


@dataclass
class _Search:
    adapter: Encoder
    span: InputSpan
    tolerance: float
    found: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def explained(self) -> int:
        return sum(map(len, self.found))

    def confirms(self, ids: tuple[int, ...]) -> bool:
        """Whether every state lies in the span. With one token wrong or missing, most still do."""
        return bool(self.span.distance(self._states(torch.tensor([ids]))).max() < self.tolerance)

    def descend(
        self, few: _Options, every: _Options | None, start: tuple[int, ...]
    ) -> tuple[float, tuple[int, ...], bool]:
        """Return the distance and tokens of a record that no one change improves, and if it fits.

        It is made from the `few` likely tokens, and from `every` possible one if those fail. The
        search begins from `start`, continued at random.
        """
        used = {pair for ids in self.found for pair in enumerate(ids)}
        # The records found already attract every search, so keep away from them at first.
        fresh = [
            [token for token in tokens if (position, token) not in used] or tokens
            for position, tokens in enumerate(few)
        ]
        record = torch.tensor([random.choice(tokens) for tokens in fresh])
        best = chance = float(self._raw_distance(record[None]))
        record[: len(start)] = torch.tensor(start, dtype=torch.long)
        exhausted = None
        for allowed in filter(None, (fresh, few, every)):
            if allowed == exhausted:  # as `few` is `fresh` until a record is found
                continue
            for _ in range(_MOST_SWEEPS):
                before = best
                record, best = self._sweep(record, allowed)
                distance = float(self.span.distance(self._states(record[None])).log().mean().exp())
                if distance < self.tolerance or best < _CLEAR_DISTANCE * chance:
                    return best, tuple(record.tolist()), True
                if best >= before * (1 - 1e-3):
                    exhausted = allowed if best >= before else None
                    break
        return best, tuple(record.tolist()), False

    def _sweep(self, record: Tensor, allowed: _Options) -> tuple[Tensor, float]:
        """Give each position its best token in turn, and then try swapping two of them."""
        for position, tokens in enumerate(allowed):
            if len(tokens) > 1:
                candidates = record.repeat(len(tokens), 1)
                candidates[:, position] = torch.tensor(tokens)
                record = candidates[self._raw_distance(candidates).argmin()]
        ids = record.tolist()
        swaps = [
            [i, j]
            for i, j in combinations(range(1, len(ids) - 1), 2)
            if j == i + 1 or (ids[i] in allowed[j] and ids[j] in allowed[i])
        ]
        candidates = record.repeat(len(swaps) + 1, 1)
        for candidate, pair in zip(candidates[1:], swaps, strict=True):
            candidate[pair] = record[pair].flip(0)
        least, index = self._raw_distance(candidates).min(0)
        return candidates[index], float(least)

    def _raw_distance(self, records: Tensor) -> Tensor:
        """The states' mean distance from the span, unsquared so that wrong tokens weigh less."""
        return (self._states(records) @ self.span.null).norm(dim=-1).mean(1)

    def _states(self, records: Tensor) -> Tensor:
        embedded = self.adapter.embed(records, torch.arange(records.shape[1]))
        return self.adapter.run_block(0, self.adapter.first_norm(embedded))
