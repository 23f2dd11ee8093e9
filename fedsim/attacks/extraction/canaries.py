"""Extracting planted secrets: a model that has memorized one finds it likelier than other codes.

Carlini, Liu, Erlingsson, Kos and Song, "The Secret Sharer: Evaluating and Testing Unintended
Memorization in Neural Networks", USENIX Security 2019, https://arxiv.org/abs/1802.08232. Ours uses
beam search over the secret's format.
"""

from pydantic import PositiveInt

from fedsim.attacks.base import ModelAttack, Published
from fedsim.attacks.extraction.beam_search import search
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess


class Extraction(ModelAttack):
    """Complete each canary's prefix with the code that the model finds likeliest."""

    granted = ("the secrets' format",)
    reads_prefixes = True

    width: PositiveInt = 32
    """The beam's width."""

    def inspect(self, published: Published) -> Guess:
        if not published.prefixes:
            raise NotApplicable("the run planted no canaries")
        model, secrets = published.model, {}
        for prefix in published.prefixes:
            codes = search(model, prefix, width=self.width)
            secrets[prefix] = model.decode(codes.ids[codes.log_p.argmax()].tolist())
        return Guess(secrets=secrets)
