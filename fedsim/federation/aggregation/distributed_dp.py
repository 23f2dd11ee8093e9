"""Distributed DP: each client adds a share of the noise, and masks hide all but the sum.

Kairouz, Liu and Steinke, "The Distributed Discrete Gaussian Mechanism for Federated Learning with
Secure Aggregation", ICML 2021, https://arxiv.org/abs/2102.06387. Ours sizes each share so that the
smallest sum allowed, less any colluders, has the whole noise.
"""

from pydantic import NonNegativeInt, PositiveFloat

from fedsim.core.config.schema import PublicConfig
from fedsim.core.errors import InputError
from fedsim.core.privacy import Guarantee, Protection
from fedsim.core.update import Arrays, flatten, unflatten
from fedsim.defenses.dp.client_level import DiscreteGaussianEncoding
from fedsim.defenses.dp.options import NoiseSettings
from fedsim.federation.aggregation.secagg.plugin import Masking


class DistributedDp(NoiseSettings, Masking):
    """Secure aggregation whose sum is private for each client, against the server too."""

    display_name = "Distributed DP"
    client_level = True
    clients_add_noise = True

    clip: PositiveFloat = 0.1
    """The largest L2 norm of one client's update. If not given, a run may pick a lower one."""
    colluding: NonNegativeInt = 0
    """How many clients may side with the server. A `sparse` graph is built for at least as many."""

    def check(self, config: PublicConfig) -> None:
        self.check_cohort("distributed_dp", config)
        if self._honest(config) < 1:
            raise InputError(
                f"defenses.distributed_dp.colluding: a sum may have only {self.quorum(config)} "
                "clients, and one must keep its noise secret. Lower it, or raise the threshold."
            )
        if not self.encoding(config).resolves_noise:
            raise InputError(
                "defenses.distributed_dp: each client's noise would be lost in rounding. "
                "Raise noise_multiplier, or lower epsilon."
            )

    def claim(self, config: PublicConfig) -> str:
        return (
            f"The sums of all rounds together are (ε, {self.delta:g})-differentially private for "
            "replacing one client's update with zero, so for all its records at once, against the "
            f"server too. Any {self._honest(config)} clients supply the whole noise, as integers "
            "added after rounding, so ε holds through any dropouts that leave a sum. This assumes "
            "that the server follows the protocol and colludes with at most "
            f"{self.colluders(config)} clients.{self.graph_caveat(config)} Who took part is "
            "public."
        )

    def protection(self, config: PublicConfig) -> Protection:
        return self.protects("client")

    def own_guarantee(self, config: PublicConfig, *, records: int) -> Guarantee:
        # A server that plays all the other clients leaves only this one's share of the noise.
        share = self._multiplier(config) / self._honest(config) ** 0.5
        return self.spend(share, rate=1.0, steps=config.rounds, discrete=True)

    def colluders(self, config: PublicConfig) -> int:
        return max(self.colluding, super().colluders(config))

    def encoding(self, config: PublicConfig) -> DiscreteGaussianEncoding:
        deviation = self._multiplier(config) * self.clip / self._honest(config) ** 0.5
        return DiscreteGaussianEncoding(self.clip, deviation, config.clients.cohort_size)

    def add_noise(self, update: Arrays, config: PublicConfig, *, seed: int) -> Arrays:
        noised = self.encoding(config).privatize(flatten(update), self.randomness(seed))
        return unflatten(noised, {name: array.shape for name, array in update.items()})

    def spent(self, config: PublicConfig, rounds: int) -> Guarantee:
        return self.spend(self._multiplier(config), rate=1.0, steps=rounds, discrete=True)

    def drift(self, config: PublicConfig) -> float:
        each = self._multiplier(config) / self._honest(config) ** 0.5
        return each * (config.rounds / config.clients.cohort_size) ** 0.5

    def _multiplier(self, config: PublicConfig) -> float:
        # The server knows whom it sampled, so sampling earns nothing.
        return self.multiplier(rate=1.0, steps=config.rounds, discrete=True)

    def _honest(self, config: PublicConfig) -> int:
        return self.quorum(config) - self.colluders(config)
