"""The server's side: taking the masks off the sum."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from fedsim.defenses.secagg import shamir
from fedsim.defenses.secagg.client import PublicKeys, pair_mask
from fedsim.defenses.secagg.primitives import Mask, apply_masks, public_key


def remove_masks(
    total: NDArray[np.uint32],
    *,
    sharers: Mapping[int, PublicKeys],
    survivors: Collection[int],
    revealed: Mapping[int, Mapping[int, bytes]],
    threshold: int,
    neighbors: Mapping[int, Collection[int]],
    binding: str = "",
) -> None:
    """Turn the sum of the masked uploads into the sum of the updates, in place.

    Args:
        total: The survivors' uploads, added modulo 2³².
        sharers: The clients that finished stage 2, whose pairwise masks are in the uploads.
        survivors: Those of them that uploaded.
        revealed: The answers to stage 4, by the client that gave them.
        threshold: The shares that rebuild a secret.
        neighbors: With whom each client masked.
        binding: What the masks were bound to.
    """
    held: dict[int, dict[int, bytes]] = defaultdict(dict)
    for holder, shares in revealed.items():
        for client, share in shares.items():
            if len(held[client]) < threshold:
                held[client][holder] = share

    alive, masks = set(survivors), list[Mask]()
    for client, keys in sharers.items():
        if len(held[client]) < threshold:
            raise ValueError(f"too few of client {client}'s neighbors are left")
        secret = shamir.combine(held[client])
        if client in alive:
            masks.append(Mask(secret, subtract=True))
            continue
        if public_key(secret) != keys.mask:
            raise ValueError(f"the shares do not rebuild client {client}'s key")
        # Add the halves that the dropout never sent.
        masks += (
            pair_mask(secret, sharers[peer].mask, own=client, peer=peer, binding=binding)
            for peer in alive.intersection(neighbors[client])
        )
    apply_masks(total, masks)
