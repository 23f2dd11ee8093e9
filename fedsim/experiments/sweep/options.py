"""The `sweep` section: axes of plain values, and of named settings that change several keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedsim.core.config.load import split_key
from fedsim.core.config.schema import Config
from fedsim.core.errors import InputError

_MOST_CELLS = 10_000
# A plug-in's options mean nothing to another, and `reference` has dotted keys of its own.
_WHOLE = ("strategy", "attacks", "adversaries", "metrics", "reference")


@dataclass(frozen=True)
class Option:
    """One place on an axis, or on several.

    Attributes:
        shown: What tells it from the others: a key's value, or an axis's name for the setting.
        changes: The config's keys that it sets, with nested sections spelled out.
        family: The names among `shown`.
    """

    shown: dict[str, Any]
    changes: dict[str, Any]
    family: tuple[str, ...] = ()


def flatten(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Write nested sections as dotted keys, so that they leave the base's other keys alone."""
    flat: dict[str, Any] = {}
    for key, value in changes.items():
        if isinstance(value, dict) and value and key not in _WHOLE:
            flat |= flatten({f"{key}.{inner}": each for inner, each in value.items()})
        elif key == "strategy" and isinstance(value, dict) and "name" not in value:
            flat |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            flat[key] = value
    return flat


def count_cells(grid: Any) -> int:
    """Count a grid's cells without building them, and raise `InputError` past the limit."""
    count = 1
    for values in grid.values() if isinstance(grid, dict) else ():
        if isinstance(values, dict):
            named = (
                keys.get("sweep") if isinstance(keys, dict) else None for keys in values.values()
            )
            count *= sum(map(count_cells, named))
        elif isinstance(values, list):
            count *= len(values)
    if count > _MOST_CELLS:
        raise InputError(f"sweep: has {count:,} cells, and the limit is {_MOST_CELLS:,}. Split it.")
    return count


def read_axes(grid: Mapping[Any, Any], *, under: str) -> dict[str, list[Option]]:
    """Return each axis's options, or raise `InputError`."""
    count_cells(grid)
    axes = {}
    for key, values in grid.items():
        if key == "seeds":
            raise InputError(f"{under}.seeds: the config's key is 'seed'. Write 'seed: [0, 1, 2]'.")
        _require_key(key, under)
        # A config's own key with a mapping is a value whose brackets were forgotten.
        if isinstance(values, dict) and values and key.split(".")[0] not in Config.model_fields:
            axes[key] = [o for name, keys in values.items() for o in _named(key, name, keys, under)]
        elif isinstance(values, list) and values:
            axes[key] = [
                Option({key: v}, {key: v} if key == "defenses" else flatten({key: v}))
                for v in values
            ]
        else:
            raise InputError(
                f"{under}.{key}: should be a list of the values to try, such as [1, 2]. Named "
                "settings go under a heading that is no config key."
            )
    return axes


def combinations(axes: Mapping[str, list[Option]]) -> Iterator[Option]:
    """Yield every way to take one option from each axis, the first axis outermost."""
    for chosen in product(*axes.values()):
        changes: dict[str, Any] = {}
        shown: dict[str, Any] = {}
        for option in chosen:
            if twice := sorted((changes.keys() & option.changes) | (shown.keys() & option.shown)):
                raise InputError(f"sweep: '{twice[0]}' is set by two of its parts. Remove one.")
            changes, shown = changes | option.changes, shown | option.shown
        yield Option(shown, changes, tuple(name for option in chosen for name in option.family))


def without_key(grid: dict[Any, Any], key: str) -> dict[Any, Any]:
    """Return a grid that leaves a key alone, also in its named settings."""

    def in_setting(keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        own = {name: value for name, value in keys.items() if name != key}
        inner = own.get("sweep")
        return own | {"sweep": without_key(inner, key)} if isinstance(inner, dict) else own

    return {
        heading: {name: in_setting(keys) for name, keys in axis.items()}
        if isinstance(axis, dict)
        else axis
        for heading, axis in grid.items()
        if heading != key
    }


def _named(axis: str, name: Any, keys: Any, under: str) -> Iterator[Option]:
    under, keys = f"{under}.{axis}.{name}", {} if keys is None else keys
    if not (isinstance(keys, dict) and isinstance(inner := keys.get("sweep", {}), dict)):
        raise InputError(f"{under}: give the keys that it sets, such as {{clients.lr: 0.4}}.")
    fixed = {key: value for key, value in keys.items() if key != "sweep"}
    for key in fixed:
        _require_key(key, under)
    own = {axis: [Option({axis: str(name)}, flatten(fixed), (str(name),))]}
    yield from combinations(own | read_axes(inner, under=f"{under}.sweep"))


def _require_key(key: Any, under: str) -> None:
    if not (isinstance(key, str) and all(split_key(key))):
        raise InputError(f"{under}: '{key}' is not a config key. Write one such as clients.lr.")
