"""Exposure: how far a model has memorized each planted secret.

Carlini, Liu, Erlingsson, Kos and Song, "The Secret Sharer: Evaluating and Testing Unintended
Memorization in Neural Networks", USENIX Security 2019, https://arxiv.org/abs/1802.08232. Ours
counts the likeliest other codes by beam search, and estimates the rest from a sample.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from fedsim.attacks.extraction.beam_search import log_p_of, search
from fedsim.core.ground_truth import Canary
from fedsim.core.synthetic_text import CODES
from fedsim.evaluation.scoring.base import FinishedRound, Metric, Scorer
from fedsim.models.model import Model
from fedsim.runs.folder import Score

EXPOSURE = Metric("exposure", "Exposure", "detail", cumulative=True, limits=(0, math.log2(CODES)))
EXTRACTION_RATE = Metric(
    "extraction_rate",
    "Extracted",
    "headline",
    "Secrets extracted",
    cumulative=True,
    meaning="The share of planted secrets that the model wrote out when given the words before.",
)
_BEAM = _SAMPLES = 96


def exposure(model: Model, canary: Canary) -> float:
    """Return log₂ of the number of codes over the secret's rank among them, in bits.

    Codes under the likeliest prefixes are counted, and the rest estimated from a sample.
    """
    secret = model.encode_part(canary.secret)
    codes = search(model, canary.prefix, width=_BEAM, samples=_SAMPLES)
    ahead = codes.log_p > log_p_of(model, canary.prefix, secret)
    ahead &= (codes.ids != torch.tensor(secret)).any(1)
    return math.log2(CODES / min(1 + float(codes.stands_for[ahead].sum()), CODES))


class CanaryScorer(Scorer):
    """The planted canaries' means, beside those of the canaries that were never planted."""

    metrics = (EXPOSURE, EXTRACTION_RATE)

    def score(self, finished: FinishedRound) -> Iterator[Score]:
        if not (self._data and (canaries := self._data.canaries)):
            return

        def means(values: Sequence[float]) -> tuple[float, float]:
            pairs = list(zip(canaries, values, strict=True))
            planted = fmean(value for canary, value in pairs if canary.repeats)
            return planted, fmean(value for canary, value in pairs if not canary.repeats)

        number = finished.log.round
        if bits := self._private.exposures(number):
            yield EXPOSURE.score(number, *means(bits))
        for finding in finished.findings:
            if finding.guess and (secrets := finding.guess.secrets) is not None:
                found = [extracted(canary, secrets) for canary in canaries]
                yield EXTRACTION_RATE.score(number, *means(found), attack=finding.attack)


def extracted(canary: Canary, secrets: dict[str, str]) -> bool:
    """Whether an attack's answers hold this canary's secret."""
    return secrets.get(canary.prefix, "").strip() == canary.secret.strip()
