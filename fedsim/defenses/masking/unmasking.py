"""The server's side: taking the masks off the sum."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from fedsim.defenses.masking import shamir
from fedsim.defenses.masking.participant import PublicKeys, apply_pair_mask
from fedsim.defenses.masking.primitives import apply_mask, public_key


def remove_masks(
    total: NDArray[np.uint32],
    *,
    sharers: Mapping[int, PublicKeys],
    survivors: Collection[int],
    revealed: Mapping[int, Mapping[int, bytes]],
) -> None:
    """Turn the sum of the masked uploads into the sum of the updates, in place.

    Args:
        total: The survivors' uploads, added modulo 2³².
        sharers: The clients that finished stage 2, whose pairwise masks are in the uploads.
        survivors: Those of them that uploaded.
        revealed: At least a threshold of stage 4 answers, by the client that gave them.
    """
    for client, keys in sharers.items():
        secret = shamir.combine({holder: shares[client] for holder, shares in revealed.items()})
        if client in survivors:
            apply_mask(total, secret, subtract=True)
            continue
        if public_key(secret) != keys.mask:
            raise ValueError(f"the shares do not rebuild client {client}'s key")
        # Add the halves that the dropout never sent.
        for peer in survivors:
            apply_pair_mask(total, secret, sharers[peer].mask, own=client, peer=peer)
