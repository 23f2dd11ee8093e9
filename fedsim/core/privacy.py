"""What a differentially private step costs, and the bound that follows."""

from typing import Literal, TypeAlias

from fedsim.core.frozen import Frozen

LARGEST_EPSILON = 20  # e^20 is 5e8: beyond it, the bound allows any attack that we can run
LARGEST_DELTA = 1e-4  # δ allows that share of the records to be published as they are

Unit: TypeAlias = Literal["record", "person", "client"]
Flaw: TypeAlias = Literal[
    "epsilon_simulated",
    "adversary_has_records",
    "epsilon_not_reported",
    "epsilon_too_large",
    "delta_too_large",
    "server_trusted",
    "server_malicious",
    "run_unfinished",
    "not_recorded",
    "update_without_noise",
    "mechanism_not_accounted",
    "not_poisson_sampled",
    "loss_mixes_records",
]
"""Why a run's ε does not bound what its server can learn."""


class DpEvent(Frozen):
    """Steps of the Poisson-subsampled Gaussian mechanism."""

    sample_rate: float
    noise_multiplier: float
    steps: int


class Guarantee(Frozen):
    """An (ε, δ) bound, and the accountant that gave it: `exact`, `PRV` or the looser `RDP`."""

    epsilon: float
    delta: float
    accountant: str


class Protection(Frozen):
    """Whom a differentially private defense protects, and on what conditions.

    Attributes:
        unit: What its neighboring data sets differ in.
        against_server: If not, only the published model is covered.
        seeded: Whether its noise follows from the run's seed, so that its ε is only simulated.
        budget: The ε that it keeps to, if that was set and not the noise.
        delta: The δ at which its ε is given.
        assumptions: Anything else that must hold, each as a clause to follow "if".
        flaw: In a recorded training, why no ε can be given for its noise.
    """

    unit: Unit
    against_server: bool = True
    seeded: bool
    budget: float | None = None
    delta: float | None = None
    assumptions: tuple[str, ...] = ()
    flaw: Flaw | None = None
