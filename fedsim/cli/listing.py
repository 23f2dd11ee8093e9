"""`fedsim list`."""

import inspect
from typing import Annotated, Any

import typer


def list_plugins(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE.py:CLASS]...", help="Plug-ins in files, to list as well."),
    ] = None,
) -> None:
    """List the attacks, defenses and strategies, with their options."""
    from flwr.serverapp.strategy import Strategy

    from fedsim import plugins
    from fedsim.attacks.base import Attack
    from fedsim.cli.terminal import say
    from fedsim.defenses.base import Defense
    from fedsim.strategies.choosing import options_of, works_on_sum

    bases: dict[plugins.Kind, Any] = {
        "attacks": Attack,
        "defenses": Defense,
        "strategies": Strategy,
    }
    from_files = {name: plugins.find("attacks", name, object) for name in names or ()}
    for kind, base in bases.items():
        say(kind.capitalize(), "bold underline")
        found = {name: plugins.find(kind, name, base) for name in plugins.available(kind)}
        found |= {name: plugin for name, plugin in from_files.items() if issubclass(plugin, base)}
        for name, plugin in found.items():
            say(name, "bold")
            say(f"  {(inspect.getdoc(plugin) or 'No description.').splitlines()[0]}")
            if base is Strategy and not works_on_sum(plugin):
                say("  Needs single updates, so it cannot run under secure aggregation.")
            options = options_of(plugin) if base is Strategy else plugin
            for option, field in options.model_fields.items():
                default = (
                    "required"
                    if field.is_required()
                    else field.get_default(call_default_factory=True)
                )
                about = f"  {field.description}" if field.description else ""
                say(f"    {option}: {'unset' if default is None else default}{about}", "dim")
        say()
