"""The built-in plug-ins and their options, known without importing them, and so without torch.

`docs/generate.py` writes `catalog.json` from their code, and a test keeps it current.
"""

import json
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from fedsim.core import registry
from fedsim.core.config.schema import Config
from fedsim.core.errors import InputError, suggest


class Option(NamedTuple):
    """A key, its default as YAML, and its meaning."""

    name: str
    default: str
    about: str


class PluginInfo(NamedTuple):
    """A plug-in. `traits` holds what a defense declares, by the attributes' names."""

    name: str
    about: str
    options: list[Option]
    traits: dict[str, Any] = {}


@cache
def built_in() -> dict[registry.PluginKind, dict[str, PluginInfo]]:
    """Return them by kind and name."""
    stored = json.loads(files("fedsim.core").joinpath("catalog.json").read_bytes())
    return {
        kind: {
            name: PluginInfo(name, about, list(map(Option._make, options)), traits)
            for name, about, options, traits in infos
        }
        for kind, infos in stored.items()
    }


def defense_trait(name: str, trait: str, *, default: Any) -> Any:
    """Return what a built-in defense declares. Any other gets the default, and is not loaded."""
    info = built_in()["defenses"].get(name)
    return info.traits[trait] if info else default


def defense_title(name: str) -> str:
    """Return a defense's name as prose has it."""
    return defense_trait(name, "display_name", default=name)


def check_plugin_keys(config: Config) -> None:
    """Refuse a mistyped plug-in, or a built-in one's mistyped option. Values are checked later."""
    _check("strategies", config.strategy.name, config.strategy.options, under="strategy")
    for name, options in config.defenses.items():
        _check("defenses", name, options, under=f"defenses.{name}")
    if config.model.family:
        registry.require_known("families", config.model.family)
    for kind in ("attacks", "adversaries", "metrics"):
        for choice in getattr(config, kind):
            _check(kind, choice.name, choice.options, under=f"{kind}.{choice.name}")


def _check(kind: registry.PluginKind, name: str, options: Iterable[str], *, under: str) -> None:
    registry.require_known(kind, name)
    if info := built_in()[kind].get(name):
        known = {option.name.partition(".")[0] for option in info.options}
        if unknown := [key for key in options if key not in known]:
            lines = (f"{under}.{key}: unknown key. {suggest(key, known)}" for key in unknown)
            raise InputError("\n".join(lines))
