"""The `fedsim` command. Commands import anything slow when run, so that `--help` is instant."""

import io
import signal
import sys
from collections.abc import Callable

import typer

from fedsim.cli import (
    assess,
    attack,
    audit,
    compose,
    ctf,
    data,
    demo,
    dialogue,
    epsilon,
    explore,
    extract,
    join,
    labs,
    listing,
    new,
    report,
    run,
    scaffold,
    sweep,
    tune,
)
from fedsim.core.errors import InputError, RunError
from fedsim.core.escape import printable

app = typer.Typer(
    help="See what federated learning leaks, what stops it, and what that costs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_GROUPS: dict[str, list[Callable[..., None]]] = {
    "Start here": [demo.demo, explore.explore, scaffold.configs, run.run, report.report],
    "Your own training, data and updates": [
        assess.assess,
        data.data,
        attack.attack,
        extract.extract,
    ],
    "Choose and check defenses": [tune.tune, sweep.sweep, epsilon.epsilon, audit.audit],
    "Containers and other machines": [compose.compose, join.join],
    "Plug-ins": [listing.list_plugins, new.new],
    "Labs and teaching": [labs.icl, labs.diffusion, scaffold.course],
}
for heading, commands in _GROUPS.items():
    for command in commands:
        name = "list" if command is listing.list_plugins else command.__name__
        app.command(name, rich_help_panel=heading)(command)
app.add_typer(dialogue.app, name="dialogue", rich_help_panel="Labs and teaching")
app.add_typer(ctf.app, name="ctf", rich_help_panel="Labs and teaching")


def main() -> None:
    """Run a command. The status is 1 if a run failed, 2 for bad input, and 3 from a gate."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page has no ε
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end as tidily as on Ctrl-C
    try:
        app()
    except (InputError, RunError, OSError, UnicodeEncodeError) as error:
        text = str(error)
        if isinstance(error, UnicodeEncodeError):
            text = f"{error.object!a} cannot be written as {error.encoding}. Set LC_ALL=C.UTF-8."
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}."
        print("Error:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | UnicodeEncodeError) else 1)
