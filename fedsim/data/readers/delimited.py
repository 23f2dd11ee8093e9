"""CSV and TSV. A separator or a way of quoting is taken only if the whole file agrees with it."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fedsim.core.errors import InputError
from fedsim.data.readers.base import MOST_CHARACTERS, Request, SourceRow
from fedsim.data.readers.tables import TableLine, header_of, read_table, tidy

_SEPARATORS = ",;\t|"
_NONE = "\0"  # a separator that no text holds
_HEAD = 200_000  # characters in which to look for the header
_QUOTING: dict[str, dict[str, Any]] = {
    '"': {"quotechar": '"'},
    "'": {"quotechar": "'"},
    "backslash": {"quotechar": '"', "escapechar": "\\", "doublequote": False},
    "none": {"quoting": csv.QUOTE_NONE},
}


def read_delimited(text: str, request: Request, *, usual: str) -> list[SourceRow]:
    """Return the records. `usual` is the separator that the file's suffix suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    chosen = request.settings.separator
    if declared := re.match(r'"?sep=(.)"?\n', text):  # as Excel has it
        chosen, text = chosen or declared[1], text[declared.end() - 1 :]
    readings: dict[str, tuple[list[SourceRow], list[str]]] = {}
    errors: list[InputError] = []
    for separator in [chosen] if chosen else _separators(text[:_HEAD], request, usual):
        trial = replace(request, notes=[])
        try:
            readings[separator] = _read(text, separator, trial), trial.notes
        except InputError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    (separator, (rows, notes)), *others = readings.items()
    if separator != "\t" and (other := next((s for s, (r, _) in others if r != rows), None)):
        raise InputError(
            f"both {separator!r} and {other!r} split every row evenly. "
            f"Set {request.section}.separator."
        )
    request.notes += notes
    return rows


def _separators(head: str, request: Request, usual: str) -> list[str]:
    """Return those that split the header, or else most rows. Tabs are seldom text, so they lead."""
    widths = {}
    for separator in dict.fromkeys("\t" + usual + _SEPARATORS):
        for quote in "\"'":
            with suppress(InputError):
                if lines := _lines(head, separator, quote, request, strict=False):
                    sizes = sorted(len(line.cells) for line in lines)
                    top = lines[header_of(lines, request)] if request.named else None
                    widths[separator] = len(top.cells) if top else sizes[len(sizes) // 2]
                    break
    if splitting := [separator for separator, width in widths.items() if width > 1]:
        return splitting
    if widths and (request.named or set(request.columns.values()) == {1}):
        return ["\t" if usual == "\t" else _NONE]  # one column, so commas are text
    # Nothing fits. The likeliest separator gives the most helpful error.
    start = head[:4096]

    def spread(separator: str) -> tuple[int, int]:
        return sum(separator in line for line in start.split("\n")), start.count(separator)

    return [max(dict.fromkeys(usual + _SEPARATORS), key=spread)]


def _read(text: str, separator: str, request: Request) -> list[SourceRow]:
    errors = []
    for quote in (
        [request.settings.quote] if request.settings.quote else _quotes(text, separator, request)
    ):
        try:
            return read_table(_lines(text, separator, quote, request), request)
        except InputError as error:
            errors.append(error)
    if request.named:  # a missing column comes before a fault in the quotes further down
        head = _lines(text[:_HEAD], separator, request.settings.quote or '"', request, strict=False)
        if head:
            header_of(head, request)
    raise errors[0]


def _quotes(text: str, separator: str, request: Request) -> Iterator[str]:
    """Yield ways of quoting, the likeliest first."""
    if _written_with("'", text, separator):
        yield "'"
    if separator != "\t":
        yield from ('"', "backslash") if '\\"' in text else '"'
        return
    cells = _written_with('"', text, separator)
    spanning = any("\n" in cell for cell in cells)
    if spanning and "\t" not in text:
        raise InputError(
            "quotes span several lines, which could be one record or several. "
            f"""Set {request.section}.quote to '"' or to none."""
        )
    # In TSV quotes are text, or a sentence that opens with one would swallow the next rows.
    # A real line end inside quotes leaves the rows uneven, and then the second way is tried.
    yield from '"' if cells and not spanning else ["none", '"'][: 1 + bool(cells)]


def _written_with(quote: str, text: str, separator: str) -> list[str]:
    """Return the quoted cells, if the file quotes exactly as a program would."""
    edge = re.escape(separator)
    inside = f"((?:[^{quote}]++|{quote}{quote})*+)"
    pieces = re.split(f"(?<![^{edge}\n]) *+{quote}{inside}{quote}(?![^{edge}\n])", text)
    cells, rest = pieces[1::2], "".join(pieces[::2])
    if quote in rest:
        return []
    special = {quote, separator, "\n", *("," * ("," not in rest))}  # Excel quotes commas in TSV too
    needed = any(special.intersection(cell) for cell in cells)
    return cells if needed or not any(map(str.isalpha, rest.partition("\n")[2] or rest)) else []


def _lines(
    text: str, separator: str, quote: str, request: Request, *, strict: bool = True
) -> list[TableLine]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        strict=strict,
        skipinitialspace=separator != " ",
        **_QUOTING[quote],
    )
    lines, start = [], 1
    try:
        for cells in reader:
            lines.append(TableLine(start, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {start}: not valid CSV ({error}). Close every quote and write one inside "
            f'quotes as "", or set {request.section}.quote to none if quotes are text.'
        ) from None
    return tidy(lines)
