"""Records from objects with named fields, as JSON, Parquet and Hugging Face data sets have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from fedsim.core.errors import InputError
from fedsim.data.readers.base import Request, SourceRow
from fedsim.data.readers.columns import matching
from fedsim.data.readers.conversations import texts

_SAMPLE, _DEEPEST_LISTED = 20, 5  # for the nested names that an error lists


def read_objects(
    objects: Iterable[tuple[str, Mapping[str, Any]]], names: Sequence[str], request: Request
) -> Iterator[SourceRow]:
    """Yield a row for each place and object. `names` holds every key that one may have."""
    rest = iter(objects)
    first = list(islice(rest, _SAMPLE))
    nested = list({name: None for _, fields in first for name in _nested_names(fields)})
    paths, layout = column_paths(names, request, nested), request.layout(names)
    request.note_text(names)
    unseen = {key for key, path in paths.items() if len(path) > 1 and first}
    for place, fields in chain(first, rest):
        try:
            found = {key: _follow(fields, path) for key, path in paths.items()}
            unseen -= {key for key in unseen if _is_there(found[key])}
            yield layout.row(place, {key: _parts(key[0], value) for key, value in found.items()})
        except InputError as error:
            raise error.within(place) from None
    for key in sorted(unseen):
        if not matching(column := ".".join(paths[key]), nested):
            raise request.no_column(key[0], column, names, nested)


def column_paths(
    names: Sequence[str], request: Request, nested: Sequence[str] = ()
) -> dict[tuple[str, int], list[str]]:
    """Return the keys that lead to each wanted column. In a name, a dot goes one level down."""
    paths = {}
    for key, column in request.layout(names).columns.items():
        path: list[str] = []
        if matching(str(column), names):
            column = str(column)
        elif isinstance(column, str):
            column, *path = column.split(".")
        paths[key] = [names[request.find_column(key[0], column, names, nested)], *path]
    return paths


def _nested_names(value: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if len(path) > _DEEPEST_LISTED:
        return
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = value[0]
    if isinstance(value, Mapping):
        for key, inner in islice(value.items(), _SAMPLE):
            yield from _nested_names(inner, (*path, key))
    elif len(path) > 1:
        yield ".".join(path)


def _is_there(value: Any) -> bool:
    return any(map(_is_there, value)) if isinstance(value, list) else value is not None


def _follow(value: Any, path: Sequence[str]) -> Any:
    if not path:
        return value
    if isinstance(value, list):
        return [_follow(item, path) for item in value]
    if not isinstance(value, Mapping):
        return None
    if path[0] in value:
        return _follow(value[path[0]], path[1:])
    places = matching(path[0], value)
    return _follow(list(value.values())[places[0]], path[1:]) if places else None


def _parts(key: str, value: Any) -> list[str]:
    if key in ("label", "client", "person") and isinstance(value, list | dict):
        raise InputError(f"the {key} is not one value. Set data.{key} to another column.")
    return list(texts(value))
