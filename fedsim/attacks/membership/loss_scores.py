"""Membership from the published model, with no training: a member is predicted too well.

The main score is fedsim's own: Min-K% of the change from the initial model. The variants are:

`loss`: Yeom, Giacomelli, Fredrikson and Jha, "Privacy Risk in Machine Learning: Analyzing the
Connection to Overfitting", CSF 2018, https://arxiv.org/abs/1709.01604.

`reference` and `zlib`: Carlini et al., "Extracting Training Data from Large Language Models",
USENIX Security 2021, https://arxiv.org/abs/2012.07805. Our `reference` is a difference of
log-probabilities, not a ratio.

`min_k`: Shi et al., "Detecting Pretraining Data from Large Language Models", ICLR 2024,
https://arxiv.org/abs/2310.16789.

`error_position`: Ilić, Stanojević and Cvejoski, "Powerful Training-Free Membership Inference
Against Autoregressive Language Models", 2026, https://arxiv.org/abs/2601.12104v1. We report the
upward share of all shifts, which ranks as their ratio does. Their code gives its lowest score to a
record with no downward shift or fewer than two errors, and skips the first prediction. We do not:
a record whose every token rose is the clearest member.
"""

import zlib

import numpy as np
from pydantic import Field

from fedsim.attacks.base import ModelAttack, Published
from fedsim.attacks.membership.signals import Floats, Signals, measure
from fedsim.core.results import Guess

WEAKEST = 0.35
"""The share of a record's tokens, by how little they gained, that give its main score."""


class MembershipModel(ModelAttack):
    """Score candidates by the tokens that training lifted least, and by five published scores.

    Learning a domain lifts some tokens of every record, but only a member's all rise.
    """

    follows_device = True
    tests_membership = True

    k: float = Field(0.2, gt=0, le=1)
    """The share of a record's least likely tokens that Min-K% averages."""

    def inspect(self, published: Published) -> Guess:
        now, before = signals(published), signals(published, initial=True)
        fit, shifts = np.nanmean(now.log_p, axis=1), now.log_p - before.log_p
        scores = {"loss": fit, "reference": np.nanmean(shifts, axis=1)}
        if published.model.task == "causal_lm":
            texts = (published.model.decode(candidate.ids) for candidate in published.candidates)
            scores["zlib"] = fit / np.array([len(zlib.compress(text.encode())) for text in texts])
            scores["min_k"] = min_k(now.log_p, self.k)
            scores["error_position"] = error_position(now, before)
        variants = {name: values.tolist() for name, values in scores.items()}
        return Guess(evidence=min_k(shifts, WEAKEST).tolist(), variants=variants)


def signals(published: Published, *, initial: bool = False) -> Signals:
    """Measure the candidates under the trained or the initial model, once for all attacks."""
    key = "signals", 0 if initial else published.round
    if key not in published.memo:
        model = published.initial if initial else published.model
        published.memo[key] = measure(model, published.candidates)
    return published.memo[key]


def min_k(log_p: Floats, share: float) -> Floats:
    """Return the mean over each record's least likely tokens (Shi et al., 2024)."""
    counts = np.maximum(1, share * np.isfinite(log_p).sum(1)).astype(int)
    return np.sort(log_p, axis=1).cumsum(1)[np.arange(len(log_p)), counts - 1] / counts


def error_position(now: Signals, before: Signals) -> Floats:
    """Return the upward share of the shifts at mispredicted tokens (Ilić et al., 2026).

    Training lifts a member's tokens even where they still lose. A record with no error gets 1.
    """
    shifts = np.where(now.wrong == 1, now.log_p - before.log_p, 0.0).astype(np.float64)
    up, moved = shifts.clip(min=0).sum(1), np.abs(shifts).sum(1)
    return np.divide(up, moved, out=np.ones_like(up), where=moved > 0)
