"""An attack plug-in: one sentence from the two embedding tables alone.

The first block reads token embedding + position embedding, so both rows get the same gradient.
With one record in the batch, each position's row therefore matches the row of its token. Dropout
scales both alike, so this works where the span check does not.

    fedsim run configs/plugins.yaml
"""

import torch
from pydantic import Field

from fedsim import Attack, Guess, NotApplicable, Observation, Sentence


class PositionMatch(Attack):
    """Read a batch of one record by matching position rows to token rows, even with dropout."""

    min_cosine: float = Field(0.25, gt=0, lt=1)
    """How alike two rows must be. Reading stops at the first position with no such token."""

    def run(self, observation: Observation) -> Guess:
        model = observation.model
        tokens = observation.require(model.adapter.embedding, part="the token embedding")
        if model.adapter.positions is None:
            raise NotApplicable("this model has no position embedding")
        positions = observation.require(model.adapter.positions, part="the position embedding")

        normalize = torch.nn.functional.normalize
        best = (normalize(positions) @ normalize(tokens).T).max(dim=1)
        length = int((best.values >= self.min_cosine).cumprod(0).sum())
        ids = tuple(best.indices[:length].tolist())
        return Guess(
            sequences=(Sentence(ids=ids, text=model.decode(ids)),) if ids else (),
            note="In next-token prediction, the last token is never an input, and is not read."
            if ids and model.task == "causal_lm"
            else "",
        )
