"""Tokens as a reader can see them. In many scripts, one letter is several tokens of a byte each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fedsim.core.escape import printable

_BROKEN = "\ufffd"  # what decoding gives for a part of a letter
_MOST_LETTERS = 2


class Piece(NamedTuple):
    """The fewest tokens in a row that spell whole letters."""

    text: str
    tokens: Sequence[int]


def pieces(tokenizer: Any, ids: Sequence[int]) -> list[Piece]:
    """Cut a record at every token that ends a letter."""
    found, start, before = [], 0, ""
    for end in range(1, len(ids) + 1):
        # From the first token, since some tokenizers drop a space at the start.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        if end == len(ids) or not text.endswith(_BROKEN):
            found.append(Piece(printable(text[len(before) :]), ids[start:end]))
            start, before = end, text
    return found


def labels(tokenizer: Any, tokens: Iterable[int], beside: Iterable[Piece]) -> dict[int, str]:
    """Name tokens. A part of a letter is named after the letters that it spells in `beside`."""
    letters: dict[int, dict[str, None]] = defaultdict(dict)
    for piece in beside:
        for token in piece.tokens if _BROKEN not in piece.text else ():
            letters[token][piece.text.strip()] = None

    def label(token: int) -> str:
        if _BROKEN not in (text := tokenizer.decode([token])):
            return printable(text.strip(" ")) or "(space)"
        some = [*letters[token]] or ["a letter"]
        more = "…" if some[_MOST_LETTERS:] else ""
        return f"part of {', '.join(some[:_MOST_LETTERS])}{more}"

    return {token: label(token) for token in tokens}
