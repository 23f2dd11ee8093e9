"""The two grids of a round: one collects Δθ, and one turns it into what a strategy expects."""

from collections.abc import Iterable

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.federation.protocol import Exchange, GridDecorator
from fedsim.update import Arrays, Layout, Upload
from fedsim.wire import arrays_in, to_record


class PlainGrid(GridDecorator):
    """Collects each client's Δθ in the clear, and drops any that would corrupt the model."""

    def __init__(self, inner: Grid, exchange: Exchange) -> None:
        super().__init__(inner)
        self._exchange = exchange

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        exchange, usable = self._exchange, []
        for node, reply in exchange.collect(self.inner, list(messages), timeout=timeout).items():
            client, update = exchange.cohort[node].client, arrays_in(reply)
            if flaw := _flaw(update, exchange.layout):
                exchange.traffic.dropped[client] = flaw
                continue
            exchange.traffic.contributors.append(client)
            exchange.overhear(Upload(client, (client,), update))
            usable.append(reply)
        return usable


class StrategyGrid(GridDecorator):
    """Shows a strategy only this round's cohort, and hands it θ + Δθ for every parameter."""

    def __init__(self, inner: Grid, exchange: Exchange, weights: Arrays) -> None:
        super().__init__(inner)
        self._exchange, self._weights = exchange, weights

    def get_node_ids(self) -> Iterable[int]:
        return list(self._exchange.cohort)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        replies = list(self.inner.send_and_receive(messages, timeout=timeout))
        for reply in replies:
            update = arrays_in(reply)
            trained = {k: w + update[k] if k in update else w for k, w in self._weights.items()}
            reply.content["arrays"] = to_record(trained)
        return replies


def _flaw(update: Arrays, layout: Layout) -> str | None:
    if {name: array.shape for name, array in update.items()} != layout:
        return "its update has the wrong parameters or shapes"
    if not all(np.isfinite(array).all() for array in update.values()):
        return "its update holds NaN or infinity; lower clients.lr"
    return None
