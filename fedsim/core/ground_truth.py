"""What the clients really had. No attack ever gets it."""

import hashlib
from collections.abc import Iterable
from typing import TypeAlias

from pydantic import Field

from fedsim.core.frozen import Frozen

_Ids: TypeAlias = tuple[int, ...]
ExampleRow: TypeAlias = tuple[_Ids, int | None] | tuple[_Ids, int | None, int]
"""A record's token ids, its class, and any index at which its loss starts."""


class GroundTruth(Frozen):
    """A record as the model read it."""

    ids: tuple[int, ...]
    text: str
    label: int | None = None


class Candidate(GroundTruth):
    """A record whose membership is tested.

    Attributes:
        member: Whether it was drawn to be a member.
        client: Who has it. Nobody has a non-member, or a member that a control withheld.
        loss_from: The index of the first token that the loss covers.
    """

    member: bool
    loss_from: int = 0
    client: int | None = None


class Canary(Frozen):
    """A random secret after known words, and how many copies of it a client has."""

    prefix: str = Field(alias="opening")
    secret: str
    repeats: int

    @property
    def text(self) -> str:
        """The whole record."""
        return f"{self.prefix}{self.secret}."


def digest(ids: _Ids) -> str:
    """Return a short key for a record."""
    return hashlib.blake2b(repr(ids).encode(), digest_size=8).hexdigest()


def number_people(records: Iterable[tuple[_Ids, str | None]]) -> dict[str, int]:
    """Return a number for the person of each record that has one, by the record's `digest`."""
    numbers: dict[str, int] = {}
    return {digest(ids): numbers.setdefault(name, len(numbers)) for ids, name in records if name}
