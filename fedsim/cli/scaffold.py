"""`fedsim configs` and `fedsim course`."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli import resources
from fedsim.cli.console import say, say_path
from fedsim.core.io import write_new


def configs(
    copy: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy them there, with the plug-ins that they name."),
    ] = None,
) -> None:
    """List the ready experiments, or copy them to a folder."""
    if copy:
        found = resources.files("configs", "attacks", "strategies")
        write_new({copy / path: content for path, content in found.items()})
        say_path("Copied. Try", f"fedsim run {copy / 'configs' / 'leak.yaml'}")
        return
    for path, content in resources.files("configs").items():
        say(path.as_posix(), "bold")
        say(f"  {content.decode().splitlines()[0].removeprefix('# ')}")
    say()
    say("To get them outside a clone: fedsim configs --copy .", "dim")


def course(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the labs.")],
    solutions: Annotated[
        bool, typer.Option("--solutions", help="Add the solutions and the instructors' page.")
    ] = False,
) -> None:
    """Copy the course's notebooks to a folder."""
    folder = "course" if solutions else "course/labs"
    write_new({out / path.relative_to(folder): c for path, c in resources.files(folder).items()})
    say_path("Copied. With the [course] extra installed, open it with", f"jupyter lab {out}")
