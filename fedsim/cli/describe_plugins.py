"""Settings and plug-ins as their code describes them. Loading that code imports torch."""

import inspect
from collections.abc import Iterator
from typing import Any, get_args

import yaml
from flwr.serverapp.strategy import Strategy
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from fedsim.attacks.base import BaseAttack
from fedsim.attacks.poisoning.base import Adversary
from fedsim.core import registry
from fedsim.core.catalog import Option, PluginInfo
from fedsim.core.config.schema import Choice
from fedsim.defenses.base import Defense
from fedsim.evaluation.scoring.measures import Measure
from fedsim.federation.server.strategy_factory import options_of, works_on_sum
from fedsim.labs.icl.methods.base import IclMethod
from fedsim.models.families.base import Adapter

_DEFENSE_TRAITS = ("display_name", "changes_update", "hides_updates")
_BASES: dict[registry.PluginKind, Any] = {
    "attacks": BaseAttack,
    "defenses": Defense,
    "strategies": Strategy,
    "adversaries": Adversary,
    "metrics": Measure,
    "methods": IclMethod,
    "families": Adapter,
}


def describe(kind: registry.PluginKind, name: str) -> PluginInfo:
    """Load a plug-in, and describe it."""
    return _info(name, registry.find(kind, name, _BASES[kind]))


def describe_file(name: str) -> dict[registry.PluginKind, PluginInfo]:
    """Describe a `file.py:Class` under the kinds that it is of."""
    plugin = registry.find("attacks", name, object)
    return {kind: _info(name, plugin) for kind, base in _BASES.items() if issubclass(plugin, base)}


def options(settings: type[BaseModel], prefix: str = "") -> Iterator[Option]:
    """Yield the keys of some settings, and after each section's name those inside it."""
    for name, field in settings.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if not isinstance(default, BaseModel) or isinstance(default, Choice):
            shown = "required" if field.is_required() else _spell(default)
            yield Option(prefix + name, shown, " ".join((field.description or "").split()))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not Choice:
                yield from options(kind, f"{prefix}{name}.")


def _info(name: str, plugin: Any) -> PluginInfo:
    about = (inspect.getdoc(plugin) or "No description.").splitlines()[0]
    if issubclass(plugin, Adapter):
        return PluginInfo(name, about, [])
    if issubclass(plugin, Strategy):
        single = " It needs single updates, so it cannot run under secure aggregation."
        about, plugin = about + single * (not works_on_sum(plugin)), options_of(plugin)
    traits = _DEFENSE_TRAITS if issubclass(plugin, Defense) else ()
    return PluginInfo(name, about, list(options(plugin)), {t: getattr(plugin, t) for t in traits})


def _spell(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_spell, value))}]"
    plain = to_jsonable_python(getattr(value, "name", value), fallback=str)
    return yaml.safe_dump([plain], default_flow_style=True, width=1000).strip()[1:-1]
