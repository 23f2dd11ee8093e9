"""Extending prefixes by the tokens whose terms the residual holds.

One forward pass *proposes* a few tokens from the whole vocabulary, and their own terms *confirm*
one. A prefix with a wrong start often falls into the middle of a true record, and explains its
terms in part. So a token may also take the place of a *competing term*: the same token after a
similar prefix. The best unconfirmed candidates are followed too, as the next token may be clear.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fit import Fit
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree, standardized
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import Edge
from fedsim.attacks.toolkit.terms import Terms

_AT_ONCE = 32
_ALWAYS = 1e3  # a bonus with which a token is sure to be proposed


class _Tip(NamedTuple):
    """A prefix to extend.

    Attributes:
        node: Its node.
        live: Whether its own last edge was just found, so that it probably goes on.
        weight: That of its record, as far as it is known.
        surprise: −ln p of its last edges, as far as they are too faint to confirm.
        retry: Whether its first proposals were in vain.
        deficit: The cumulative log-odds against its last edges, as in a sequential test.
        score: For an unconfirmed candidate, how well its last edges fit.
    """

    node: int
    live: bool
    weight: float = 0
    surprise: float = 0
    retry: bool = False
    deficit: float = 0
    score: float = 0


class _Candidates(NamedTuple):
    """Proposed tokens. All but their terms, `raw`, have the shape (tips, proposals).

    `replaces` is the share of a candidate's term that a competing one explains.
    """

    tokens: Tensor
    raw: Terms
    priors: Tensor
    energy: Tensor
    log_odds: Tensor
    replaces: Tensor


class Growth:
    """One pass's growth, which adds to a fit."""

    def __init__(self, tree: TermTree, fit: Fit, *, one_weight: bool, longest: int) -> None:
        self._tree, self._fit, self._one_weight, self._longest = tree, fit, one_weight, longest
        self._unconfirmed: dict[Edge, float] = {}
        self._tried: defaultdict[int, list[int]] = defaultdict(list)
        for node, token in fit.edges:
            self._tried[node].append(token)

    def run(
        self, starts: Iterable[int], ends: Iterable[int], deadline: Deadline, *, lookahead: int = 0
    ) -> None:
        """Look for new branches at `starts`, and for how the prefixes at `ends` go on.

        `lookahead` is how often to follow unconfirmed candidates, once the confirmed run out.
        """
        live = dict.fromkeys(starts, False) | dict.fromkeys(ends, True)
        waiting = [_Tip(*pair) for pair in live.items()]
        while waiting and deadline.left():
            tips, waiting = waiting[:_AT_ONCE], waiting[_AT_ONCE:]
            waiting += self._step(tips)
            if lookahead and len(waiting) < _AT_ONCE // 4:
                lookahead -= 1
                waiting += self._best_unconfirmed()

    def _best_unconfirmed(self) -> list[_Tip]:
        scores, self._unconfirmed = self._unconfirmed, {}
        best = sorted(scores, key=lambda edge: -scores[edge])[: presets.UNCONFIRMED]
        pairs = zip(self._tree.extend(best), best, strict=True)
        return [_Tip(node, False, score=scores[edge]) for node, edge in pairs]

    def _note_unconfirmed(
        self, tips: list[_Tip], found: _Candidates, taken: list[tuple[int, int]]
    ) -> None:
        """Keep the best tokens that were not taken, where none was clear."""
        for row, tip in enumerate(tips):
            if self._has_room(tip) and found.log_odds[row].max() < presets.TO_FORK:
                # At its full weight, ln p would favor whatever the model likes to write.
                scores = found.log_odds[row] - found.priors[row] / 2 + tip.score / 2
                if tip.live:
                    scores += presets.LIVE_BONUS
                for choice in scores.topk(2).indices.tolist():
                    if (row, choice) not in taken:
                        self._unconfirmed[tip.node, int(found.tokens[row, choice])] = float(
                            scores[choice]
                        )

    def _has_room(self, tip: _Tip) -> bool:
        return len(self._tree.paths[tip.node]) + 1 < self._longest

    def _step(self, tips: list[_Tip]) -> list[_Tip]:
        """Add the tokens that are confirmed after some prefixes, and return those to extend."""
        fit, found, usual = self._fit, self._candidates(tips), self._usual_weights(tips)
        faint = usual.where(usual > 0, fit.unit_weight)[:, None] ** 2 * found.energy < presets.FAINT
        surprise = (
            torch.tensor([[tip.surprise] for tip in tips]) + presets.LEAST_SURPRISE - found.priors
        )
        taken, again = [], []
        for row, tip in enumerate(tips):
            odds, order = found.log_odds[row].sort(descending=True)
            first = odds[0] > (presets.TO_GO_ON if tip.live else presets.TO_START)
            forks = int((odds[: presets.MOST_FORKS] > presets.TO_FORK + odds[0] / 2).sum())
            # A token that the model expects leaves almost nothing. Only the one after it can tell.
            expected = faint[row] & (surprise[row] < presets.MOST_SURPRISE)
            trusted = order[(odds > presets.TO_GO_ON) & expected[order]]
            chosen = {*order[: max(int(first), forks)].tolist(), *trusted[:1].tolist()}
            taken += [(row, choice) for choice in chosen]
            sure = (
                odds[0] > presets.TO_START or found.priors[row, order[0]] > -presets.LEAST_SURPRISE
            )
            sure |= first and found.replaces[row, order[0]] > presets.SIMILAR
            if tip.live and not (tip.retry or tip.surprise or sure):
                again.append(tip._replace(retry=True))
        self._note_unconfirmed(tips, found, taken)
        if not taken:
            return again
        edges = [(tips[row].node, int(found.tokens[row, choice])) for row, choice in taken]
        fit.add_edges(edges, found.raw[[row * presets.PROPOSALS + choice for row, choice in taken]])

        onward: dict[Edge, _Tip] = {}
        for place, edge, weight in zip(
            taken, edges, fit.weights[-len(edges) :].tolist(), strict=True
        ):
            tip, full = tips[place[0]], float(usual[place[0]]) or max(weight, 0)
            deficit = max(tip.deficit + presets.DEFICIT_EACH - float(found.log_odds[place]), 0)
            if not self._has_room(tip) or deficit > presets.MOST_DEFICIT:
                continue
            ahead = _Tip(0, True, full, deficit=deficit)
            if faint[place]:
                if (
                    surprise[place] < presets.MOST_SURPRISE
                    or found.log_odds[place] > presets.TO_GO_ON / 2
                ):
                    onward[edge] = ahead._replace(
                        weight=tip.weight, surprise=float(surprise[place])
                    )
            elif weight > presets.TO_FOLLOW * full:
                onward[edge] = ahead._replace(weight=min(full, (full + weight) / 2))
            elif found.replaces[place] > presets.SIMILAR:
                onward[edge] = ahead
        nodes = self._tree.extend(list(onward))
        return again + [t._replace(node=n) for n, t in zip(nodes, onward.values(), strict=True)]

    def _candidates(self, tips: list[_Tip]) -> _Candidates:
        """Propose tokens after each prefix, and weigh each by its own term."""
        tree, fit, residual = self._tree, self._fit, self._fit.residual()
        nodes = torch.tensor([tip.node for tip in tips])
        priors = tree.log_probabilities(nodes)
        slopes = standardized(tree.slopes(nodes, fit.whitening.direction(residual)))
        # After a try in vain, the model's own guess counts for less.
        trust = [
            [presets.SLOPE_WEIGHT if tip.retry else presets.FIRST_SLOPE_WEIGHT] for tip in tips
        ]
        scores = torch.tensor(trust) * slopes + priors
        likeliest = priors.topk(2)
        expected = likeliest.values > presets.LEAST_SURPRISE - presets.MOST_SURPRISE
        scores.scatter_add_(1, likeliest.indices, expected * _ALWAYS)
        known, known_tokens, similarity = self._similar_edges(nodes)
        # The residual no longer shows a token that a competing term explains.
        near, which = similarity.topk(min(2, len(known)))
        scores.scatter_add_(1, known_tokens[which], (near > presets.SIMILAR) * _ALWAYS)
        for row, tip in enumerate(tips):
            scores[row, self._tried[tip.node]] = -torch.inf
        tokens = scores.topk(presets.PROPOSALS).indices
        for tip, row in zip(tips, tokens.tolist(), strict=True):
            self._tried[tip.node] += row

        white = fit.whitening.terms(raw := tree.layer_terms(nodes, tokens))
        products, energy = white.products(residual), white.dot(white).clamp(min=1e-20)
        if not fit.unit_weight:
            clearest = (products / energy.sqrt()).topk(presets.PROPOSALS).indices
            fit.unit_weight = max(float((products / energy)[clearest].median()), 1e-15)
        # A weight near its record's tells a token from a similar one of another size.
        usual = self._usual_weights(tips).repeat_interleave(presets.PROPOSALS)
        weight = (products / energy).clamp(0.7 * usual, (1.1 * usual).where(usual > 0, torch.inf))
        gain, replaces = 2 * weight * products - weight**2 * energy, torch.zeros_like(products)
        if len(known):
            near, which = similarity[:, None].where(tokens[..., None] == known_tokens, -2).max(2)
            competing = known[which.flatten()]
            overlap = white.dot(fit.terms[competing]).clamp(min=0).where(near.flatten() > -1, 0)
            theirs = fit.energies[competing].clamp(min=1e-20)
            freed = torch.minimum(weight * overlap / theirs, fit.weights[competing])
            gain += 2 * freed * weight * overlap - freed**2 * theirs
            replaces = (freed * overlap / (weight * energy)).nan_to_num(0).clamp(max=1)
        # The competing term has already paid for the token's surprise.
        priors = priors.gather(1, tokens).flatten()
        figures = priors, energy, gain / 2 + priors * (1 - replaces), replaces
        return _Candidates(tokens, raw, *(values.view_as(tokens) for values in figures))

    def _usual_weights(self, tips: list[_Tip]) -> Tensor:
        unit_weight = self._fit.unit_weight
        return torch.tensor([float(unit_weight if self._one_weight else t.weight) for t in tips])

    def _similar_edges(self, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows and tokens of edges with weight, and their prefixes' cosines to nodes."""
        rows = (self._fit.weights > 0.1 * self._fit.unit_weight).nonzero().flatten()
        prefixes, tokens = torch.tensor(self._fit.edges, dtype=torch.long).view(-1, 2)[rows].T
        states = self._tree.states(torch.cat([nodes, prefixes]))
        states = normalize(states - states.median(0).values, dim=1)
        ours, theirs = states.split([len(nodes), len(rows)])
        return rows, tokens, (ours @ theirs.T).masked_fill(nodes[:, None] == prefixes, -1)
