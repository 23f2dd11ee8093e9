"""Finding the rows of the user's own file in what was trained on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from fedsim.data.records import Record
from fedsim.evaluation.scoring.similarity import words

_FIRST_WORDS = 6  # by which a row of the user's file is looked up


@dataclass(frozen=True)
class OwnFile:
    """What the user's own file adds to a recording.

    Attributes:
        rows: The row that each trained record holds, by the record's tokens.
        unused: The rows that none holds.
    """

    rows: dict[tuple[int, ...], Record]
    unused: list[Record]

    @classmethod
    def of(
        cls, file: Sequence[Record], texts: dict[tuple[int, ...], str], spell: Callable[[str], str]
    ) -> Self:
        """Find rows by their words, as `spell` has the tokenizer write them.

        The app may have put a template around a row, or cut it short.
        """
        index: dict[tuple[str, ...], list[tuple[list[str], Record]]] = defaultdict(list)
        for record in file:
            if own := words(spell(record.text)):
                # A template's own words may stand between a short prompt and its response.
                first = words(spell(record.text.partition("\n")[0]))
                index[tuple((first or own)[:_FIRST_WORDS])].append((own, record))
        rows = {}
        for ids, text in texts.items():
            if found := list(_rows_in(words(text), index)):
                rows[ids] = max(found, key=lambda pair: pair[0])[1]
        used = {record.text for record in rows.values()}
        return cls(rows, [record for record in file if record.text not in used])


def _rows_in(
    text: list[str], index: dict[tuple[str, ...], list[tuple[list[str], Record]]]
) -> Iterator[tuple[int, Record]]:
    """Yield each row that begins in a text, with the number of its words that follow in order."""
    for start in range(len(text)):
        for end in range(start + 1, min(start + _FIRST_WORDS, len(text)) + 1):
            for own, record in index.get(tuple(text[start:end]), ()):
                rest = iter(text[start:])
                agreeing = next((n for n, word in enumerate(own) if word not in rest), len(own))
                # Its last word may be cut, and a shorter row must be a good part of the record.
                if agreeing >= min(len(own), len(text) - start - 1) and 4 * agreeing >= len(text):
                    yield agreeing, record
