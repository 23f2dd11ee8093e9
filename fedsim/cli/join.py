"""`fedsim join`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli import console
from fedsim.core.errors import InputError


def join(
    invitation: Annotated[Path, typer.Argument(help="The file that the server made for you.")],
    text: Annotated[list[str] | None, typer.Option(help="A sentence to train on.")] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file of records to train on.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read the file: data.text=note."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Join even if the run does not protect your text.")
    ] = False,
) -> None:
    """Be one client of a federation on another machine. With no text, use made-up messages."""
    from fedsim.core.config.load import apply_overrides

    settings = apply_overrides({}, overrides or ())
    options = settings.pop("data", {})
    if settings or not isinstance(options, dict):
        raise InputError("--set: a client chooses only how its data is read, as in data.text=note.")
    if text and data:
        raise InputError("--text and --data both give the records. Keep one.")
    options |= {"plant": text} if text else {"source": str(data.resolve())} if data else {}

    from fedsim.experiments.join import join as join_run
    from fedsim.experiments.join import refuse

    def consent(risk: str) -> None:
        if not (yes or (sys.stdin and sys.stdin.isatty())):
            refuse(risk)
        console.say(risk, "yellow")
        if not (yes or typer.confirm("Train on your text all the same?")):
            raise InputError("You did not join, and nothing was sent.")

    with console.notices():
        folder = join_run(invitation, options, consent)
    console.say_path("The run is complete. What you trained on is in", folder)
