"""The `sequences` attack: the strongest gradient inversion that the update allows.

The span check goes first, as it is fast and exact. If it leaves part of the update unexplained, the
read-out goes on from the records that it found. The pursuit takes its place under LoRA, and
wherever the read-out does not apply.
"""

from contextlib import suppress

from pydantic import PositiveFloat

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.inversion.dager.attack import SpanCheck
from fedsim.attacks.inversion.sparse.pursuit.attack import Pursuit
from fedsim.attacks.inversion.sparse.readout.attack import Readout
from fedsim.attacks.tokens.embedding_rows import EmbeddingTokens
from fedsim.attacks.toolkit.deadline import offer
from fedsim.attacks.toolkit.layers import responses_only
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.core.errors import NotApplicable
from fedsim.core.results import NO_SIGNAL, Guess
from fedsim.models.lora import has_lora
from fedsim.models.model import Model


class Sequences(Attack):
    """Recover sentences and their tokens with the strongest method for the update at hand."""

    follows_device = True

    seconds: PositiveFloat = 600
    """The CPU time for the read-out or the pursuit, which run if the span check falls short."""

    def run(self, observation: Observation) -> Guess:
        try:
            guess = SpanCheck().run(observation)
        except NotApplicable as reason:
            try:
                return self._search(observation, [])
            except NotApplicable as second:
                raise NotApplicable(f"{reason}, and no search applies: {second}") from None
        found = guess.sequences or ()
        last_word = observation.model.task == "classification" and guess.status != "not_covered"
        last_word |= any(_has_prompt(observation.model, sentence.text) for sentence in found)
        if found and (last_word or all(sentence.verified for sentence in found)):
            return guess
        offer(guess)
        try:
            read = self._search(observation, [s.ids for s in found])
        except NotApplicable as reason:
            note = f"{guess.note} The search cannot go on: {reason}.".strip()
            guess = guess.model_copy(update={"note": note})
        else:
            if read.sequences or read.fragments:
                return read
            # The search had the last word, so whether it finished is what counts.
            adapted = has_lora(observation.model.network)
            note = f"{guess.note} {read.note}".strip() if adapted else read.note
            guess = guess.model_copy(update={"note": note, "status": read.status})
            if read == NO_SIGNAL:  # in so much noise, any prefix passes the span check
                guess = guess.model_copy(update={"sequences": ()})
        # The embedding names tokens even where their order is lost.
        with suppress(NotApplicable):
            tokens = {*(guess.tokens or ()), *(EmbeddingTokens().run(observation).tokens or ())}
            return guess.model_copy(update={"tokens": tuple(sorted(tokens))})
        return guess

    def _search(self, observation: Observation, known: list[TokenIds]) -> Guess:
        with suppress(NotApplicable):
            return Readout(seconds=self.seconds).continue_from(observation, known)
        return Pursuit(seconds=self.seconds).continue_from(observation, known)


def _has_prompt(model: Model, text: str) -> bool:
    """Whether a guess has a prompt and a response, of which the pursuit would read only one."""
    parts = model.template.parts(text) if model.template and responses_only(model) else None
    return parts is not None and parts.prompt != parts.response
