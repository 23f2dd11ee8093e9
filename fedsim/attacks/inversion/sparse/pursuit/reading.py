"""A guess at a record, with the evidence for each of its tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.toolkit.prefix_tree import TokenIds


@dataclass(frozen=True)
class Reading:
    """A start, and the tokens read after it.

    Attributes:
        ids: All its tokens.
        beam: Its start's number.
        gains: For each token that was read, its term's log-likelihood ratio plus its ln p.
        score: Their sum, with ln p counted only in part. In full it would steer the search toward
            whatever the model likes to write.
        product: Of those tokens' terms with the residual, for a record of the usual weight.
        energy: Of those terms.
        tries: How often tokens have been proposed in vain for its next place.
    """

    ids: TokenIds
    beam: int = 0
    gains: tuple[float, ...] = ()
    score: float = 0
    product: float = 0
    energy: float = 0
    tries: int = 0

    @property
    def log_odds(self) -> float:
        """Of the tokens that were read, against their being absent."""
        return sum(self.gains)

    @property
    def weight(self) -> float:
        """Its record's weight over the usual one. It starts at 1, and follows the evidence."""
        estimate = (presets.WEIGHT_PRIOR + self.product) / (presets.WEIGHT_PRIOR + self.energy)
        return min(max(estimate, presets.LEAST_WEIGHT), presets.MOST_WEIGHT)

    def then(self, token: int, prior: float, product: float, energy: float) -> Self:
        """Return it with one more token, given that one's ln p and its term."""
        longer = replace(self, product=self.product + product, energy=self.energy + energy)
        ratio = longer._likelihood_ratio() - self._likelihood_ratio()
        if ratio < 0:  # the prefix may be wrong, or the token a paraphrase
            ratio = -presets.MISS * math.log1p(-ratio / presets.MISS)
        return replace(
            longer,
            ids=(*self.ids, token),
            gains=(*self.gains, ratio + prior),
            score=self.score + ratio + presets.PRIOR_SHARE * prior,
            tries=0,
        )

    def pieces(self, prompt: TokenIds) -> Iterator["Reading"]:
        """Yield the runs of tokens that stand out, each as a record after `prompt`.

        They lie between valleys in the log-odds. There the reading was lost, and it may have come
        out in another record.
        """
        start = len(self.ids) - len(self.gains)
        first, last, total, peak = 0, 0, 0.0, 0.0
        for end, gain in enumerate((*self.gains, -math.inf), 1):
            if (total := total + gain) > peak:
                last, peak = end, total
            elif total < max(0, peak - presets.VALLEY):
                if peak > presets.PIECE_LOG_ODDS:
                    # The tokens before it gave it its context, and so are often right as well.
                    lead_in = start + first - presets.LEAD_IN if first > presets.LEAD_IN else 0
                    ids = prompt + self.ids[max(lead_in, len(prompt)) : start + last]
                    yield replace(self, ids=ids, gains=self.gains[first:last])
                first, total, peak = end, 0, 0

    def _likelihood_ratio(self) -> float:
        weight = self.weight
        unusual = presets.WEIGHT_PRIOR * (weight - 1) ** 2
        return weight * self.product - (weight**2 * self.energy + unusual) / 2


def evidence(products: Tensor, energies: Tensor) -> tuple[Tensor, Tensor]:
    """Add up terms' products with the residual, and their energies, over the heads.

    In white noise, a term's log-likelihood ratio is its product less half its energy. But after a
    prefix that is not quite right, the term is off by some share of its size, in each head and as
    a whole. That adds to its product's variance, so no one head or token outvotes the others.
    """
    variances = 1 + presets.HEAD_ERROR * energies
    products, energies = (products / variances).sum(1), (energies / variances).sum(1)
    variances = 1 + presets.TERM_ERROR * energies
    return products / variances, energies / variances


def head_weights(products: Tensor, energies: Tensor, weights: Tensor) -> Tensor:
    """Return the likeliest weight of each head's part of some terms, given those of the terms."""
    return (weights[:, None] + presets.HEAD_ERROR * products) / (1 + presets.HEAD_ERROR * energies)
