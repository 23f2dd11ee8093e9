"""One round of the real masking protocol, with the server's running total after each stage."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedsim.core.update import Arrays, flatten, unflatten
from fedsim.defenses.secagg.client import Participant
from fedsim.defenses.secagg.fixed_point import FixedPoint
from fedsim.defenses.secagg.server import remove_masks

_THRESHOLD = 2


@dataclass(frozen=True)
class Stage:
    """The server's total, decoded as if it had no masks.

    Attributes:
        inside: The clients whose uploads it holds.
        unmasked: Whether the masks that do not cancel have been taken off.
        total: The mean so far.
    """

    inside: list[int]
    unmasked: bool
    total: Arrays


def masked_sum(updates: Mapping[int, Arrays], *, dropout: int | None) -> Iterator[Stage]:
    """Yield the total after each upload, and then without masks. `dropout` never uploads."""
    layout = {name: array.shape for name, array in updates[0].items()}
    encoding, share = FixedPoint(max_value=1, cohort=len(updates)), 1 / len(updates)
    parties = {client: Participant(client=client, threshold=_THRESHOLD) for client in updates}
    roster = {client: party.advertise() for client, party in parties.items()}
    sealed = {client: party.share(roster) for client, party in parties.items()}
    survivors = [client for client in updates if client != dropout]
    total = np.zeros(len(flatten(updates[0])), np.uint32)

    def decoded() -> Arrays:
        return unflatten(encoding.decode(total, weight_fraction=share * len(survivors)), layout)

    for count, client in enumerate(survivors, 1):
        upload = encoding.encode([flatten(updates[client])], weight_fraction=share)
        peers = [peer for peer in updates if peer != client]
        parties[client].mask(upload, {peer: sealed[peer][client] for peer in peers})
        total += upload
        yield Stage(survivors[:count], False, decoded())
    remove_masks(
        total,
        sharers=roster,
        survivors=survivors,
        revealed={client: parties[client].unmask(survivors) for client in survivors},
        threshold=_THRESHOLD,
        neighbors=dict.fromkeys(roster, roster),
    )
    yield Stage(survivors, True, decoded())
