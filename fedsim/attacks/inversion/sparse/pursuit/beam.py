"""The grower: a beam search from each start, for the tokens whose terms the residual holds.

One forward pass *proposes* a few tokens from the whole vocabulary, and each is then weighed by its
own term. A reading has a residual of its own, from which its terms are subtracted as it grows, so
it cannot repeat the largest one. It does not stop at a miss. A term depends mostly on the last few
tokens, so after a wrong word, or from a wrong start, a reading often falls into a true record. It
is given up only once it is far below its beam's best, and that best is the answer.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree, standardized
from fedsim.attacks.inversion.sparse.pursuit.reading import Reading, evidence, head_weights
from fedsim.attacks.inversion.sparse.pursuit.whitening import HeadWhitening
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.terms import Terms

_AT_ONCE = 256  # terms


class _Step(NamedTuple):
    """A way on from one of the tips.

    Attributes:
        reading: With one more token, or as it was, to be given the next best proposals.
        tip: That tip's row.
        term: The row of the new token's term, if there is one.
    """

    reading: Reading
    tip: int
    term: int | None


class _Phrases:
    """Notices beams that end in the same few tokens, and so are at one place in one record."""

    def __init__(self) -> None:
        self._best: dict[TokenIds, Reading] = {}
        self._wins: set[tuple[int, int]] = set()

    def admit(self, reading: Reading) -> bool:
        """Whether it may go on, or would only read again what a better beam has read."""
        if len(reading.gains) < presets.PHRASE:
            return True
        other = self._best.get(phrase := reading.ids[-presets.PHRASE :], reading)
        ours, theirs = (sum(each.gains[-presets.PHRASE :]) for each in (reading, other))
        # Only their first meeting tells whose prefix is better. Later on, both fit alike.
        if (
            other.beam != reading.beam
            and theirs > 0
            and (reading.beam, other.beam) not in self._wins
        ):
            if theirs > ours:
                return False
            self._wins.add((reading.beam, other.beam))
        self._best[phrase] = reading
        return True


@dataclass(frozen=True)
class Grower:
    """Reads one residual. A subclass can constrain what is read, through the last three methods.

    Attributes:
        tree: The dictionary.
        whitening: The coordinates of `residual`.
        residual: What the records that are subtracted leave of the update.
        unit_weight: The usual weight of a record in it, or 0 until that is known.
        longest: The most tokens in a reading.
        ending: The tokens with which a template closes every record, if it does.
    """

    tree: TermTree
    whitening: HeadWhitening
    residual: Tensor
    unit_weight: float
    longest: int
    ending: TokenIds

    def read(
        self,
        starts: Sequence[TokenIds],
        deadline: Deadline,
        *,
        width: int = presets.BEAM_WIDTH,
        keep: Collection[int] = (),
    ) -> list[Reading]:
        """Return the best reading from each start. The tree forgets all nodes but `keep`."""
        best = [Reading(ids, beam) for beam, ids in enumerate(starts)]
        tips = [reading for reading in best if not self._ended(reading)]
        nodes = self.tree.nodes_of([tip.ids for tip in tips])
        residuals = self.residual.expand(len(tips), -1, -1, -1)
        phrases = _Phrases()
        while tips and deadline.left():
            self.tree.keep_only([*keep, *nodes])
            steps, terms, weights = self._steps(tips, torch.tensor(nodes), residuals)
            for reading in filter(self._is_whole, (step.reading for step in steps)):
                best[reading.beam] = max(best[reading.beam], reading, key=lambda r: r.score)
            steps = list(self._survivors(steps, best, phrases, width))
            grown = [step for step in steps if step.term is not None]
            stayed = [step for step in steps if step.term is None]
            tips = [step.reading for step in grown + stayed]
            residuals, rows = residuals[[s.tip for s in grown + stayed]], [s.term for s in grown]
            self.whitening.subtract(residuals[: len(grown)], terms[rows], weights[rows])
            edges = [(nodes[step.tip], step.reading.ids[-1]) for step in grown]
            nodes = self.tree.extend(edges) + [nodes[step.tip] for step in stayed]
        return best

    def without(self, records: Sequence[TokenIds]) -> Self:
        """Return a grower whose residual has nothing left along these records' terms."""
        residual, tree = self.residual.clone()[None], self.tree
        paths = [tree.edges_to(last, given=tree.given) for last in tree.last_edges(records)]
        for edges in zip_longest(*paths):  # place by place, as neighbors' terms overlap
            terms = self.whitening.terms(tree.edge_terms(list(dict.fromkeys(filter(None, edges)))))
            by_head = self._compare(terms, residual)
            products, energies = evidence(*by_head)
            weights = head_weights(*by_head, products / (energies + 1))
            residual -= self.whitening.total(terms, self.unit_weight * weights)
        return replace(self, residual=residual[0])

    def share_left(self, log_odds: Iterable[float]) -> float:
        """Return about how much of the residual's energy readings of these log-odds leave."""
        return max(1 - 2 * sum(log_odds) / self.residual.numel(), presets.ROUGHLY_LEFT)

    def slopes(self, nodes: Tensor) -> Tensor:
        """Return every token's product after each node, in standard deviations of them all."""
        return standardized(self.tree.slopes(nodes, self.whitening.push(self.residual[None])))

    def weigh(self, nodes: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the product and the energy of each token's term. Tokens are (nodes, choices)."""
        found, rows = [], -(-_AT_ONCE // tokens.shape[1])
        for some in zip(nodes.split(rows), tokens.split(rows), strict=True):
            terms = self.whitening.terms(self.tree.layer_terms(*some))
            found.append(torch.stack(self.whitening.compare(terms, self.residual[None])).sum(2))
        products, energies = torch.cat(found, 1).view(2, *tokens.shape)
        return products, energies.clamp(min=1e-30)

    def clear_weight(self, starts: Sequence[TokenIds]) -> float:
        """Return the weight of the clearest tokens after these starts, which is a record's."""
        nodes = torch.tensor(self.tree.nodes_of(starts))
        scores = presets.SLOPE_WEIGHT * self.slopes(nodes) + self.tree.log_probabilities(nodes)
        products, energies = self.weigh(nodes, scores.topk(presets.PROPOSALS).indices)
        clearest = (products / energies.sqrt()).flatten().topk(presets.PROPOSALS).indices
        return max(float((products / energies).flatten()[clearest].median()), 1e-15)

    def _steps(
        self, tips: list[Reading], nodes: Tensor, residuals: Tensor
    ) -> tuple[list[_Step], Terms, Tensor]:
        """Return the ways on, and the new tokens' whitened terms with a weight for each head."""
        priors, each = self.tree.log_probabilities(nodes), presets.PROPOSALS
        slopes = standardized(self.tree.slopes(nodes, self.whitening.push(residuals)))
        proposals = self._proposals(tips, presets.SLOPE_WEIGHT * slopes + priors)
        tokens = torch.tensor([[*some, *[0] * each][:each] for some in proposals])
        terms = self.whitening.terms(self.tree.layer_terms(nodes, tokens))
        by_head = self._compare(terms, residuals)
        figures = torch.stack([priors.gather(1, tokens).flatten(), *evidence(*by_head)], 1).tolist()
        steps, weights = [], [0.0] * len(terms)
        for row, (tip, some) in enumerate(zip(tips, proposals, strict=True)):
            for term, token in enumerate(some[:each], row * each):
                steps.append(_Step(longer := self._longer(tip, token, *figures[term]), row, term))
                weights[term] = longer.weight
            if len(some) > each:
                steps.append(_Step(replace(tip, tries=tip.tries + 1), row, None))
        likeliest = head_weights(*by_head, torch.tensor(weights)).clamp(min=0)
        return steps, terms, self.unit_weight * likeliest

    def _survivors(
        self, steps: list[_Step], best: list[Reading], phrases: _Phrases, width: int
    ) -> Iterator[_Step]:
        """Yield the steps to take, at most `width` that grow in each beam."""

        def standing(step: _Step) -> float:
            reading, peak = step.reading, best[step.reading.beam].score
            deficit = peak - reading.score + presets.TRY_COST * reading.tries
            return min(peak, presets.EARNED_DEFICIT) - deficit

        widths, leaders = Counter[tuple[int, bool]](), dict[int, float]()
        for step in sorted(steps, key=standing, reverse=True):
            if standing(step) < -presets.MOST_DEFICIT or widths.total() == presets.BEAMS * width:
                return
            # Tips that stay have places of their own, or likely tokens would crowd out rare ones.
            reading, stays = step.reading, step.term is None
            full = widths[reading.beam, stays] == (presets.RETRIED if stays else width)
            behind = leaders.setdefault(reading.beam, standing(step)) - standing(step)
            if full or behind > presets.BEAM_MARGIN or self._ended(reading):
                continue
            if phrases.admit(reading):
                widths[reading.beam, stays] += 1
                yield step

    def _compare(self, terms: Terms, residuals: Tensor) -> tuple[Tensor, Tensor]:
        products, energies = self.whitening.compare(terms, residuals)
        return self.unit_weight * products, self.unit_weight**2 * energies

    def _ended(self, reading: Reading) -> bool:
        closed = bool(self.ending) and reading.ids[-len(self.ending) :] == self.ending
        return closed or len(reading.ids) >= self.longest

    def _proposals(self, tips: list[Reading], scores: Tensor) -> list[list[int]]:
        """Return the tokens that each tip has not tried, the best first: enough for two tries."""
        tried = [tip.tries * presets.PROPOSALS for tip in tips]
        ranked = scores.topk(min(max(tried) + 2 * presets.PROPOSALS, scores.shape[1])).indices
        return [tokens[count:] for tokens, count in zip(ranked.tolist(), tried, strict=True)]

    def _longer(
        self, tip: Reading, token: int, prior: float, product: float, energy: float
    ) -> Reading:
        return tip.then(token, prior, product, energy)

    def _is_whole(self, reading: Reading) -> bool:
        """Whether a record may end here."""
        return True
