"""The server's side: four exchanges, after which it has only the sum."""

from collections.abc import Iterator, Set

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.core.update import Upload, unflatten
from fedsim.defenses.secagg.client import PublicKeys
from fedsim.defenses.secagg.graph import neighborhoods
from fedsim.defenses.secagg.parameters import SecAggParameters
from fedsim.defenses.secagg.server import remove_masks
from fedsim.defenses.secagg.shamir import SHARE_BYTES
from fedsim.federation.aggregation.collector import (
    Contribution,
    RoundAborted,
    RoundContext,
    Unusable,
)
from fedsim.federation.aggregation.secagg.messages import (
    Stage,
    model_hash,
    public_keys,
    unpack,
    weighting_settings,
)
from fedsim.federation.aggregation.staged import StagedCollector


class MaskingCollector(StagedCollector):
    """Gets public keys, relays secret shares, adds the masked uploads, and removes the masks."""

    def __init__(self, grid: Grid, context: RoundContext, parameters: SecAggParameters) -> None:
        super().__init__(grid, context, parameters.encoding, parameters.quorum)
        self._parameters = parameters

    def _play(self, train_messages: dict[int, Message]) -> Iterator[Upload | Contribution]:
        parameters, context = self._parameters, self._context
        near = neighborhoods(train_messages, cohort=parameters.cohort, degree=parameters.degree)

        requests = {client: self._content() for client in train_messages}
        advertised = self._ask(Stage.ADVERTISE, requests, _read_keys)
        keys = {client: b"".join(both) for client, both in advertised.items()}
        boxes = self._ask(
            Stage.SHARE,
            {c: self._content({peer: keys[peer] for peer in near[c] & keys.keys()}) for c in keys},
            lambda client, reply: _read_payload(reply, (near[client] & keys.keys()) - {client}),
        )

        weighting, requests = self._weighting(boxes), {}
        fractions, settings = weighting.shares, weighting_settings(weighting)
        for client, peers in boxes.items():
            inbox = {peer: boxes[peer][client] for peer in peers if peer in boxes}
            requests[client] = self._content(inbox, **settings)
            requests[client].update(train_messages[client].content)
        total, survivors = np.zeros(context.size, np.uint32), []
        for client, masked in self._send(Stage.UPLOAD, requests, self._read_upload):
            total += masked
            survivors.append(client)
            if context.attacked is None or client in context.attacked:
                as_if_plain = self._encoding.decode(masked, weight_fraction=fractions[client])
                yield Upload(client, (client,), unflatten(as_if_plain, context.layout), masked=True)
        self._require_quorum(Stage.UPLOAD, len(survivors))

        revealed = self._ask(
            Stage.UNMASK,
            {client: self._content(survivors=survivors) for client in survivors},
            lambda client, reply: _read_shares(reply, near[client] & boxes.keys()),
        )
        # Only a dropout's masks are rebuilt, so only then is the hash needed.
        hashed = parameters.bind_to_model and len(survivors) < len(boxes)
        model = self._model_hash(train_messages[survivors[0]]) if hashed else ""
        try:
            remove_masks(
                total,
                sharers={client: advertised[client] for client in boxes},
                survivors=survivors,
                revealed=revealed,
                threshold=parameters.threshold,
                neighbors=near,
                binding=weighting.digest + model,
            )
        except ValueError as reason:
            raise RoundAborted(str(reason)) from None
        yield from self._open_sum(total, survivors, fractions)

    def _model_hash(self, sent: Message) -> str:
        return model_hash(sent.content)

    def _read_upload(self, client: int, reply: Message) -> NDArray[np.uint32]:
        self._require_in_range(client, reply, defense="secure_aggregation")
        return self._read_integers(client, reply)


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
