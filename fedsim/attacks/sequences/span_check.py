"""Exact sentences from the low rank of an update.

The idea is DAGER's (Petrov et al., 2024): while a batch has fewer distinct prefixes than the
model is wide, a layer's update spans exactly the inputs that the layer saw. The search differs.
Tokens come from one nearest-neighbor query, prefixes are sifted on the first attention output
before any deeper layer runs, and the last MLP supplies the endings and checks the result.
"""

import math

import torch
from pydantic import Field
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.sequences.endings import finish_sentences
from fedsim.attacks.sequences.growth import Grower
from fedsim.attacks.sequences.prefix_tree import PrefixTree
from fedsim.attacks.sequences.vocabulary import candidate_tokens
from fedsim.attacks.subspace import InputSpan
from fedsim.attacks.tokens.embedding import EmbeddingTokens
from fedsim.guess import Guess
from fedsim.models.model import Model

_NO_SPAN = (
    "The update shows no low-rank span: it is noisy or masked, comes from AdamW, or holds more "
    "tokens than the model is wide."
)
_INCOMPLETE = (
    "The sentences found do not explain the whole update, as happens with noise, dropout, AdamW, "
    "several local steps, a frozen last block or a batch near the model's width."
)
_CLEAR_GAP = 2.0  # ratio of misfits that separates used tokens from the rest
_MOST_ATTEMPTS = 6
_MOST_EXCESS = 1.15  # prefixes over the rank, past which the test lets false ones through


class SpanCheck(Attack):
    """Recover sentences exactly while they hold fewer tokens than the model is wide."""

    tolerance: float = Field(20.0, gt=1)
    """How many times its expected noise a prefix may lie outside the spans, at first."""

    def run(self, observation: Observation) -> Guess:
        model, first = observation.model, observation.model.adapter.blocks[0]
        for name in (first.attention_in, first.attention_out):
            observation.require(name, part="the first block's attention")
        token_span = _span(observation, first.attention_in)
        if token_span is None:
            return Guess(tokens=(), sequences=(), note=_NO_SPAN)
        bag = self._bag(model, token_span)
        if not model.tied and model.adapter.embedding in observation.update:
            # These rows show even a record whose gradient is too faint for the span.
            rows = torch.tensor(EmbeddingTokens().run(observation).tokens, dtype=torch.long)
            bag = torch.cat([bag, rows]).unique()
        sieve = _span(observation, first.attention_out)
        if sieve is None or not len(bag):
            note = _INCOMPLETE if sieve else _NO_SPAN
            return Guess(tokens=tuple(bag.tolist()), sequences=(), note=note)

        most = int(_MOST_EXCESS * sieve.rank) + 8
        tree = self._prefixes(Grower(model, bag, sieve, _deeper_spans(observation), most))
        found = finish_sentences(observation, tree)
        tokens = {token for sentence in found.sentences for token in sentence.ids}
        return Guess(
            tokens=tuple(sorted(tokens if found.complete else tokens.union(bag.tolist()))),
            sequences=found.sentences,
            note="" if found.complete else _INCOMPLETE,
        )

    def _bag(self, model: Model, span: InputSpan) -> Tensor:
        """Return the tokens near the span, up to the last clear gap in their misfits."""
        tokens, misfit = candidate_tokens(model, span)
        ordered = misfit.sort().values.clamp(min=self.tolerance)[: span.rank + 1]
        before_gap = ordered[:-1][ordered[1:] > _CLEAR_GAP * ordered[:-1]]
        return tokens[misfit <= max([self.tolerance, *before_gap.tolist()])].sort().values

    def _prefixes(self, grower: Grower) -> PrefixTree:
        """Search for the tolerance at which the prefixes are as many as the span's rank.

        True prefixes miss by more than the noise once weights drift over several local steps.
        False ones miss by less when a record's gradient is faint, which blurs the span.
        """
        rank, tolerance = grower.sieve.rank, self.tolerance
        best, too_strict, too_loose = PrefixTree(), 1.0, math.inf
        for _ in range(_MOST_ATTEMPTS):
            tree, nearest_miss = grower.grow(tolerance)
            if len(tree) == grower.most:
                too_loose = tolerance
            else:
                best, too_strict = tree, nearest_miss
            if len(best) >= rank or too_strict * 1.2 >= too_loose:
                break
            if math.isfinite(too_loose):
                tolerance = math.sqrt(too_strict * too_loose)
            else:  # far from the rank, take large steps
                tolerance = too_strict * (1.5 if len(best) > 0.8 * rank else 8)
        return best


def _deeper_spans(observation: Observation) -> dict[int, InputSpan]:
    """Return the MLP input spans of up to three early blocks, avoiding the first if possible."""
    blocks = observation.model.adapter.blocks
    # A classifier's last MLP has a gradient only where a record ends.
    usable = range(len(blocks) - (observation.model.task == "classification"))
    spans = {index: _span(observation, blocks[index].mlp_in) for index in usable[:4][-3:]}
    return {index: span for index, span in spans.items() if span}


def _span(observation: Observation, name: str) -> InputSpan | None:
    if name not in observation.update:
        return None
    adapter = observation.model.adapter
    return InputSpan.from_update(
        adapter.inputs_by_outputs(observation.update[name]),
        adapter.inputs_by_outputs(observation.model.parameter(name)),
    )
