"""What both kinds of pass hand on to the next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedsim.attacks.inversion.sparse.passes import State
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem
from fedsim.attacks.inversion.sparse.pursuit.reading import Reading
from fedsim.attacks.toolkit.prefix_tree import TokenIds


@dataclass(frozen=True, kw_only=True)
class PursuitState(State):
    """The pursuit between two passes.

    Attributes:
        problem: What stays the same.
        readings: Those of all passes so far, whether they became records or not.
        tried: How often the search has started from each prefix.
    """

    problem: Problem
    readings: Sequence[Reading] = ()
    tried: Counter[TokenIds] = field(default_factory=Counter)
