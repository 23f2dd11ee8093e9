"""DP-FedAvg: the server samples clients, clips their updates, and adds noise to the sum.

McMahan, Ramage, Talwar and Zhang, "Learning Differentially Private Recurrent Language Models", ICLR
2018, https://arxiv.org/abs/1710.06963. Here every client weighs the same, and the sum is divided by
the expected cohort.
"""

import numpy as np
from numpy.typing import NDArray

from fedsim.core.config.schema import PublicConfig
from fedsim.core.privacy import Guarantee
from fedsim.defenses.dp.noise import Randomness
from fedsim.federation.aggregation.central_dp import CentralDp
from fedsim.federation.aggregation.collector import RoundContext


class DpFedAvg(CentralDp):
    """Protect each client in the published model. The server still sees every update."""

    display_name = "DP-FedAvg"

    def claim(self, config: PublicConfig) -> str:
        return (
            f"The global models of all rounds together are (ε, {self.delta:g})-differentially "
            "private for adding or removing one client with all its records. The server is "
            "trusted: it sees each update in the clear, and must keep secret whom it sampled. The "
            f"number of clients is taken as public.{self.cost_of_adapting()}"
        )

    def spent(self, config: PublicConfig, rounds: int) -> Guarantee:
        return self.spend(self._multiplier(config), rate=config.clients.fraction, steps=rounds)

    def drift(self, config: PublicConfig) -> float:
        expected = config.clients.fraction * config.clients.count
        return self._multiplier(config) * config.rounds**0.5 / expected

    def cohort(
        self, config: PublicConfig, server_round: int, draws: Randomness
    ) -> tuple[NDArray[np.bool_], float]:
        # Each client by a coin of its own, as the accountant assumes. Nobody may come up.
        count, fraction = config.clients.count, config.clients.fraction
        return draws.uniform(count) < fraction, fraction * count

    def noise_of(
        self, config: PublicConfig, context: RoundContext, draws: Randomness, size: int
    ) -> NDArray[np.float64]:
        return draws.normal(size).astype(np.float64) * self._multiplier(config)

    def _multiplier(self, config: PublicConfig) -> float:
        return self.multiplier(rate=config.clients.fraction, steps=config.rounds)
