"""The types of settings that may name a file.

Such a name is made absolute as the config is read, so that it means the same in every process.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args, get_origin

from pydantic import BaseModel

from fedsim.core.io import locate
from fedsim.core.registry import anchor


@dataclass(frozen=True)
class Anchor:
    """Marks a type whose values may be relative paths.

    Attributes:
        resolve: Given a value and the folder that it is relative to, returns the value to use.
        unless: Another key of the section. If that is set, the value is no path.
    """

    resolve: Callable[[str, Path], str]
    unless: str = ""


def model_folder(name: str, base: Path) -> str:
    """Return a model's folder, or else its name, which is `tiny` or one on the hub."""
    folder = locate(name, base)
    return str(folder) if name != "tiny" and folder.is_dir() else name


FileName: TypeAlias = Annotated[str, Anchor(lambda name, base: str(locate(name, base)))]
ModelName: TypeAlias = Annotated[str, Anchor(model_folder)]
PluginName: TypeAlias = Annotated[str, Anchor(anchor)]


def anchored(kind: Any, value: Any, base: Path, section: Mapping[str, Any] = {}) -> Any:
    """Return what a user wrote for a type, not yet validated, with its paths made absolute."""
    if isinstance(value, list | tuple):
        return [anchored(kind, item, base) for item in value]
    if isinstance(kind, Anchor):
        is_name = isinstance(value, str | Path) and value != "" and "\0" not in str(value)
        return kind.resolve(str(value), base) if is_name and not section.get(kind.unless) else value
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        kinds = {key: field.rebuild_annotation() for key, field in kind.model_fields.items()}
        if not isinstance(value, Mapping):  # a section's short form is its name
            return anchored(kinds.get("name"), value, base)
        return {key: anchored(kinds.get(key), inner, base, value) for key, inner in value.items()}
    if get_origin(kind) is dict and isinstance(value, Mapping):
        return {anchored(get_args(kind)[0], key, base): inner for key, inner in value.items()}
    for part in get_args(kind):  # of a union, a tuple or an annotated type
        value = anchored(part, value, base, section)
    return value
