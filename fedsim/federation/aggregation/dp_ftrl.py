"""DP-FTRL: clients take part in a fixed, public order, and the server adds correlated noise.

Kairouz, McMahan, Song, Thakkar, Thakurta and Xu, "Practical and Private (Deep) Learning without
Sampling or Shuffling", ICML 2021, https://arxiv.org/abs/2103.00039, with the noise of
`defenses/dp/correlated.py` in place of their tree, as Gboard now has it.
"""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.core.config.schema import PublicConfig
from fedsim.core.privacy import Guarantee
from fedsim.defenses.dp.correlated import Toeplitz, fitted
from fedsim.defenses.dp.noise import Randomness
from fedsim.federation.aggregation.central_dp import CentralDp
from fedsim.federation.aggregation.collector import RoundContext


class DpFtrl(CentralDp):
    """Protect each client in the published model, with no need to sample clients in secret."""

    display_name = "DP-FTRL"

    buffers: int = Field(3, ge=0, le=6)
    """Each takes the memory of one update, and helps later noise cancel. 0 is independent noise."""

    def claim(self, config: PublicConfig) -> str:
        return (
            f"The global models of all rounds together are (ε, {self.delta:g})-differentially "
            "private for replacing all of one client's updates with zero. A client takes part once "
            f"in {separation(config):,} rounds, in an order that may be public. The server is "
            f"trusted: it sees each update in the clear.{self.cost_of_adapting()}"
        )

    def matrix(self, config: PublicConfig) -> Toeplitz:
        """Return how the noise is correlated."""
        return fitted(config.rounds, separation(config), self.buffers)

    def spent(self, config: PublicConfig, rounds: int) -> Guarantee:
        sensitivity = self.matrix(config).sensitivity(rounds, separation(config))
        return self.spend(self._multiplier(config) / sensitivity, rate=1.0, steps=1)

    def drift(self, config: PublicConfig) -> float:
        expected = config.clients.count / separation(config)
        return self._multiplier(config) * self.matrix(config).error(config.rounds) / expected

    def cohort(
        self, config: PublicConfig, server_round: int, draws: Randomness
    ) -> tuple[NDArray[np.bool_], float]:
        count, apart = config.clients.count, separation(config)
        return np.arange(count) % apart == (server_round - 1) % apart, count / apart

    def noise_of(
        self, config: PublicConfig, context: RoundContext, draws: Randomness, size: int
    ) -> NDArray[np.float64]:
        matrix, state, total = self.matrix(config), context.state, np.zeros(size)
        buffers = state.setdefault("buffers", np.zeros((len(matrix.decays), size), np.float32))
        # A round that nobody was connected for still counts, or clients would come too close.
        for _ in range(context.round - int(state.get("round", 0))):
            total += matrix.next_noise(draws.normal(size).astype(np.float64), buffers)
        return total * self._multiplier(config)

    def _multiplier(self, config: PublicConfig) -> float:
        """Return the deviation of the independent noise, before it is correlated."""
        sensitivity = self.matrix(config).sensitivity(config.rounds, separation(config))
        return self.noise_multiplier or sensitivity * self.multiplier(rate=1.0, steps=1)


def separation(config: PublicConfig) -> int:
    """Return the rounds from one of a client's turns to its next."""
    return config.clients.count // config.clients.cohort_size
