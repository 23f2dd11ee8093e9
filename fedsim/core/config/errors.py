"""Turning validation failures into one message that names each key and its fix."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedsim.core.errors import InputError, suggest

T = TypeVar("T", bound=BaseModel)


def validate(schema: type[T], values: Mapping[str, Any], *, under: str = "") -> T:
    """Build `schema` from `values`, or raise an `InputError` that lists every problem.

    Args:
        schema: The settings to build.
        values: What the user wrote.
        under: The dotted key that holds `values`, for the message.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            parts, owner = _locate(schema, detail["loc"])
            key = ".".join(part for part in (under, *parts) if part)
            # A union fails once for each of its members; the first says enough.
            problems.setdefault(key, _describe(detail, owner))
        lines = [f"{key}: {text}" if key else text for key, text in problems.items()]
        raise InputError("\n".join(lines)) from None


def _locate(
    schema: type[BaseModel], location: tuple[int | str, ...]
) -> tuple[list[str], type[BaseModel]]:
    """Return the key as the user wrote it, and the section that holds it."""
    key: list[str] = []
    inside = True
    for part in location:
        if isinstance(part, int) or inside:  # otherwise it names a member of a union
            key.append(str(part))
        if isinstance(part, str) and inside:
            field = schema.model_fields.get(part)
            kinds = (field.annotation, *get_args(field.annotation)) if field else ()
            sections = [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]
            schema, inside = (sections[0], True) if sections else (schema, False)
    return key, schema


def _describe(detail: ErrorDetails, owner: type[BaseModel]) -> str:
    kind, given = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        return f"unknown key. {suggest(str(detail['loc'][-1]), owner.model_fields)}"
    if kind == "missing":
        return f"'{detail['loc'][-1]}' is missing. Add it."
    if kind == "string_unicode":
        return f"{given!a:.80} has bytes that this locale cannot read. Set LC_ALL=C.UTF-8."
    if kind == "value_error":
        return f"{detail['msg'].removeprefix('Value error, ')}."
    expected = {
        "model_type": "should hold keys and values",
        "dict_type": "should hold keys and values",
        "tuple_type": "should be a list, such as [a, b]",
    }.get(kind, detail["msg"].removeprefix("Input "))
    return f"{expected}, but is {'empty' if given is None else f'{given!r:.60}'}."
