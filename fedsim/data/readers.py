"""Reading records from text, CSV, TSV and JSON Lines files."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from fedsim.config import DataConfig
from fedsim.data.records import Record
from fedsim.errors import InputError, suggest

_Columns: TypeAlias = dict[str, str | int]  # a Record field → the user's name for its column
_Rows: TypeAlias = Iterator[tuple[int, dict[str, str]]]  # a line number and a Record's fields
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_records(path: Path, settings: DataConfig) -> list[Record]:
    """Return a file's records in order. The suffix picks the format; the default is one a line.

    Blank lines are not records. A row whose text is empty is one, and the caller counts it.
    """
    columns: _Columns = {
        field: column
        for field in ("text", "label", "client")
        if (column := getattr(settings, field)) is not None
    }
    reader = _READERS.get(path.suffix.lower(), _lines)
    records = []
    try:
        for line, fields in reader(_decode(path), columns):
            for field in fields.keys() - {"text"}:
                if fields["text"] and not fields[field]:
                    raise InputError(f"line {line}: the {field} is empty. Fill it in.")
            records.append(Record(**fields))
    except InputError as error:
        raise error.within(path) from None
    return records


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{error.strerror}. Set data.source to a file, or to messages.") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError("this is not UTF-8 text. Save it as UTF-8 text, CSV, TSV or JSON Lines.")
    return re.sub(r"\r\n?", "\n", text)


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that can stand inside a record.
    return ((n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip())


def _lines(text: str, columns: _Columns) -> _Rows:
    if columns:
        raise InputError(
            f"a plain text file has no columns. Remove data.{next(iter(columns))}, "
            "or use a .csv, .tsv or .jsonl file."
        )
    return ((number, {"text": line.strip()}) for number, line in _numbered(text))


def _json_lines(text: str, columns: _Columns) -> _Rows:
    for number, line in _numbered(text):
        try:
            row = json.loads(line, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise InputError(f"line {number}: not a JSON object. Write one object a line.")
        fields = {}
        for field, column in ({"text": "text"} | columns).items():
            value = row[list(row)[_find(field, str(column), list(row), line=number)]]
            if isinstance(value, list | dict):
                raise InputError(f"line {number}: '{column}' is not text. Set data.{field}.")
            fields[field] = "" if value is None else str(value).strip()
            if re.search("[\ud800-\udfff]", fields[field]):
                raise InputError(f"line {number}: '{column}' holds half a character. Remove it.")
        yield number, fields


def _csv(text: str, columns: _Columns) -> _Rows:
    # Spreadsheets in many countries save with semicolons. Only a header can show that safely.
    header = next((line for _, line in _numbered(text)), "")
    numbered = isinstance(columns.get("text"), int)
    separator = "," if numbered else max(",;\t", key=re.sub(_QUOTED, "", header).count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    try:
        return _table([(reader.line_num, row) for row in reader], columns)
    except csv.Error as error:
        raise InputError(
            f"line {reader.line_num}: not valid CSV ({error}). "
            'Close every quote, and write a quote inside quotes as "".'
        ) from None


def _tsv(text: str, columns: _Columns) -> _Rows:
    # Quotes are text here, or a sentence that opens with one would swallow the next rows.
    rows = [(number, line.split("\t")) for number, line in _numbered(text)]
    quoted = [cell for _, row in rows for cell in row if '"' in cell]
    # Unless the file shows that its writer quoted as in CSV, like pandas and spreadsheets.
    if quoted and all(_QUOTED.fullmatch(cell) for cell in quoted):
        every_cell = len(quoted) == sum(len(row) for _, row in rows)
        if every_cell or any('""' in cell[1:-1] for cell in quoted):
            rows = [(number, [_unquote(cell) for cell in row]) for number, row in rows]
    return _table(rows, columns)


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell


def _table(rows: list[tuple[int, list[str]]], columns: _Columns) -> _Rows:
    rows = [(n, [cell.strip() for cell in row]) for n, row in rows if "".join(row).strip()]
    if not rows:
        return
    columns = {"text": "text"} | columns
    first_line, first = rows[0]
    places = {field: _find(field, col, first, line=first_line) for field, col in columns.items()}
    has_header = any(isinstance(column, str) for column in columns.values())
    for number, row in rows[has_header:]:
        if len(row) != len(first):
            raise InputError(
                f"line {number}: {len(row)} fields, but line {first_line} has {len(first)}. "
                "Check its separators and quotes."
            )
        yield number, {field: row[place] for field, place in places.items()}


def _find(field: str, column: str | int, names: list[str], *, line: int) -> int:
    if isinstance(column, int):
        if column > len(names):
            raise InputError(f"data.{field} is {column}, but there are only {len(names)} columns.")
        return column - 1
    matches = [index for index, name in enumerate(names) if name == column] or [
        index for index, name in enumerate(names) if name.casefold() == column.casefold()
    ]
    if len(matches) > 1:
        raise InputError(f"line {line}: several columns are called '{column}'. Rename one.")
    if not matches:
        raise InputError(
            f"line {line}: there is no column '{column}'. Set data.{field} to a name, or to a "
            f"number from 1 if there is no header. {suggest(column, [n[:40] for n in names[:12]])}"
        )
    return matches[0]


def _unsupported(text: str, columns: _Columns) -> _Rows:
    raise InputError("this format is not read. Save it as .jsonl, with one object a line.")


_READERS: dict[str, Callable[[str, _Columns], _Rows]] = {
    ".csv": _csv,
    ".tsv": _tsv,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _unsupported,
}
