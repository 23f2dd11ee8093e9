"""A strategy plug-in: a malicious server that takes one client's update out of a secure sum.

It sends the real weights to its victim, and zeros to everyone else. A network of zeros has no
gradient, so the sum is the victim's update alone (after Pasquini, Francati and Ateniese, 2022).
Masks that are bound to the weights do not cancel then, and the sum is noise.

    fedsim sweep configs/sweeps/malicious_server.yaml
"""

from collections.abc import Iterable

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg


class Isolate(FedAvg):
    """Silence all of a round's clients but one. `victim` is its place among them, from 0."""

    works_on_sum = True

    def __init__(self, victim: int = 0) -> None:
        if victim < 0:
            raise ValueError("victim counts from 0.")
        super().__init__()
        self.victim = victim

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = list(grid.get_node_ids())
        victim = nodes[self.victim % len(nodes)]
        dead = ArrayRecord({name: Array(np.zeros_like(a.numpy())) for name, a in arrays.items()})
        orders = list(super().configure_train(server_round, arrays, config, grid))
        for order in orders:
            if order.metadata.dst_node_id != victim:
                order.content = RecordDict({**order.content, self.arrayrecord_key: dead})
        return orders

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return None, None  # such a round is of no use for training, so the model stays
