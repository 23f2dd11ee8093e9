"""Exact sentences from the low rank of an update.

The idea is DAGER's (Petrov et al., 2024): while a batch has fewer distinct prefixes than the
model is wide, a layer's update spans exactly the inputs that the layer saw. The search differs.
Tokens come from one nearest-neighbor query, prefixes are tested on the first attention output
instead of the second block, and the last MLP supplies the endings and checks the result.
"""

from pydantic import Field
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.sequences.endings import finish_sentences
from fedsim.attacks.sequences.growth import grow_prefixes
from fedsim.attacks.sequences.prefix_tree import PrefixTree
from fedsim.attacks.sequences.vocabulary import candidate_tokens
from fedsim.attacks.subspace import InputSpan
from fedsim.guess import Guess
from fedsim.models.model import Model

_NO_SPAN = (
    "The update shows no low-rank span: it is noisy or masked, comes from AdamW, or holds more "
    "tokens than the model is wide."
)
_INCOMPLETE = (
    "The sentences found do not explain the whole update, as happens with dropout, several local "
    "steps, a frozen last block or a batch near the model's width."
)
_CLEAR_GAP = 4.0  # ratio of misfits that separates used tokens from the rest


class SpanCheck(Attack):
    """Recover sentences exactly while they hold fewer tokens than the model is wide."""

    tolerance: float = Field(10.0, gt=1)
    """How many times its expected noise a candidate may lie outside the span, at first."""

    def run(self, observation: Observation) -> Guess:
        model, first = observation.model, observation.model.adapter.blocks[0]
        token_span = _span(observation, first.attention_in)
        if token_span is None:
            return Guess(tokens=(), sequences=(), note=_NO_SPAN)
        bag = self._bag(model, token_span)
        prefix_span = _span(observation, first.attention_out)
        if prefix_span is None or not len(bag):
            note = _INCOMPLETE if prefix_span else _NO_SPAN
            return Guess(tokens=tuple(bag.tolist()), sequences=(), note=note)

        found = finish_sentences(observation, self._prefixes(model, bag, prefix_span))
        tokens = {token for sentence in found.sentences for token in sentence.ids}
        return Guess(
            tokens=tuple(sorted(tokens if found.complete else tokens.union(bag.tolist()))),
            sequences=found.sentences,
            note="" if found.complete else _INCOMPLETE,
        )

    def _bag(self, model: Model, span: InputSpan) -> Tensor:
        """Return the tokens within the tolerance, or below the widest gap above it."""
        tokens, misfit = candidate_tokens(model, span)
        ordered = misfit.sort().values.clamp(min=self.tolerance)[: span.rank + 1]
        gap, last = (ordered[1:] / ordered[:-1]).max(0)
        limit = ordered[last] if gap > _CLEAR_GAP else self.tolerance
        return tokens[misfit <= limit].sort().values

    def _prefixes(self, model: Model, bag: Tensor, span: InputSpan) -> PrefixTree:
        """Grow prefixes, loosening the test until they number about the span's rank.

        Over several local steps the weights drift, so true inputs miss by more than rounding.
        """
        best = PrefixTree()
        for looser in range(12):
            tree = grow_prefixes(model, bag, span, tolerance=self.tolerance * 3**looser)
            if abs(len(tree) - span.rank) < abs(len(best) - span.rank):
                best = tree
            if len(tree) >= 0.98 * span.rank:
                break
        return best


def _span(observation: Observation, name: str) -> InputSpan | None:
    model = observation.model
    update = observation.require(name, part="the first block's attention")
    return InputSpan.from_update(
        model.adapter.inputs_by_outputs(update),
        model.adapter.inputs_by_outputs(model.parameter(name)),
    )
