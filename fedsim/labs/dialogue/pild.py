"""Dialogues with personas, in the format of the PILD data set."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ValidationError

from fedsim.core.charset import decode
from fedsim.core.errors import InputError, blaming
from fedsim.data.readers.sources import read_bytes

Links: TypeAlias = NDArray[np.bool_]
"""Which utterance reveals which fact. Shape (utterances, facts)."""

_FORMAT = (
    '[{"dialogue": [{"A": ["hi", [0]], "B": ["hello", [1]]}], "pa": {"1": "..."}, "pb": {...}}]'
)


@dataclass(frozen=True)
class Speaker:
    """What a detector sees of one side of a dialogue. Each utterance answers one of `heard`."""

    dialogue: int
    side: str
    utterances: tuple[str, ...]
    heard: tuple[str, ...]
    facts: tuple[str, ...]


def _numbered(facts: Any) -> Any:
    return dict(enumerate(facts, start=1)) if isinstance(facts, list) else facts


_Said: TypeAlias = Annotated[
    tuple[str | None, list[int]], BeforeValidator(lambda v: (v, []) if isinstance(v, str) else v)
]
_Facts: TypeAlias = Annotated[dict[int, str | None], BeforeValidator(_numbered)]


class _Turn(BaseModel, extra="forbid"):
    A: _Said = (None, [])
    B: _Said = (None, [])


class _Dialogue(BaseModel):
    dialogue: list[_Turn]
    pa: _Facts = {}
    pb: _Facts = {}


def read_dialogues(path: Path) -> tuple[list[Speaker], list[Links]]:
    """Return the speakers who have facts and say something, and apart from them their labels."""
    speakers, links = [], []
    with blaming(path):
        for number, item in enumerate(_items(path), start=1):
            for speaker, linked in _sides(number, item):
                speakers.append(speaker)
                links.append(linked)
        if not speakers:
            raise InputError(f"no speaker has both facts and utterances. Write {_FORMAT}.")
    return speakers, links


def _items(path: Path) -> list[Any]:
    text, _ = decode(read_bytes(path), fix="Save it as UTF-8.")
    try:
        items = json.loads(text, parse_constant=lambda _: None)  # a missing fact is NaN
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error}). Correct it there.") from None
    return items if isinstance(items, list) else [items]


def _sides(number: int, item: Any) -> list[tuple[Speaker, Links]]:
    try:
        dialogue = _Dialogue.model_validate(item)
    except ValidationError as error:
        first = error.errors()[0]
        where = ", ".join([f"dialogue {number}", *map(str, first["loc"])])
        raise InputError(f"{where}: {first['msg']}. Write {_FORMAT}.") from None
    turns = [said for turn in dialogue.dialogue for said in (turn.A, turn.B)]
    before = ["", *(text or "" for text, _ in turns)]
    sides = []
    for start, (side, persona) in enumerate([("A", dialogue.pa), ("B", dialogue.pb)]):
        facts = {key: fact for key, fact in persona.items() if fact and fact.strip()}
        own = [at for at in range(start, len(turns), 2) if before[at + 1].strip()]
        if stray := {key for at in own for key in turns[at][1]} - {0, *persona}:
            raise InputError(
                f"dialogue {number}: {side} has no fact {min(stray)}. Correct the link."
            )
        if facts and own:
            said, heard = (tuple(before[at + shift] for at in own) for shift in (1, 0))
            linked = np.array([[key != 0 and key in turns[at][1] for key in facts] for at in own])
            sides.append((Speaker(number, side, said, heard, tuple(facts.values())), linked))
    return sides
