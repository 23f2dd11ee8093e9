"""Growing a decoder's prefixes one position at a time, by the subspace test of `attack.py`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.attacks.inversion.dager.tree import SpanTree
from fedsim.attacks.toolkit.blocks import KeyValues, attend, attend_one, run_blocks
from fedsim.attacks.toolkit.deadline import time_left
from fedsim.attacks.toolkit.prefix_tree import ROOT
from fedsim.attacks.toolkit.subspace import InputSpan
from fedsim.models.families.base import Attention, Role
from fedsim.models.model import Model

_MOST_EXCESS = 1.15  # prefixes over the rank, past which the test lets false ones through
_PREFIXES_AT_ONCE = 32
_ROUGH_DIRECTIONS = 32
# A token said twice looks much like the token said once, which is in the span.
_REPEAT_PENALTY = 8.0
# A candidate passes the prefilter with a distance this small, or this far below the usual one.
_PREFILTER_DISTANCE, _PREFILTER_RATIO = 50.0, 1 / 20
_WIDEST, _NEAR_TIE = 10.0, 2.0  # times the tolerance; times the best sibling's distance
_BEAM = 3


class _Step(NamedTuple):
    """The candidates at one position: the prefix that each extends, and its distance.

    `penalized` is larger for a repeated token, and `cost` sums the log distances since the start.
    """

    prefix: Tensor
    distance: Tensor
    penalized: Tensor
    cost: Tensor
    first: bool


@dataclass(frozen=True)
class PrefixSearch:
    """Extends prefixes by the tokens whose activations lie in the layers' spans.

    Attention mixes a token with all before it, so the first block's attention output already
    identifies a whole prefix. It is cheap enough to compute for every token after every prefix,
    and serves as a prefilter. Deeper layers then confirm the few that pass.

    Attributes:
        model: The global model.
        tokens: The tokens to build from, shape (bag,).
        prefilter: The span of the first block's attention output. Without it, all go on.
        deeper: The spans of deeper layers' inputs, by block and role.
    """

    model: Model
    tokens: Tensor
    prefilter: InputSpan | None
    deeper: Mapping[tuple[int, Role], InputSpan]

    @property
    def rank(self) -> int:
        """The number of prefixes that the spans show."""
        return (
            self.prefilter.rank
            if self.prefilter
            else max(span.rank for span in self.deeper.values())
        )

    @property
    def most(self) -> int:
        """Growth stops at this many prefixes, or a weak signal would grow them forever."""
        return int(_MOST_EXCESS * self.rank) + 8

    def grow(self, tolerance: float) -> tuple[SpanTree, float]:
        """Return the prefixes within `tolerance`, and the least distance that was turned down."""
        tree, nearest_miss = SpanTree(), torch.inf

        def within(step: _Step) -> Tensor:
            nonlocal nearest_miss
            misses = step.penalized[step.penalized >= tolerance]
            nearest_miss = min([nearest_miss, *misses.tolist()])
            return step.penalized < tolerance

        self._extend(tree, within, tolerance, most=self.most)
        return tree, nearest_miss

    def grow_widely(self, tolerance: float, *, longest: int, most: int) -> SpanTree:
        """Return more prefixes than there were, for the last MLP to choose from.

        Text that repeats itself, as code does, has nearly dependent activations. True prefixes
        then miss the span by as much as false ones elsewhere, but still by less than their
        siblings. So a small beam goes on past the tolerance. Records may also start after padding.
        """

        def within_or_in_beam(step: _Step) -> Tensor:
            if step.first:
                return step.distance < tolerance
            nothing = torch.full((int(step.prefix.max()) + 1,), torch.inf)
            best = nothing.scatter_reduce(0, step.prefix, step.distance, "amin")[step.prefix]
            near = (step.distance <= _NEAR_TIE * best) & (step.distance < _WIDEST * tolerance)
            sure = (step.penalized < tolerance / 4) | ((step.distance == best) & (best < tolerance))
            beam = step.cost.where(near & ~sure, torch.inf).argsort()[:_BEAM]
            return sure.index_put((beam,), (near | sure)[beam])

        tree = SpanTree()
        for padding in range(longest if self.model.adapter.positions else 1):
            self._extend(tree, within_or_in_beam, tolerance, most=most, start=padding, end=longest)
        return tree

    def _extend(
        self,
        tree: SpanTree,
        accept: Callable[[_Step], Tensor],
        tolerance: float,
        *,
        most: int,
        start: int = 0,
        end: int | None = None,
    ) -> None:
        """Add the records that begin at one position, until the tree has `most` nodes."""
        adapter, frontier, cost = self.model.decoder, [ROOT], torch.zeros(1)
        first = adapter.start_block(0, adapter.embed(self.tokens[:1], 0), 0)
        empty = first.key[:, :, None][:, :, :0]
        past = [KeyValues(empty, empty)] * (max((block for block, _ in self.deeper), default=0) + 1)
        for position in range(start, end or self.model.max_length):
            prefix, tokens, distances = self._prefilter(past[0], position)
            if not (len(prefix) and time_left()):
                break
            past, deeper_distances = self._advance(past, prefix, tokens, position)
            # The geometric mean, because a true prefix can have a weak gradient in one layer.
            distance = torch.stack([*distances, *deeper_distances]).log().mean(0).exp()
            penalized = distance.clone()
            if position > start:
                repeats = tokens == torch.tensor([tree.edges[node][1] for node in frontier])[prefix]
                if position == 1 and adapter.positions is None:  # its state is exactly the same
                    distance[repeats] = torch.inf
                penalized[repeats] = _REPEAT_PENALTY * distance[repeats]

            cost = cost[prefix] + distance.log()
            accepted = accept(_Step(prefix, distance, penalized, cost, first=position == start))
            if not (count := min(int(accepted.sum()), most - len(tree))):
                break
            order = penalized.where(accepted, torch.inf)
            kept = order.topk(count, largest=False).indices.sort().values
            pairs = zip(prefix[kept].tolist(), tokens[kept].tolist(), strict=True)
            frontier = [tree.add(frontier[index], token) for index, token in pairs]
            cost, found = cost[kept], zip(frontier, distance[kept].tolist(), strict=True)
            tree.misses |= {node: far for node, far in found if far >= tolerance}
            if position == start > 0:
                tree.padding |= dict.fromkeys(frontier, start)
            past = [KeyValues(keys[kept], values[kept]) for keys, values in past]

    def _prefilter(self, past: KeyValues, position: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the prefix index, token and span distance of each candidate that passes."""
        if self.prefilter is None:
            pairs = torch.cartesian_prod(torch.arange(len(past.keys)), self.tokens)
            return pairs[:, 0], pairs[:, 1], []
        adapter = self.model.decoder
        query, key, value = (
            part.transpose(0, 1)
            for part in adapter.start_block(0, adapter.embed(self.tokens, position), position)[1:]
        )
        room = 3 * len(past.keys) + 16 if past.keys.shape[2] else len(self.tokens)
        found, distances, typical = [], [], []
        for start in range(0, len(past.keys), _PREFIXES_AT_ONCE):
            chunk = KeyValues(*(part[start : start + _PREFIXES_AT_ONCE] for part in past))
            attended = attend(query, key, value, chunk)[0].flatten(0, 1)
            # A few null directions rule most out, at a fraction of the full test's cost.
            rough = (attended @ self.prefilter.null[:, -_ROUGH_DIRECTIONS:]).norm(dim=1)
            near = rough.argsort()[: 4 * room].sort().values
            found.append(near + start * len(self.tokens))
            distances.append(self.prefilter.distance(attended[near]))
            typical.append(self.prefilter.distance(attended[:: 1 + len(attended) // 32]))

        distance = torch.cat(distances)
        limit = max(_PREFILTER_DISTANCE, _PREFILTER_RATIO * float(torch.cat(typical).median()))
        count = min(int((distance < limit).sum()), max(room, int((distance < 2).sum())))
        best = distance.topk(count, largest=False).indices.sort().values
        pairs = torch.cat(found)[best]
        return pairs // len(self.tokens), self.tokens[pairs % len(self.tokens)], [distance[best]]

    def _advance(
        self, past: list[KeyValues], prefix: Tensor, tokens: Tensor, position: int
    ) -> tuple[list[KeyValues], list[Tensor]]:
        """Run candidates through the blocks. Return their pasts, and each deeper distance."""
        adapter, extended, distances = self.model.decoder, [], []

        def attention(index: int, heads: Attention) -> Tensor:
            own = KeyValues(*(part[prefix] for part in past[index]))
            pairs = zip(own, (heads.key, heads.value), strict=True)
            extended.append(KeyValues(*(torch.cat([a, b[:, :, None]], 2) for a, b in pairs)))
            return attend_one(heads, own)

        hidden = adapter.embed(tokens, position)
        for index in range(len(past)):
            _, heads, (mlp_input, _, hidden) = run_blocks(
                adapter, hidden, position, attention, [index]
            )
            inputs: dict[Role, Tensor] = {"attention_in": heads.layer_input, "mlp_in": mlp_input}
            for role, vectors in inputs.items():
                if span := self.deeper.get((index, role)):
                    distances.append(span.distance(vectors))
        return extended, distances
