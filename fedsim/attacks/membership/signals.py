"""How well a model predicts each token of each candidate: all that the model attacks look at."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.attacks.toolkit.activations import by_length
from fedsim.models.model import Example, Model

Floats = NDArray[np.floating]


class Signals(NamedTuple):
    """Shape (candidates, predictions), padded with NaN. A classifier makes one prediction.

    Attributes:
        log_p: The log-probability of the true token or label.
        wrong: 1 where the model's first choice was another, and else 0.
    """

    log_p: Floats
    wrong: Floats

    @property
    def confidence(self) -> Floats:
        """Each candidate's mean of log(p / (1 − p)), which is nearer to normal than a loss."""
        log_p = np.minimum(self.log_p.astype(np.float64), -1e-7)
        return np.nanmean(log_p - np.log(-np.expm1(log_p)), axis=1)


@torch.no_grad()
def measure(model: Model, candidates: Sequence[Example]) -> Signals:
    """Run the model once on every candidate."""
    model.network.eval()
    width = max(len(c.ids) for c in candidates) if model.task == "causal_lm" else 1
    log_p, wrong = np.full((2, len(candidates), width), np.nan, dtype=np.float32)
    for rows in by_length(candidates):
        logits, targets = model.predict([candidates[row] for row in rows])
        true = logits.gather(2, targets.clamp(min=0)[..., None])[..., 0]
        found = torch.stack([true - logits.logsumexp(2), (true < logits.amax(2)).float()])
        found = found.masked_fill(targets < 0, torch.nan).cpu()
        log_p[rows, : found.shape[2]], wrong[rows, : found.shape[2]] = found.numpy()
    return Signals(log_p, wrong)
