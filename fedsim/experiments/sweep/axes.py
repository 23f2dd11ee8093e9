"""What a sweep's points can be plotted against, and which of them lie on one line."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.core.config.schema import Config
from fedsim.experiments.sweep.labels import describe
from fedsim.experiments.sweep.results import Point

_TITLES = {
    "batch_size": "Batch size",
    "noise_multiplier": "Noise multiplier",
    "std": "Standard deviation of the noise",
    "bits": "Bits for each entry",
    "keep": "Share of entries kept",
}
_COHORT_KEYS = {"clients.count", "clients.fraction"}


@dataclass(frozen=True)
class Axis:
    """A quantity, and for each labelled line its points with their values, in order."""

    name: str
    title: str
    lines: dict[str, list[tuple[float, Point]]]


def find_axes(points: Sequence[Point]) -> Iterator[Axis]:
    """Yield ε, the noise, the cohort's size and each swept number, where some line varies in it."""
    keys = list(dict.fromkeys(key for point in points for key in _leaves(point.setting)))
    names = points[0].names
    levels = {key for key in keys if key.endswith((".epsilon", ".noise_multiplier"))}
    candidates: list[tuple[str, str, set[str], Callable[[Point], Any]]] = []
    for key in keys:
        leaf = key.rpartition(".")[2]
        if key not in _COHORT_KEYS and leaf != "epsilon":
            value = lambda point, key=key: _leaves(point.setting).get(key)  # noqa: E731
            candidates.append((key, names.get(key, _TITLES.get(leaf, key)), {key}, value))
    if any(key.endswith(".epsilon") for key in levels):
        candidates.append(("noise", "Noise multiplier", levels, lambda point: point.noise))
    units = " or ".join(dict.fromkeys(point.unit for point in points if point.unit))
    spent = "Simulated ε" if any(point.first.simulated for point in points) else "ε"
    candidates.append(("epsilon", f"{spent} of a {units}", levels, lambda point: point.epsilon))
    candidates.append(
        ("cohort", "Clients in a round", _COHORT_KEYS, lambda p: p.first.config.clients.cohort_size)
    )

    for name, title, own, value_of in candidates:
        placed = [(x, point) for point in points if type(x := value_of(point)) in (int, float)]
        rests = [{k: v for k, v in _leaves(p.setting).items() if k not in own} for _, p in placed]
        several = len({point.family for _, point in placed}) > 1
        lines: dict[str, list[tuple[float, Point]]] = defaultdict(list)
        for (x, point), rest in zip(placed, rests, strict=True):
            distinct = {k: v for k, v in rest.items() if any(r.get(k) != v for r in rests)}
            unnamed = {k: v for k, v in distinct.items() if k.split(".")[0] in Config.model_fields}
            label = ", ".join(filter(None, (point.family * several, describe(unnamed, names))))
            lines[label].append((x, point))
        if any(len({x for x, _ in line}) > 1 for line in lines.values()):
            ordered = {k: sorted(line, key=lambda pair: pair[0]) for k, line in lines.items()}
            yield Axis(name, title, ordered)


def curves(points: Sequence[Point]) -> dict[str, list[list[Point]]]:
    """Return each family's points, in groups that differ in one number and are sorted by it."""
    families: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        families[point.family].append(point)
    found = {}
    for family, members in families.items():
        leaves = [_leaves(point.setting) for point in members]
        numbers = [k for k in leaves[0] if all(type(x.get(k)) in (int, float) for x in leaves)]
        key = max(numbers, key=lambda k: len({x[k] for x in leaves}), default="")
        groups: dict[str, list[Point]] = defaultdict(list)
        for own, point in sorted(zip(leaves, members, strict=True), key=lambda p: p[0].get(key, 0)):
            groups[repr({k: v for k, v in own.items() if k != key})].append(point)
        found[family] = list(groups.values())
    return found


def _leaves(setting: Mapping[str, Any], under: str = "") -> dict[str, Any]:
    """Spell out nested values as dotted keys. A defense without options has none."""
    leaves: dict[str, Any] = {}
    for key, value in setting.items():
        if isinstance(value, Mapping):
            leaves |= _leaves(value, f"{under}{key}.")
        elif key != "defenses":
            leaves[f"{under}{key}"] = value
    return leaves
