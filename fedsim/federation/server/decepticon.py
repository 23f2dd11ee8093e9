"""The strategy that sends the weights of `fedsim.attacks.inversion.decepticon`."""

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedsim.attacks.inversion.decepticon.trap import MOST_TRIGGER_TOKENS, Design, Trap, require_gpt2
from fedsim.attacks.inversion.decepticon.weights import craft
from fedsim.core.config.schema import PublicConfig
from fedsim.core.errors import InputError
from fedsim.core.update import Arrays
from fedsim.federation.defense_stack import choose_defenses
from fedsim.federation.serde import to_record
from fedsim.models.model import Model


class DecepticonServer(FedAvg):
    """Send everyone weights that capture their records, or only those with a `trigger` phrase."""

    works_on_sum = True
    _craft: Callable[[], Arrays]

    def __init__(self, trigger: str | int = "") -> None:
        super().__init__()
        self.trigger = str(trigger).strip()
        self.for_attacks: dict[str, Any] = {}

    def prepare_for_model(self, model: Model, config: PublicConfig) -> None:
        """Design the weights for this model, or raise `InputError`."""
        try:
            require_gpt2(model)
            if config.clients.frozen or config.model.dtype != "float32":
                raise InputError("it needs clients that train every weight, in float32")
        except InputError as error:
            raise InputError(f"strategy: decepticon cannot run, as {error}.") from None
        # With bins in several blocks, some gradients are too large for a secure sum's range.
        summed = choose_defenses(config).protocol is not None
        blocks = 1 if summed else model.network.config.n_layer - 1
        design = Design(blocks=blocks, trigger=self._phrase(model))
        self.for_attacks = {"decepticon": design.model_dump(mode="json")}
        self._craft = lambda: craft(Trap(design, model), model)

    def _phrase(self, model: Model) -> tuple[tuple[int, ...], ...]:
        """A phrase has other tokens at the start of a record than after a space."""
        if not self.trigger:
            return ()
        first, later = model.encode_part(self.trigger), model.encode_part(f" {self.trigger}")
        if (length := min(len(first), len(later))) > MOST_TRIGGER_TOKENS:
            raise InputError(
                f"strategy.trigger: has {length} tokens, and the most is {MOST_TRIGGER_TOKENS}. "
                "Shorten it."
            )
        return tuple(zip(first[-length:], later[-length:], strict=True))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return super().configure_train(server_round, to_record(self._craft()), config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return None, None  # such a round trains nothing, so the model stays
