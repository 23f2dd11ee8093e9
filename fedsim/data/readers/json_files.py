"""JSON and JSON Lines, whichever the suffix says, in the layouts that programs write."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fedsim.core.errors import InputError, suggest
from fedsim.data.readers.base import Request, SourceRow
from fedsim.data.readers.nested_layouts import leaf_rows, squad_rows
from fedsim.data.readers.objects import column_paths, read_objects
from fedsim.data.readers.tables import TableLine, read_table, tidy

_GAP = re.compile(r"[\s,\ufeff]*")


class _Number(str):
    """A number as it was written, so that 1.50 keeps its zero."""


def read_json(text: str, request: Request) -> list[SourceRow]:
    """Return the records of one value, or of several in a row."""
    items = list(_values(text))
    if not items:
        return []
    if len(items) == 1 and (inside := _unwrapped(items[0][1], request)) is not None:
        items = [(f"item {number}", item) for number, item in enumerate(inside, start=1)]
    values = [value for _, value in items]
    if all(value is None or isinstance(value, str) for value in values):
        if values and (extra := [key for key, _ in request.columns if key != "text"]):
            raise InputError(f"a list of texts has no columns. Remove data.{extra[0]}.")
        return [SourceRow(place, [value or ""]) for place, value in items]
    if all(isinstance(value, list) for value in values):
        if not any(isinstance(cell, list | dict) for value in values for cell in value):
            cells = (["" if cell is None else str(cell) for cell in value] for value in values)
            return read_table(
                tidy(list(map(TableLine._make, enumerate(cells, 1)))), request, "item"
            )
        items = [(place, {"text": value}) for place, value in items]  # bare conversations
    for place, value in items:
        if not isinstance(value, dict):
            raise InputError(f"{place}: not a JSON object. Write one for each record.")
    names = list({key: None for _, value in items for key in value})
    return list(read_objects(items, names, request))


def _values(text: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(
        object_pairs_hook=_object,
        parse_int=_Number,
        parse_float=_Number,
        parse_constant=lambda _: None,  # pandas writes NaN for a missing value
        strict=False,
    )
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{where}: not valid JSON ({error.msg}). Correct it there.") from None
        except RecursionError:
            raise InputError(f"line {line}: the JSON is nested too deeply. Flatten it.") from None
        except InputError as error:
            raise error.within(f"line {line}") from None
        yield f"line {line}", value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise InputError(f"the key '{key}' has two values in one object. Remove one.")
    return found


def _unwrapped(value: Any, request: Request) -> list[Any] | None:
    """Return the records inside a file's only value, or None if it is itself one."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if (rows := leaf_rows(value, request) or squad_rows(value, request)) is not None:
        return rows
    if (part := request.settings.part) is not None:
        request.applies.add("part")
        lists = [key for key, item in value.items() if isinstance(item, list)]
        if part not in lists:
            raise InputError(
                f"{request.section}.part: there is no list '{part}'. {suggest(part, lists)}"
            )
        return value[part]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [value["columns"], *value["data"]]  # pandas's "split"
    try:
        paths = column_paths(list(value), request)
        texts = value[paths[max(key for key in paths if key[0] == "text")][0]]
    except InputError:
        return _inner_list(value, request)
    cells = list(texts.values()) if isinstance(texts, dict) else texts
    if not isinstance(cells, list) or any(isinstance(cell, list | dict) for cell in cells):
        return None
    # By columns: lists of one length, or pandas's objects keyed by row.
    if isinstance(texts, dict) and not all(isinstance(column, dict) for column in value.values()):
        return None
    columns = {
        name: column if isinstance(column, dict) else dict(enumerate(column))
        for name, column in value.items()
        if type(column) is type(texts) and len(column) == len(texts)
    }
    places = texts if isinstance(texts, dict) else range(len(texts))
    return [{name: column.get(row) for name, column in columns.items()} for row in places]


def _inner_list(value: dict[str, Any], request: Request) -> list[Any] | None:
    if value and all(isinstance(item, dict) for item in value.values()):
        return list(value.values())  # keyed by id
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    lists = {key: item for key, item in lists.items() if isinstance(item[0], dict)} or lists
    if len(lists) > 1:
        raise InputError(
            f"there are several lists: {', '.join(lists)}. Choose one with {request.section}.part."
        )
    return next(iter(lists.values()), None)
