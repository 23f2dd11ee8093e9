"""A client's test of whether weights could have come from training."""

import numpy as np
from pydantic import Field, PositiveFloat

from fedsim.core.config.schema import PublicConfig
from fedsim.core.update import Arrays
from fedsim.defenses.base import WeightCheck


class PlausibleWeights(WeightCheck):
    """Refuse weights that look built by hand. No guarantee: a server can disguise them."""

    display_name = "Weight check"

    largest: PositiveFloat = 1000
    """The largest size of any weight."""
    zeros: float = Field(0.5, gt=0, le=1)
    """The largest share of a matrix's entries that are zero. Raise it for a pruned model."""

    def claim(self, config: PublicConfig) -> str:
        return (
            f"A client refuses weights above {self.largest:g}, and matrices with over "
            f"{self.zeros:.0%} zeros. It gives no guarantee: a server that knows the test can "
            "craft weights that pass it."
        )

    def objection(self, weights: Arrays) -> str | None:
        for name, array in weights.items():
            starts_at_zero = array.ndim < 2 or ".lora_" in name
            if not starts_at_zero and (share := np.mean(array == 0)) > self.zeros:
                return f"{share:.0%} of {name} is zero"
            if not (size := np.abs(array).max(initial=0)) <= self.largest:
                return f"{name} has an entry of {size:.3g}"
        return None
