"""`fedsim list`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from fedsim.cli.console import say

if TYPE_CHECKING:
    from fedsim.core.catalog import PluginInfo
    from fedsim.core.registry import PluginKind


def list_plugins(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE.py:CLASS]...", help="Plug-ins in files, to list as well."),
    ] = None,
) -> None:
    """List the attacks, defenses, strategies, adversaries and other plug-ins."""
    for kind, entries in _catalog(names or []).items():
        if not entries:
            continue
        say(kind.capitalize(), "bold underline")
        for entry in entries:
            say(entry.name, "bold")
            say(f"  {entry.about}")
            for name, default, about in entry.options:
                say(f"    {name}: {default}  {about}".rstrip(), "dim")
        say()


def _catalog(files: list[str]) -> dict[PluginKind, list[PluginInfo]]:
    """Load only the plug-ins that are not built in, which most users do not have."""
    from fedsim.core.catalog import built_in
    from fedsim.core.registry import available

    found = {kind: list(infos.values()) for kind, infos in built_in().items()}
    installed = [(k, name) for k in found for name in available(k) if name not in built_in()[k]]
    if installed or files:
        from fedsim.cli.describe_plugins import describe, describe_file

        for kind, name in installed:
            found[kind].append(describe(kind, name))
        for kind, info in (pair for name in files for pair in describe_file(name).items()):
            found[kind].append(info)
    return found
