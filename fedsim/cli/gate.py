"""The options that make a command exit 3 unless its runs meet some conditions."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fedsim.core.errors import InputError
from fedsim.core.escape import printable

if TYPE_CHECKING:
    from fedsim.runs.folder import Run

_PANEL = "Gate: exit 3 unless the run meets these"
Require = Annotated[
    Literal["bounded"] | None,
    typer.Option(help="An ε holds, and nothing leaked.", rich_help_panel=_PANEL),
]
MaxEpsilon = Annotated[
    float | None,
    typer.Option(metavar="E", help="An ε of at most E holds.", rich_help_panel=_PANEL),
]
MinQuality = Annotated[
    float | None,
    typer.Option(
        metavar="Q",
        help="The accuracy, from 0 to 1, is at least Q, or the perplexity is at most Q.",
        rich_help_panel=_PANEL,
    ),
]


@dataclass(frozen=True)
class Gate:
    """The conditions. It is false if there are none."""

    require: str | None
    max_epsilon: float | None
    min_quality: float | None

    def __post_init__(self) -> None:
        limits = {"--max-epsilon": self.max_epsilon, "--min-quality": self.min_quality}
        for option, limit in limits.items():
            if limit is not None and not 0 <= limit < math.inf:
                raise InputError(f"{option}: give a number of 0 or more.")

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def enforce(self, runs: Sequence[Run]) -> None:
        """Print each unmet condition to standard error, and exit if there is one."""
        from fedsim.evaluation.report.gate import unmet
        from fedsim.evaluation.report.summary import Summary

        lines = [
            f"{run.path}: {line}" if len(runs) > 1 else line
            for run in (runs if self else ())
            for line in unmet(
                Summary.of(run),
                bounded=bool(self.require),
                max_epsilon=self.max_epsilon,
                min_quality=self.min_quality,
            )
        ]
        if lines:
            print(*map(printable, lines), sep="\n", file=sys.stderr)
            raise typer.Exit(3)
