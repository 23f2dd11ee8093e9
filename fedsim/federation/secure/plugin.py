"""The `secure_aggregation` defense."""

import math
from collections.abc import Callable

from flwr.clientapp.typing import Mod
from flwr.serverapp import Grid
from pydantic import PositiveFloat

from fedsim.config import PublicConfig
from fedsim.defenses.masking.fixed_point import FixedPoint
from fedsim.errors import InputError
from fedsim.federation.protocol import AggregationProtocol, Exchange
from fedsim.federation.secure.grid import MaskingGrid
from fedsim.federation.secure.mod import MaskingMod
from fedsim.ledger import Ledger


class SecureAggregation(AggregationProtocol):
    """Mask every update, so that the server learns only a round's sum."""

    threshold: int | None = None
    """The fewest clients that can finish a round. Unset: the smallest majority of the cohort."""
    max_value: PositiveFloat = 1.0
    """The largest size of one entry of an update. A smaller bound gives a finer scale."""

    def check(self, config: PublicConfig) -> None:
        cohort = config.clients.cohort_size
        if cohort < 2:
            raise InputError(
                "defenses.secure_aggregation: the sum of one client hides nothing. Raise "
                "clients.count or clients.fraction, so that each round has at least 2."
            )
        if not cohort // 2 < self._threshold(config) <= cohort:
            raise InputError(
                f"defenses.secure_aggregation.threshold: is {self.threshold}, but must be more "
                f"than half and at most all of a round's {cohort} clients. "
                f"Choose from {cohort // 2 + 1} to {cohort}."
            )

    def claim(self, config: PublicConfig) -> str:
        threshold = self._threshold(config)
        return (
            f"The server learns each round's weighted sum over at least {threshold} clients, who "
            "they were, and their weights, and nothing else. This assumes that it follows the "
            f"protocol and colludes with fewer than {threshold} clients; colluders can subtract "
            "their own updates. The sum itself is not private. Updates are rounded to multiples "
            f"of 1 / 2^{math.log2(self._encoding(config).scale):.1f}."
        )

    def wrap_grid(self, grid: Grid, exchange: Exchange, config: PublicConfig) -> Grid:
        return MaskingGrid(
            grid, exchange, threshold=self._threshold(config), encoding=self._encoding(config)
        )

    def client_mod(self, config: PublicConfig, ledger: Callable[[int], Ledger]) -> Mod:
        return MaskingMod(self._threshold(config), self._encoding(config), ledger)

    def _threshold(self, config: PublicConfig) -> int:
        return config.clients.cohort_size // 2 + 1 if self.threshold is None else self.threshold

    def _encoding(self, config: PublicConfig) -> FixedPoint:
        return FixedPoint(self.max_value, config.clients.cohort_size)
