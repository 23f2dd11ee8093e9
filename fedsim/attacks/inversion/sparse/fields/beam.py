"""The pursuit's grower, held to known forms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fields.forms import Place
from fedsim.attacks.inversion.sparse.pursuit.beam import Grower
from fedsim.attacks.inversion.sparse.pursuit.reading import Reading
from fedsim.attacks.toolkit.prefix_tree import TokenIds

_SCANNED = 4000  # of the best proposals. Matching the whole vocabulary would cost most of the time


@dataclass(frozen=True)
class FormGrower(Grower):
    """Each beam fills in one form. A reading's log-odds are those of its fields.

    Its score adds those of its fixed tokens.

    Attributes:
        text: From a token to what it adds to a text.
        places: What is left of its form after each reading, by its beam and its tokens.
    """

    text: Callable[[int], str]
    places: dict[tuple[int, TokenIds], Place]

    def _proposals(self, tips: list[Reading], scores: Tensor) -> list[list[int]]:
        ranked, each = scores.topk(min(_SCANNED, scores.shape[1])).indices, presets.PROPOSALS
        options = (self._options(*pair) for pair in zip(tips, ranked.tolist(), strict=True))
        pairs = zip(tips, options, strict=True)
        return [list(islice(some, t.tries * each, (t.tries + 1) * each + 1)) for t, some in pairs]

    def _longer(
        self, tip: Reading, token: int, prior: float, product: float, energy: float
    ) -> Reading:
        place, ids = self.places[tip.beam, tip.ids], (*tip.ids, token)
        if (after := place.past_fixed(token)) is None:
            self.places[tip.beam, ids] = next(place.typings(self.text(token)))
            longer = tip.then(token, prior, product, energy)
            return replace(longer, score=tip.score + longer.gains[-1])
        # A fixed token fits better after the right fields. Its weight is that of all its records.
        self.places[tip.beam, ids], ratio = after, max(product, 0) ** 2 / max(energy, 1e-30) / 2
        return replace(tip, ids=ids, gains=(*tip.gains, 0), score=tip.score + ratio, tries=0)

    def _is_whole(self, reading: Reading) -> bool:
        return any(not place.steps for place in self.places[reading.beam, reading.ids].choices())

    def _options(self, tip: Reading, ranked: list[int]) -> Iterator[int]:
        place = self.places[tip.beam, tip.ids]
        steps = [here.steps[0] for here in place.choices() if here.steps]
        yield from (fixed := [step for step in steps if isinstance(step, int)])
        if len(fixed) < len(steps):
            typed = (token for token in ranked if token not in fixed)
            yield from (token for token in typed if any(place.typings(self.text(token))))
