"""A client's side of one round of secure aggregation."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fedsim.core.seeds import new_secret
from fedsim.defenses.secagg import shamir
from fedsim.defenses.secagg.primitives import (
    Mask,
    agree,
    apply_masks,
    public_key,
    seal,
    unseal,
)


class Refused(Exception):
    """The server asked for something that could expose a client."""


class PublicKeys(NamedTuple):
    """What a client advertises: a key for sealing shares, and one for pairwise masks."""

    channel: bytes
    mask: bytes


def pair_mask(secret: bytes, peer_key: bytes, *, own: int, peer: int, binding: str) -> Mask:
    """Return client `own`'s half of the mask that it shares with `peer`.

    The halves cancel only if both have the same `binding`, a hash of what they were sent. That
    defeats a server that sends clients different weights (Pasquini, Francati and Ateniese, 2022).
    """
    return Mask(agree(secret, peer_key, purpose=f"mask {binding}"), subtract=own > peer)


class Participant(BaseModel):
    """Holds one round's fresh secrets, and answers each stage once, in order.

    It converts to and from JSON, because Flower may handle each message in a new process.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    client: int = Field(ge=0)
    threshold: int = Field(ge=2)
    stages_done: int = 0
    channel_secret: bytes = Field(default_factory=new_secret, repr=False)
    mask_secret: bytes = Field(default_factory=new_secret, repr=False)
    own_seed: bytes = Field(default_factory=new_secret, repr=False)
    roster: dict[int, PublicKeys] = {}
    held: dict[int, bytes] = Field({}, repr=False)
    """For each client, a share of its own seed and then a share of its mask secret."""

    def advertise(self) -> PublicKeys:
        """Stage 1: return the public keys."""
        self._enter(1)
        return self._keys()

    def share(self, roster: Mapping[int, PublicKeys]) -> dict[int, bytes]:
        """Stage 2: given our neighbors' keys, return sealed shares of our secrets for each peer."""
        self._enter(2)
        self._require_threshold(len(roster))
        if 2 * self.threshold <= len(roster):
            raise Refused("two halves of this cohort could each reach the threshold")
        distinct = {key for keys in roster.values() for key in keys}
        if roster.get(self.client) != self._keys() or len(distinct) != 2 * len(roster):
            raise Refused("the roster changes or repeats a key")

        self.roster = dict(roster)
        seeds = shamir.split(self.own_seed, holders=roster, threshold=self.threshold)
        secrets = shamir.split(self.mask_secret, holders=roster, threshold=self.threshold)
        self.held = {self.client: seeds[self.client] + secrets[self.client]}
        return {
            peer: seal(
                self._channel(peer), seeds[peer] + secrets[peer], label=f"{self.client}>{peer}"
            )
            for peer in roster.keys() - {self.client}
        }

    def mask(
        self, vector: NDArray[np.uint32], inbox: Mapping[int, bytes], *, binding: str = ""
    ) -> None:
        """Stage 3: given the peers' sealed shares and the binding, mask `vector` in place."""
        self._enter(3)
        if not inbox.keys() <= self.roster.keys() - {self.client}:
            raise Refused("shares came from outside the roster")
        self._require_threshold(len(inbox) + 1)
        masks = [Mask(self.own_seed)]
        for peer, box in inbox.items():
            try:
                self.held[peer] = unseal(self._channel(peer), box, label=f"{peer}>{self.client}")
            except (InvalidTag, ValueError):
                raise Refused(f"the shares from client {peer} were tampered with") from None
            key = self.roster[peer].mask
            masks.append(
                pair_mask(self.mask_secret, key, own=self.client, peer=peer, binding=binding)
            )
        apply_masks(vector, masks)

    def unmask(self, survivors: Collection[int]) -> dict[int, bytes]:
        """Stage 4: return a share of each survivor's own seed and each dropout's mask secret."""
        self._enter(4)
        alive = self.held.keys() & survivors
        if self.client not in alive:
            raise Refused("the survivors are not this round's clients")
        self._require_threshold(len(alive))
        return {
            peer: both[: shamir.SHARE_BYTES] if peer in alive else both[shamir.SHARE_BYTES :]
            for peer, both in self.held.items()
        }

    def _enter(self, stage: int) -> None:
        if stage != self.stages_done + 1:
            raise Refused(f"stage {stage} is out of order")
        self.stages_done = stage

    def _require_threshold(self, clients: int) -> None:
        if clients < self.threshold:
            raise Refused(f"{clients} clients are fewer than the threshold of {self.threshold}")

    def _keys(self) -> PublicKeys:
        return PublicKeys(public_key(self.channel_secret), public_key(self.mask_secret))

    def _channel(self, peer: int) -> bytes:
        return agree(self.channel_secret, self.roster[peer].channel, purpose="channel")
