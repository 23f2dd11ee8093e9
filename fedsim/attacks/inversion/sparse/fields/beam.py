"""A beam search through forms, for the fields' tokens whose terms the residual holds."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fields.forms import Place, token_text
from fedsim.attacks.inversion.sparse.fit import Fit
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree, standardized
from fedsim.attacks.toolkit.prefix_tree import Edge
from fedsim.attacks.toolkit.terms import Terms
from fedsim.models.model import Model

_SCANNED = 4000  # of the best proposals. Matching the whole vocabulary would cost most of the time
_LONGEST = 256  # tokens after the prompt, in case a field's pattern has no end


class Reading(NamedTuple):
    """A form, filled in as far as some place.

    Attributes:
        node: Its prefix, or once it is whole the prefix of its last token.
        place: What is left of the form.
        edges: Its edges after the prompt.
        term: The sum of its fields' whitened terms.
        product: That sum's product with the residual.
        energy: Its squared norm. Digits' terms are so alike that this is not the sum of theirs.
        prior: ln p of its fields' tokens.
        context: The log-odds of its fixed tokens, which fit better after the right fields.
    """

    node: int
    place: Place
    edges: tuple[Edge, ...] = ()
    term: Terms | None = None
    product: float = 0
    energy: float = 1e-30
    prior: float = 0
    context: float = 0

    @property
    def log_odds(self) -> float:
        """Those of its fields, if all their tokens have one weight."""
        return max(self.product, 0) ** 2 / self.energy / 2 + self.prior

    @property
    def score(self) -> float:
        return self.log_odds + self.context


class _Option(NamedTuple):
    token: int
    place: Place
    in_field: bool


class Beam:
    """Fills in forms, all in one batch."""

    def __init__(self, model: Model, tree: TermTree) -> None:
        self.tree = tree
        self._text, self._longest = cache(partial(token_text, model)), model.max_length

    def fill(self, starts: Sequence[Reading], fit: Fit) -> list[Reading | None]:
        """Return the best whole reading from each start."""
        beams = [[start] for start in starts]
        whole: list[list[Reading]] = [[] for _ in starts]
        residual = fit.residual()
        while tips := [(n, reading) for n, beam in enumerate(beams) for reading in beam]:
            grown: list[list[Reading]] = [[] for _ in starts]
            for row, reading in self._step([reading for _, reading in tips], fit, residual):
                grown[tips[row][0]].append(reading)
            for n, readings in enumerate(grown):
                least = max((r.score for r in readings), default=0) - presets.FORM_MARGIN
                best = sorted(readings, key=lambda r: -r.score)[: presets.FORM_BEAM]
                best = [r for r in best if r.score >= least]
                whole[n] += (r for r in best if not (r.place.past_field() or r.place).steps)
                beams[n] = [r for r in best if r.place.steps and self._has_room(r)]
            nodes = iter(self.tree.extend([r.edges[-1] for beam in beams for r in beam]))
            beams = [[r._replace(node=next(nodes)) for r in beam] for beam in beams]
        return [max(some, key=lambda r: r.score, default=None) for some in whole]

    def _has_room(self, reading: Reading) -> bool:
        length = len(self.tree.paths[reading.node]) + 1
        return length < self._longest and len(reading.edges) < _LONGEST

    def _step(
        self, tips: list[Reading], fit: Fit, residual: Sequence[Tensor]
    ) -> Iterator[tuple[int, Reading]]:
        tree, nodes = self.tree, torch.tensor([tip.node for tip in tips])
        priors = tree.log_probabilities(nodes)
        slopes = standardized(tree.slopes(nodes, fit.whitening.direction(residual)))
        scores = presets.SLOPE_WEIGHT * slopes + priors
        ranked = scores.topk(min(_SCANNED, scores.shape[1])).indices.tolist()
        options = [
            list(islice(self._options(tip.place, tokens), presets.FORM_CHOICES))
            for tip, tokens in zip(tips, ranked, strict=True)
        ]
        # Terms come in rectangles, and most tips have either one choice or many.
        for many in (False, True):
            if not (rows := [n for n, o in enumerate(options) if o and (len(o) > 1) == many]):
                continue
            width = max(len(options[row]) for row in rows)
            tokens = torch.tensor([[o[0] for o in (options[row] * width)[:width]] for row in rows])
            white = fit.whitening.terms(tree.layer_terms(nodes[rows], tokens))
            for number, row in enumerate(rows):
                some = white[number * width : number * width + len(options[row])]
                for reading in _extended(tips[row], options[row], some, residual, priors[row]):
                    yield row, reading

    def _options(self, place: Place, ranked: list[int]) -> Iterator[_Option]:
        places = [p for p in (place, place.past_field()) if p and p.steps]
        for here in places:
            if isinstance(fixed := here.steps[0], int):
                yield _Option(fixed, Place(here.steps[1:]), in_field=False)
        if fields := [here for here in places if not isinstance(here.steps[0], int)]:
            for token in ranked:
                for after in filter(None, (here.typing(self._text(token)) for here in fields)):
                    yield _Option(token, after, in_field=True)


def _extended(
    tip: Reading, options: list[_Option], white: Terms, residual: Sequence[Tensor], priors: Tensor
) -> Iterator[Reading]:
    """Yield a reading for each option, given their whitened terms."""
    product, energy = white.products(residual), white.dot(white) + 1e-30
    shared = white.dot(tip.term) if tip.term else torch.zeros_like(product)
    for n, (token, place, in_field) in enumerate(options):
        moved = tip._replace(place=place, edges=(*tip.edges, (tip.node, token)))
        if in_field:
            yield moved._replace(
                term=tip.term + white[[n]] if tip.term else white[[n]],
                product=tip.product + float(product[n]),
                energy=tip.energy + float(energy[n] + 2 * shared[n]),
                prior=tip.prior + float(priors[token]),
            )
        else:
            gain = product[n].clamp(min=0) ** 2 / energy[n] / 2
            yield moved._replace(context=tip.context + float(gain))
