"""The token-bag test: a member's tokens are all among those of the update.

Melis, Song, De Cristofaro and Shmatikov, "Exploiting Unintended Feature Leakage in Collaborative
Learning", IEEE S&P 2019, https://arxiv.org/abs/1805.04049. Ours gives a likelihood ratio, in which
a rare token counts for more.
"""

from collections import Counter

import torch
from scipy.optimize import brentq

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.membership.evidence import evidence
from fedsim.attacks.tokens.bag import read_bag
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess

_RECALL = 0.99  # of the bag, so that one lost token does not clear a member


class MembershipTokens(Attack):
    """Test whether a candidate's tokens are in the update's bag. Rare ones count for more."""

    tests_membership = True

    def run(self, observation: Observation) -> Guess:
        if (bag := read_bag(observation)) is None:
            raise NotApplicable("no trained layer shows the tokens")
        candidates = [set(candidate.ids) for candidate in observation.candidates]
        counts = Counter(token for tokens in candidates for token in tokens)
        seen = torch.isin(torch.tensor(list(counts)), bag.used)
        if seen.all() or not seen.any():
            return Guess(evidence=(0.0,) * len(candidates))

        # Each token's chance of being there anyway, in a batch that would give a bag this large.
        absent = 1 - torch.tensor(list(counts.values())).double() / (len(candidates) + 1)
        size = brentq(lambda n: float((1 - absent**n).sum() - seen.sum()), 0, 1e12, maxiter=500)
        chance = (1 - absent**size).clamp(max=_RECALL)
        ratios = torch.where(seen, _RECALL / chance, (1 - _RECALL) / (1 - chance)).log()
        by_token = dict(zip(counts, ratios.tolist(), strict=True))
        totals = [sum(by_token[token] for token in tokens) for tokens in candidates]
        return Guess(evidence=evidence(torch.tensor(totals)))
