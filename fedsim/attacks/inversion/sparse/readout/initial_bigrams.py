"""How records may begin.

A first token is never predicted, and the edge after it is faint: transformers park attention on
position 0, which gives it a large norm and nearly the same state for every token. So the first two
tokens are proposed together, and judged by the edge that follows them.
"""

from collections import Counter
from statistics import median

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.readout.dictionary import ClosedFormFit
from fedsim.attacks.inversion.sparse.readout.head_prior import HeadPrior
from fedsim.attacks.tokens.bag import Bag
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import ROOT, Edge
from fedsim.models.model import Model


class InitialBigrams:
    """Proposes records' first edges.

    Attributes:
        certain: Tokens that were used and never predicted, so that a record must start with them.
        head: A prior on each edge, if the LM head was trained.
    """

    def __init__(self, model: Model, bag: Bag, head: HeadPrior | None) -> None:
        self._bag, self.head = bag.possible, head
        words = [t for t in bag.unpredicted.tolist() if not model.decode([t])[:1].isspace()]
        marks = set(model.tokenizer.all_special_ids).intersection(bag.used.tolist())
        self._usual = torch.tensor(sorted({*words, *marks}) or bag.used.tolist())[
            : presets.MAX_FIRST_TOKENS
        ]
        self.certain = self._usual[torch.isin(self._usual, bag.used)]

    def propose(self, fit: ClosedFormFit, *, first: bool, widely: bool) -> list[Edge]:
        """Return bigrams to rank. `widely` adds first tokens that do not look like one."""
        cache, bag = fit.cache, self._bag
        words = bag if widely and len(bag) <= presets.MAX_FIRST_TOKENS else self._usual
        roots = torch.tensor(cache.extend([(ROOT, token) for token in words.tolist()]))
        z_score = torch.cat(
            [fit.correlate(x).z_score for x in roots.split(presets.BIGRAMS_AT_ONCE)]
        )
        usual = torch.isin(words, self._usual)[:, None].expand_as(z_score)
        if self.head:
            plausible = self.head.evidence(cache.norm(cache.hidden[roots])) > 0
            plausible[:, self.head.common] = True
            usual = usual & plausible
        # At first a large batch drowns these edges, and the model's own guess is the better guide.
        score = cache.log_probabilities(roots, bag) if first and self.head else z_score
        count = min(
            presets.FIRST_PASS_BIGRAMS if first else presets.LATER_BIGRAMS, int(usual.sum())
        )
        best = score.masked_fill(~usual, -torch.inf).flatten().topk(count).indices
        unfiltered = (
            z_score.flatten().topk(min(presets.UNFILTERED_BIGRAMS, z_score.numel())).indices
        )
        pairs = torch.cat([best, unfiltered]).unique()
        return list(
            zip(roots[pairs // len(bag)].tolist(), bag[pairs % len(bag)].tolist(), strict=True)
        )

    def rank_by_lookahead(
        self, fit: ClosedFormFit, bigrams: list[Edge], deadline: Deadline
    ) -> tuple[list[Edge], float]:
        """Return the bigrams whose next edge is clearest, and the usual weight of that edge."""
        trials: list[tuple[float, Edge, int, float]] = []
        for start in range(0, len(bigrams), presets.BIGRAMS_AT_ONCE):
            if not deadline.left():
                break
            with fit.cache.approximate(
                part := bigrams[start : start + presets.BIGRAMS_AT_ONCE]
            ) as nodes:
                found = fit.correlate(torch.tensor(nodes))
            z_scores, thirds = found.z_score.max(1)
            weights: Tensor = (found.product / found.energy).gather(1, thirds[:, None])[:, 0]
            trials += zip(z_scores.tolist(), part, thirds.tolist(), weights.tolist(), strict=True)

        common = set(self._bag[self.head.common].tolist()) if self.head else set()
        winners: dict[tuple[int, int], Edge] = {}
        kept: Counter[int] = Counter()
        clearest: dict[int, float] = {}
        for z_score, (root, second), third, weight in sorted(trials, reverse=True):
            most = (
                presets.CONTINUATIONS_OF_COMMON_WORD if second in common else presets.CONTINUATIONS
            )
            if z_score > presets.CLEAR_Z and kept[second] < most and (second, third) not in winners:
                winners[second, third] = root, second
                kept[second] += 1
                clearest.setdefault(second, weight)
        # The weight after a common word is the sum of many records'.
        rare = [weight for second, weight in clearest.items() if second not in common]
        return list(winners.values()), median(rare or [*clearest.values(), 0.0][:1])
