"""Finding the header of a table of cells, and reading the rows below it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from fedsim.core.errors import InputError, blaming
from fedsim.data.readers.base import Request, SourceRow
from fedsim.data.readers.columns import is_heading
from fedsim.data.readers.conversations import parsed, texts

_MOST_TITLES = 20


class TableLine(NamedTuple):
    """A row's cells, and its number in the file."""

    number: int
    cells: list[str]


def tidy(lines: Sequence[TableLine]) -> list[TableLine]:
    """Trim every cell, and leave out the blank rows."""
    trimmed = (TableLine(number, [cell.strip() for cell in cells]) for number, cells in lines)
    return [line for line in trimmed if any(line.cells)]


def header_of(lines: Sequence[TableLine], request: Request, noun: str = "line") -> int:
    """Return the index of the first row that has the named columns, below any titles."""
    head = lines[:_MOST_TITLES]
    index = next((index for index, line in enumerate(head) if _names_columns(line, request)), None)
    line = max(head, key=lambda line: len(line.cells)) if index is None else head[index]
    with blaming(f"{noun} {line.number}"):
        request.places(line.cells)
    assert index is not None
    narrower = all(_filled(above) < _filled(line) for above in lines[:index])
    set_apart = index and lines[index - 1].number < line.number - 1
    if not (narrower or set_apart or (_filled(line) == 1 and index <= 2)):
        raise InputError(
            f"{noun} {line.number} looks like the header, but the rows above it look like records. "
            f"If they are a title, set {request.section}.skip to {line.number - 1}."
        )
    return index


def read_table(lines: Sequence[TableLine], request: Request, noun: str = "line") -> list[SourceRow]:
    """Return the records of tidy lines. Notes are made only if that succeeds."""
    if not lines:
        return []
    top = header_of(lines, request, noun) if request.named else 0
    first, notes = lines[top], []
    places = request.places(first.cells)
    if not request.named:
        _require_no_header(lines, places.values(), noun)
    if top:
        notes.append(f"All above {noun} {first.number} was taken for a title, and left out.")

    # Some writers end every row with a separator, and some only the header.
    least = max(index for index, cell in enumerate(first.cells) if cell or index in places.values())
    rows, layout = [], request.layout(first.cells)
    histories = [key for key, place in places.items() if first.cells[place] == "history"]
    for number, cells in lines[top + request.named :]:
        if len(cells) != len(first.cells) and (len(cells) <= least or any(cells[least + 1 :])):
            raise InputError(
                f"{noun} {number}: {len(cells)} fields, but {noun} {first.number} has "
                f"{len(first.cells)}. Correct the row, or set {request.section}.separator, "
                f"{request.section}.quote, or {request.section}.skip for a title."
            )
        if request.named and least and cells == first.cells:
            notes.append(f"The header comes again in {noun} {number}, which was left out.")
            continue
        where = f"{noun} {number}"
        try:
            own: dict[tuple[str, int], Sequence[str]] = {
                key: (cells[place],) for key, place in places.items()
            }
            own |= {key: list(texts(parsed(own[key][0]))) for key in histories}
            rows.append(layout.row(where, own))
        except InputError as error:
            raise error.within(where) from None
    request.notes += notes
    request.note_text(first.cells)
    return rows


def _require_no_header(lines: Sequence[TableLine], places: Iterable[int], noun: str) -> None:
    first, *rest = lines
    for place in places:
        name = first.cells[place]
        # A class can be called `question`, but then other rows have it too.
        if is_heading(name) and not any(line.cells[place : place + 1] == [name] for line in rest):
            raise InputError(
                f"{noun} {first.number}: '{name}' looks like a header, but a column's number means "
                f"that there is none. Name the columns, or set data.skip to {first.number}."
            )


def _names_columns(line: TableLine, request: Request) -> bool:
    with suppress(InputError):
        return bool(request.places(line.cells))
    return False


def _filled(line: TableLine) -> int:
    return sum(map(bool, line.cells))
