"""A grid for Flower's runtimes that waits no longer than it must."""

import math
import time
from collections.abc import Iterable

from flwr.app import Message

from fedsim.federation.engines.flower.bundling import bundled, unbundled
from fedsim.federation.grid_decorator import GridDecorator

_INTERVAL = 0.05  # Flower's own grids look every 3 s, and hold all replies until the last
_FOREVER = 1e9  # seconds


class PollingGrid(GridDecorator):
    """Yields each reply as it comes, and sends nothing to a node that has left."""

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        online = set(self.get_node_ids())
        wanted = [message for message in messages if message.metadata.dst_node_id in online]
        for message in wanted:  # Flower drops one that is unanswered after 12 hours
            message.metadata.ttl = min(message.metadata.ttl + (timeout or math.inf), _FOREVER)
        awaited = set(filter(None, self.push_messages(bundled(wanted))))
        deadline = time.monotonic() + (timeout or math.inf)
        while awaited:
            # One more look after the deadline: an attack on an earlier reply may have run past it.
            late = time.monotonic() > deadline
            for reply in self.pull_messages(list(awaited)):
                awaited.discard(reply.metadata.reply_to_message_id)
                yield unbundled(reply)
            if late:
                return
            time.sleep(_INTERVAL * bool(awaited))
