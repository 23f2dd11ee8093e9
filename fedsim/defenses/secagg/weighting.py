"""Each client's share of the mean, which a server must not be free to choose.

A client multiplies its update by its share before it is masked. With shares of (1, 1e-30, 1e-30)
the sum would be the first client's update. So every client is sent the whole list, checks its own
entry against its real weight, and derives its masks from the list.
"""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedsim.defenses.secagg.client import Refused

# Of the largest share. It leaves room for clients of very unequal size. Far below it, what a
# client adds would be lost in the rounding of the largest one's update.
_LEAST_SHARE = 1e-4


@dataclass(frozen=True)
class Weighting:
    """A round's shares by client, and the total weight that they are shares of."""

    shares: Mapping[int, float]
    total: float

    @property
    def digest(self) -> str:
        """A hash that two clients have in common only if they were sent the same."""
        entries = sorted((client, float(share)) for client, share in self.shares.items())
        return hashlib.sha256(repr((entries, float(self.total))).encode()).hexdigest()

    @property
    def counting(self) -> list[int]:
        """The clients whose updates are a real part of the sum."""
        least = _LEAST_SHARE * max(self.shares.values())
        return [client for client, share in self.shares.items() if share >= least]

    def own_share(self, client: int, weight: float) -> float:
        """Return a client's share, or refuse one that does not follow from its weight."""
        share = self.shares.get(client, 0)
        if not math.isclose(share * self.total, weight, rel_tol=1e-9):
            raise Refused("its share of the mean does not follow from its weight")
        return share

    def check(self, *, threshold: int, cohort: int) -> None:
        """Refuse shares that are not those of a mean over `threshold` to `cohort` clients."""
        if len(self.shares) > cohort:
            raise Refused("the shares of the mean are for more clients than a round has")
        if not math.isclose(sum(self.shares.values()), 1) or min(self.shares.values()) <= 0:
            raise Refused("the shares of the mean are not positive, or do not sum to 1")
        require_counting(self.counting, threshold=threshold)


def require_counting(clients: Collection[int], *, threshold: int) -> None:
    """Refuse a sum in which too few clients have a share that counts."""
    if len(clients) < threshold:
        raise Refused(
            f"only {len(clients)} of the sum's clients have at least {_LEAST_SHARE:g} of the "
            f"largest weight, which is fewer than the threshold of {threshold}"
        )
