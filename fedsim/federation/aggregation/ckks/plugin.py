"""The `homomorphic` defense."""

from collections.abc import Callable
from importlib.util import find_spec

from flwr.clientapp.typing import Mod
from flwr.serverapp import Grid
from pydantic import PositiveFloat

from fedsim.core.client_log import ClientLog
from fedsim.core.config.schema import PublicConfig
from fedsim.core.errors import InputError
from fedsim.defenses.ckks import BYTES_A_VALUE
from fedsim.defenses.secagg.fixed_point import FixedPoint
from fedsim.federation.aggregation.base import SumProtocol
from fedsim.federation.aggregation.ckks.collector import EncryptedCollector
from fedsim.federation.aggregation.ckks.mod import EncryptingMod
from fedsim.federation.aggregation.collector import Collector, RoundContext
from fedsim.federation.aggregation.secagg.messages import Stage


class Homomorphic(SumProtocol):
    """Encrypt every update with CKKS. The server adds them, and one client decrypts the sum."""

    display_name = "Homomorphic aggregation"
    changes_update = False
    stages = (Stage.ADVERTISE, Stage.UPLOAD, Stage.UNMASK)

    max_value: PositiveFloat = 1.0
    """The largest size of one entry of an update. A smaller bound gives a finer scale."""
    max_megabytes: PositiveFloat = 500
    """The largest upload. Each value takes 32 bytes."""

    def check(self, config: PublicConfig) -> None:
        if not find_spec("tenseal"):
            raise InputError("defenses.homomorphic: needs TenSEAL. Install fedsim's [ckks] extra.")
        self.check_cohort("homomorphic", config)

    def check_update(self, config: PublicConfig, *, values: int) -> None:
        if (megabytes := values * BYTES_A_VALUE / 1e6) > self.max_megabytes:
            raise InputError(
                f"defenses.homomorphic: each client would upload {megabytes:,.0f} MB a round, "
                f"over max_megabytes ({self.max_megabytes:g}). Train less with model.lora or "
                "clients.frozen, or use secure_aggregation, which takes an eighth of that."
            )

    def claim(self, config: PublicConfig) -> str:
        return (
            "The server adds ciphertexts and holds no secret key. Each round, the first client "
            "that answers makes the key and decrypts the weighted sum over at least "
            f"{self.quorum(config)} clients. That client and the server both learn the sum, "
            "which is not private. This assumes that the server follows the protocol and does not "
            "collude with that client, whose key would open every upload."
        )

    def collector(self, grid: Grid, context: RoundContext, config: PublicConfig) -> Collector:
        return EncryptedCollector(grid, context, self._encoding(config), self.quorum(config))

    def client_mod(self, config: PublicConfig, client_log: Callable[[int], ClientLog]) -> Mod:
        return EncryptingMod(self._encoding(config), self.quorum(config), client_log)

    def _encoding(self, config: PublicConfig) -> FixedPoint:
        return FixedPoint(self.max_value, config.clients.cohort_size)
