"""DP-FedAvg: the server samples clients, clips their updates, and adds noise to the sum.

McMahan, Ramage, Talwar and Zhang, "Learning Differentially Private Recurrent Language Models", ICLR
2018, https://arxiv.org/abs/1710.06963. Here every client weighs the same, and the sum is divided by
the expected cohort.
"""

from collections.abc import Iterator

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from pydantic import PositiveFloat

from fedsim.core.config.schema import PublicConfig
from fedsim.core.privacy import Guarantee, Protection
from fedsim.core.seeds import derive_seed
from fedsim.core.update import Upload, flatten, unflatten
from fedsim.defenses.dp.client_level import clip_update
from fedsim.defenses.dp.options import NoiseSettings
from fedsim.federation.aggregation.base import AggregationProtocol
from fedsim.federation.aggregation.collector import (
    Collector,
    Contribution,
    PlainCollector,
    RoundContext,
)


class DpFedAvg(NoiseSettings, AggregationProtocol):
    """Protect each client in the published model. The server still sees every update."""

    display_name = "DP-FedAvg"
    changes_update = False  # the server clips and adds noise only after it has read them
    client_level = True
    samples_clients = True

    clip: PositiveFloat = 0.1
    """The largest L2 norm of one client's update."""

    def check(self, config: PublicConfig) -> None:
        self._multiplier(config)

    def claim(self, config: PublicConfig) -> str:
        return (
            f"The global models of all rounds together are (ε, {self.delta:g})-differentially "
            "private for adding or removing one client with all its records. The server is "
            "trusted: it sees each update in the clear, and must keep secret whom it sampled. The "
            "number of clients is taken as public."
        )

    def protection(self, config: PublicConfig) -> Protection:
        return self.protects("client", against_server=False)

    def spent(self, config: PublicConfig, rounds: int) -> Guarantee:
        return self.spend(self._multiplier(config), rate=config.clients.fraction, steps=rounds)

    def collector(self, grid: Grid, context: RoundContext, config: PublicConfig) -> Collector:
        return _NoisingCollector(grid, context, config, self)

    def _multiplier(self, config: PublicConfig) -> float:
        return self.multiplier(rate=config.clients.fraction, steps=config.rounds)


class _NoisingCollector(PlainCollector):
    def __init__(
        self, grid: Grid, context: RoundContext, config: PublicConfig, defense: DpFedAvg
    ) -> None:
        super().__init__(grid, context)
        self._clients, self._clip = config.clients, defense.clip
        self._draws = defense.randomness(derive_seed(context.seed, "dp_fedavg", context.round))
        self._deviation = defense._multiplier(config) * defense.clip

    def _play(self, train_messages: dict[int, Message]) -> Iterator[Upload | Contribution]:
        context, clients = self._context, self._clients
        # Each client by a coin of its own, as the accountant assumes. Nobody may come up.
        drawn = self._draws.uniform(clients.count) < clients.fraction
        sampled = {client: message for client, message in train_messages.items() if drawn[client]}
        self._stats.passed_over = frozenset(train_messages.keys() - sampled.keys())

        total = self._draws.normal(context.size).astype(np.float64) * self._deviation
        for item in super()._play(sampled):
            if isinstance(item, Contribution):
                total += clip_update(flatten(item.update), self._clip)
            else:
                yield item
        # By the expected number, since the real one is private.
        mean = (total / (clients.fraction * clients.count)).astype(np.float32)
        yield Contribution(next(iter(train_messages)), unflatten(mean, context.layout), 1)
