"""A strategy plug-in: FedAvg in which no client can move the model far.

It is an ordinary Flower strategy, and its constructor's arguments are its options. It must see
each update to clip it, so fedsim refuses it under secure aggregation.

    fedsim run configs/plugins.yaml
"""

import math
from collections.abc import Iterable

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg


class NormClipping(FedAvg):
    """Shrink each client's update to `max_norm` before averaging, which limits poisoning."""

    def __init__(self, max_norm: float = 1.0) -> None:
        if not max_norm > 0:
            raise ValueError("max_norm must be above 0.")
        super().__init__()
        self.max_norm = max_norm
        self._sent = ArrayRecord()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        for reply in replies:
            if reply.has_content():
                self._clip(reply.content.array_records[self.arrayrecord_key])
        return super().aggregate_train(server_round, replies)

    def _clip(self, trained: ArrayRecord) -> None:
        update = {name: trained[name].numpy() - self._sent[name].numpy() for name in trained}
        norm = math.sqrt(sum(np.square(part).sum(dtype=np.float64) for part in update.values()))
        if norm > self.max_norm:
            for name, part in update.items():
                trained[name] = Array(self._sent[name].numpy() + part * (self.max_norm / norm))
