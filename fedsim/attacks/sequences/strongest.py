"""The `sequences` attack: the strongest reconstruction that the update allows."""

from contextlib import suppress

from fedsim.attacks.base import Attack, NotApplicable, Observation
from fedsim.attacks.sequences.span_check import SpanCheck
from fedsim.attacks.tokens.embedding import EmbeddingTokens
from fedsim.guess import Guess


class Sequences(Attack):
    """Recover sentences and their tokens with the strongest method for the update at hand."""

    def run(self, observation: Observation) -> Guess:
        guess = SpanCheck().run(observation)
        if guess.sequences and all(sentence.verified for sentence in guess.sequences):
            return guess
        # The embedding names tokens even where their order is lost.
        with suppress(NotApplicable):
            tokens = {*(guess.tokens or ()), *(EmbeddingTokens().run(observation).tokens or ())}
            return guess.model_copy(update={"tokens": tuple(sorted(tokens))})
        return guess
