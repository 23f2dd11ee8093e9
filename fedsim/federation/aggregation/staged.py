"""What the servers of masked and of encrypted sums have in common: asking stage by stage."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.core.errors import RunError
from fedsim.core.update import Upload, unflatten
from fedsim.defenses.secagg.parameters import Encoding
from fedsim.defenses.secagg.weighting import Weighting
from fedsim.federation.aggregation.collector import (
    Collector,
    Contribution,
    RoundAborted,
    RoundContext,
    Unusable,
)
from fedsim.federation.aggregation.secagg.messages import (
    KEY,
    MASKED,
    OUT_OF_RANGE,
    PAYLOAD,
    Stage,
    pack,
)
from fedsim.federation.serde import view

T = TypeVar("T")


class StagedCollector(Collector):
    """Aborts when fewer than `quorum` clients finish a stage."""

    def __init__(self, grid: Grid, context: RoundContext, encoding: Encoding, quorum: int) -> None:
        super().__init__(grid, context)
        self._encoding, self._quorum = encoding, quorum
        self._nodes = {member.client: node for node, member in context.cohort.items()}

    def _open_sum(
        self, total: NDArray[np.uint32], survivors: list[int], fractions: Mapping[int, float]
    ) -> Iterator[Upload | Contribution]:
        """Yield the mean, as the server sees it and as the round's one contribution."""
        fraction = sum(fractions[client] for client in survivors)
        values = self._encoding.decode(total, weight_fraction=fraction, clients=len(survivors))
        mean = unflatten(values, self._context.layout)
        self._stats.contributors = tuple(survivors)
        yield Upload("sum", tuple(survivors), mean)
        yield Contribution(survivors[0], mean, sum(self._weights[c] for c in survivors))

    def _weighting(self, clients: Collection[int]) -> Weighting:
        return Weighting(self._weight_fractions(clients), sum(self._weights[c] for c in clients))

    def _weight_fractions(self, clients: Collection[int]) -> dict[int, float]:
        whole = sum(self._weights[client] for client in clients)
        return {client: self._weights[client] / whole for client in clients}

    def _content(self, payload: Mapping[int, bytes] | None = None, **settings: Any) -> RecordDict:
        request = ConfigRecord({"round": self._context.round, **settings})
        return RecordDict({KEY: request, PAYLOAD: pack(payload or {})})

    def _read_integers(self, client: int, reply: Message) -> NDArray[np.uint32]:
        values = view(reply.content.array_records[MASKED][MASKED])
        if values.shape != (self._context.size,) or values.dtype != np.uint32:
            raise Unusable("its upload has the wrong size or type")
        return values

    def _require_in_range(self, client: int, reply: Message, *, defense: str) -> None:
        if KEY in reply.content:
            raise RunError(
                f"Client {client} cannot join the secure sum: "
                f"{reply.content.config_records[KEY][OUT_OF_RANGE]!s}. Raise "
                f"defenses.{defense}.max_value, or lower clients.lr."
            )

    def _ask(
        self, stage: Stage, requests: Mapping[int, RecordDict], read: Callable[[int, Message], T]
    ) -> dict[int, T]:
        replies = dict(self._send(stage, requests, read))
        self._require_quorum(stage, len(replies))
        return replies

    def _send(
        self, stage: Stage, requests: Mapping[int, RecordDict], read: Callable[[int, Message], T]
    ) -> Iterator[tuple[int, T]]:
        messages = {}
        for client, content in requests.items():
            content.config_records[KEY]["stage"] = stage.value
            messages[client] = Message(content, self._nodes[client], MessageType.TRAIN)
        return self._exchange(messages, read)

    def _require_quorum(self, stage: Stage, clients: int) -> None:
        if clients < self._quorum:
            raise RoundAborted(
                f"{clients} clients finished the {stage} stage, "
                f"fewer than the threshold of {self._quorum}"
            )
