"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new or empty folder. Default: a new one under runs/."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting: clients.lr=0.01."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
