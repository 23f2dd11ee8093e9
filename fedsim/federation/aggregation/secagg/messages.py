"""The names and encodings that both ends of secure aggregation use."""

import hashlib
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, cast

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedsim.defenses.secagg.client import PublicKeys
from fedsim.defenses.secagg.weighting import Weighting

KEY = "secure-aggregation"
"""The `ConfigRecord` with the stage and its settings."""
PAYLOAD = "secure-aggregation.payload"
"""The `ConfigRecord` with keys or shares, by client."""
MASKED = "masked"
"""The `ArrayRecord` with a masked upload, and its one array."""
OUT_OF_RANGE = "out-of-range"
"""Set in place of an upload by a client whose update would overflow."""


class Stage(StrEnum):
    """The four exchanges."""

    ADVERTISE = "advertise"
    SHARE = "share"
    UPLOAD = "upload"
    UNMASK = "unmask"


def is_training(message: Message) -> bool:
    """Whether a message's type is `train`, or `train.` and an action."""
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def model_hash(content: RecordDict) -> str:
    """Return the SHA-256 of the weights in a train message."""
    digest = hashlib.sha256()
    for record in content.array_records.values():
        for name in sorted(record):
            digest.update(f"{len(name)} {name} {len(record[name].data)} ".encode())
            digest.update(record[name].data)
    return digest.hexdigest()


def weighting_settings(weighting: Weighting) -> dict[str, Any]:
    """Encode the shares of the mean, for a stage's settings."""
    clients, shares = list(weighting.shares), list(map(float, weighting.shares.values()))
    return {"clients": clients, "shares": shares, "total": weighting.total}


def read_weighting(request: ConfigRecord) -> Weighting:
    """Decode them."""
    sent = cast(Mapping[str, Any], request)
    return Weighting(dict(zip(sent["clients"], sent["shares"], strict=True)), sent["total"])


def pack(by_client: Mapping[int, bytes]) -> ConfigRecord:
    """Encode a payload."""
    return ConfigRecord({str(client): value for client, value in by_client.items()})


def unpack(content: RecordDict) -> dict[int, bytes]:
    """Decode a message's payload."""
    return {int(k): cast(bytes, value) for k, value in content.config_records[PAYLOAD].items()}


def public_keys(content: RecordDict) -> dict[int, PublicKeys]:
    """Decode a payload in which each client's two keys are joined."""
    return {client: PublicKeys(both[:32], both[32:]) for client, both in unpack(content).items()}
