"""From records' token ids to an attack's answer."""

from collections.abc import Sequence

from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.core.results import Guess, Sentence
from fedsim.models.model import Model


def guess_of(model: Model, records: Sequence[TokenIds], *, note: str = "") -> Guess:
    """Return these records, unverified, and their tokens."""
    return Guess(
        tokens=tuple(sorted({token for ids in records for token in ids})),
        sequences=tuple(Sentence(ids=ids, text=model.decode(ids)) for ids in records),
        note=note,
    )
