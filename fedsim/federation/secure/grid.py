"""The server's side: a grid that turns one train exchange into four."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import TypeVar

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.defenses.masking.fixed_point import FixedPoint
from fedsim.defenses.masking.participant import PublicKeys
from fedsim.defenses.masking.shamir import SHARE_BYTES
from fedsim.defenses.masking.unmasking import remove_masks
from fedsim.errors import RunError
from fedsim.federation.protocol import Exchange, GridDecorator, RoundAborted, Unusable
from fedsim.federation.secure.messages import (
    KEY,
    MASKED,
    OUT_OF_RANGE,
    PAYLOAD,
    Stage,
    pack,
    public_keys,
    unpack,
)
from fedsim.update import Upload, unflatten
from fedsim.wire import to_record

T = TypeVar("T")


class MaskingGrid(GridDecorator):
    """Answers one round's train messages with a single reply: the weighted mean Δθ."""

    def __init__(
        self, inner: Grid, exchange: Exchange, *, threshold: int, encoding: FixedPoint
    ) -> None:
        super().__init__(inner)
        self._exchange, self._threshold, self._encoding = exchange, threshold, encoding
        self._nodes = {member.client: node for node, member in exchange.cohort.items()}
        self._weights = {member.client: member.weight for member in exchange.cohort.values()}
        self._size = sum(map(math.prod, exchange.layout.values()))
        self._timeout: float | None = None

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        exchange, self._timeout = self._exchange, timeout
        orders = {exchange.cohort[m.metadata.dst_node_id].client: m for m in messages}

        roster = self._ask(Stage.ADVERTISE, {c: self._content() for c in orders}, _read_keys)
        all_keys = {client: b"".join(keys) for client, keys in roster.items()}
        boxes = self._ask(
            Stage.SHARE,
            {client: self._content(all_keys) for client in roster},
            lambda client, reply: _read_payload(reply, roster.keys() - {client}),
        )

        whole = sum(self._weights[client] for client in boxes)
        shares = {client: self._weights[client] / whole for client in boxes}
        total, survivors = self._add_uploads(orders, boxes, shares)

        revealed = self._ask(
            Stage.UNMASK,
            {client: self._content(survivors=survivors) for client in survivors},
            lambda client, reply: _read_shares(reply, boxes.keys()),
        )
        sharers = {client: roster[client] for client in boxes}
        try:
            remove_masks(total, sharers=sharers, survivors=survivors, revealed=revealed)
        except ValueError as reason:
            raise RoundAborted(str(reason)) from None

        weight = sum(self._weights[client] for client in survivors)
        mean = unflatten(self._encoding.decode(total, share=weight / whole), exchange.layout)
        exchange.traffic.contributors = survivors
        exchange.overhear(Upload("sum", tuple(survivors), mean))
        metrics = MetricRecord({"num-examples": weight})
        content = RecordDict({"arrays": to_record(mean), "metrics": metrics})
        return [Message(content, reply_to=orders[survivors[0]])]

    def _add_uploads(
        self,
        orders: Mapping[int, Message],
        boxes: Mapping[int, Mapping[int, bytes]],
        shares: Mapping[int, float],
    ) -> tuple[NDArray[np.uint32], list[int]]:
        """Have the clients train, and return the sum of their masked uploads, and who sent them."""
        requests = {}
        for client in boxes:
            inbox = {sender: sealed[client] for sender, sealed in boxes.items() if sender != client}
            requests[client] = self._content(inbox, share=shares[client])
            requests[client].update(orders[client].content)

        exchange, survivors = self._exchange, []
        total = np.zeros(self._size, np.uint32)
        for client, masked in self._send(Stage.UPLOAD, requests, self._read_upload):
            total += masked
            survivors.append(client)
            as_if_plain = self._encoding.decode(masked, share=shares[client])
            exchange.overhear(
                Upload(client, (client,), unflatten(as_if_plain, exchange.layout), True)
            )
        self._require_threshold(Stage.UPLOAD, len(survivors))
        return total, survivors

    def _content(
        self, payload: Mapping[int, bytes] | None = None, **settings: float | list[int]
    ) -> RecordDict:
        request = ConfigRecord({"round": self._exchange.round, **settings})
        return RecordDict({KEY: request, PAYLOAD: pack(payload or {})})

    def _read_upload(self, client: int, reply: Message) -> NDArray[np.uint32]:
        if KEY in reply.content:
            raise RunError(
                f"Client {client} cannot join the secure sum: "
                f"{reply.content.config_records[KEY][OUT_OF_RANGE]!s}. Raise "
                "defenses.secure_aggregation.max_value, or lower clients.lr."
            )
        masked = reply.content.array_records[MASKED][MASKED].numpy()
        if masked.shape != (self._size,) or masked.dtype != np.uint32:
            raise Unusable("its upload has the wrong size or type")
        return masked

    def _ask(
        self, stage: Stage, requests: Mapping[int, RecordDict], read: Callable[[int, Message], T]
    ) -> dict[int, T]:
        replies = dict(self._send(stage, requests, read))
        self._require_threshold(stage, len(replies))
        return replies

    def _send(
        self, stage: Stage, requests: Mapping[int, RecordDict], read: Callable[[int, Message], T]
    ) -> Iterator[tuple[int, T]]:
        messages = []
        for client, content in requests.items():
            content.config_records[KEY]["stage"] = stage.value
            messages.append(Message(content, self._nodes[client], MessageType.TRAIN))
        return self._exchange.collect(self.inner, messages, read, timeout=self._timeout)

    def _require_threshold(self, stage: Stage, clients: int) -> None:
        if clients < self._threshold:
            raise RoundAborted(
                f"{clients} clients finished the {stage} stage, "
                f"fewer than the threshold of {self._threshold}"
            )


def _read_keys(client: int, reply: Message) -> PublicKeys:
    keys = public_keys(reply.content)[client]
    if {len(key) for key in keys} != {32}:
        raise Unusable("its keys have the wrong length")
    return keys


def _read_shares(reply: Message, expected: Set[int]) -> dict[int, bytes]:
    shares = _read_payload(reply, expected)
    if {len(share) for share in shares.values()} != {SHARE_BYTES}:
        raise Unusable("its shares have the wrong length")
    return shares


def _read_payload(reply: Message, expected: Set[int]) -> dict[int, bytes]:
    payload = unpack(reply.content)
    if payload.keys() != expected or not all(isinstance(v, bytes) for v in payload.values()):
        raise Unusable("it did not send one share for each peer")
    return payload
