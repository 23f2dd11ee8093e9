"""From a config with a `sweep` section to its cells."""

import copy
import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fedsim.attacks.running import choose_attacks
from fedsim.config import Config
from fedsim.config_file import anchor_paths, apply_overrides, load_config, read_values, set_key
from fedsim.errors import InputError
from fedsim.federation.defenses import choose_defenses

_MOST_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    """One run.

    Attributes:
        setting: Its value for each swept key but `seed`.
        seed: Its seed as it was written.
        values: Its whole config.
        error: Why that config cannot run, if it cannot.
    """

    setting: dict[str, Any]
    seed: Any
    values: dict[str, Any]
    error: str

    @property
    def name(self) -> str:
        """Its folder. It follows from the config, so a grid can be extended or reordered."""
        text = json.dumps(self.values, sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @property
    def label(self) -> str:
        """Its setting and its seed, for people."""
        return ", ".join(filter(None, (describe(self.setting), f"seed {self.seed}")))


def read_cells(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str]
) -> list[Cell]:
    """Return every cell, the seeds outermost, or raise `InputError` if none could run."""
    base = read_values(source)
    folder = Path() if isinstance(source, Mapping) else Path(source).parent
    grid = base.pop("sweep", None)
    if not (isinstance(grid, dict) and grid):
        raise InputError("sweep: give the keys to vary, as in 'sweep: {clients.lr: [0.01, 0.1]}'.")
    fixed = []
    for override in overrides:
        key, _, text = override.partition("=")
        if (key := key.strip()).startswith("sweep."):
            grid[key.removeprefix("sweep.")] = apply_overrides({}, [f"values={text}"])["values"]
        else:
            grid.pop(key, None)
            fixed.append(override)
    anchor_paths(apply_overrides(base, fixed), Path())
    if isinstance(watch := base.setdefault("eavesdrop", {}), dict):
        watch.setdefault("keep", "none")  # or every cell would store several models

    axes = {"seed": [base.get("seed", 0)]} | _checked(grid)
    cells: dict[str, Cell] = {}
    for choice in product(*axes.values()):
        chosen, values = dict(zip(axes, choice, strict=True)), copy.deepcopy(base)
        for key in sorted(chosen, key=len):  # a section before a key inside it
            set_key(values, key, chosen[key])
        anchor_paths(values, folder)
        seed = chosen.pop("seed")
        cell = Cell(chosen, seed, values, _fault(values))
        cells.setdefault(cell.name, cell)
    if all(cell.error for cell in cells.values()):
        raise InputError(next(iter(cells.values())).error)
    return list(cells.values())


def describe(setting: Mapping[str, Any]) -> str:
    """Return, for example, `batch_size 8, top_k (keep 0.1)`."""

    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            parts = (
                f"{k} ({text(v)})" if isinstance(v, Mapping) and v else pair(str(k), v)
                for k, v in value.items()
            )
            return ", ".join(parts) or "none"
        if isinstance(value, list | tuple):
            return " + ".join(map(text, value)) or "none"
        return f"{value:g}" if isinstance(value, float) else str(value)

    def pair(key: str, value: Any) -> str:
        return key if value in (None, {}) else f"{key} {text(value)}"

    leaves = [key.rpartition(".")[2] for key in setting]
    return ", ".join(
        (text(value) if value else "no defense")
        if key == "defenses"
        else f"{leaf if leaves.count(leaf) == 1 and leaf != 'name' else key} {text(value)}"
        for leaf, (key, value) in zip(leaves, setting.items(), strict=True)
    )


def _checked(grid: dict[Any, Any]) -> dict[str, list[Any]]:
    for key, values in grid.items():
        if key == "seeds":
            raise InputError("sweep.seeds: the config's key is 'seed'. Write 'seed: [0, 1, 2]'.")
        if not (isinstance(key, str) and all(key.split("."))):
            raise InputError(f"sweep: '{key}' is not a config key. Write one such as clients.lr.")
        if not (isinstance(values, list) and values):
            raise InputError(f"sweep.{key}: should be a list of the values to try, such as [1, 2].")
    if (count := math.prod(map(len, grid.values()))) > _MOST_CELLS:
        raise InputError(f"sweep: has {count:,} cells, and the limit is {_MOST_CELLS:,}. Split it.")
    return grid


def _fault(values: dict[str, Any]) -> str:
    """Return what is wrong with a cell, as far as that shows before anything is loaded."""
    try:
        config: Config = load_config(values)
        choose_attacks(config.attacks)
        if config.data.client is None:  # otherwise the cohort depends on the data
            choose_defenses(config.public())
    except InputError as error:
        return str(error)
    if config.engine in ("remote", "compose"):
        return "engine: a sweep starts its own clients. Use local, processes or ray."
    return ""
