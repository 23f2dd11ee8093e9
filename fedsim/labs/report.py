"""How a lab shows its results: as a page, and in the terminal."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from fedsim.core.errors import InputError
from fedsim.core.io import write_page
from fedsim.evaluation.report.page import render
from fedsim.labs.results import LabResults, Table
from fedsim.runs.folder import Run

_BY_KIND = {  # by name, since each of those modules builds on this one
    "icl": "fedsim.labs.icl.report:REPORT",
    "probe": "fedsim.labs.dialogue.report:PROBES",
    "chat": "fedsim.labs.dialogue.report:CHAT",
    "diffusion": "fedsim.labs.diffusion.report:REPORT",
}


class Text(NamedTuple):
    """A line in the terminal."""

    text: str = ""
    style: str = ""


@dataclass(frozen=True)
class Report:
    """It needs only the stored results, and none of what made them.

    Attributes:
        template: The page's. It gets `results`, `manifest` and the `helpers`.
        in_terminal: Given the results, returns what to print.
    """

    results: type[LabResults]
    template: Path
    in_terminal: Callable[[Any], Iterable[Text | Table]]
    helpers: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(run: Run) -> "Report":
        """Return the report of the lab that wrote a folder."""
        if (kind := run.manifest.kind) not in _BY_KIND:
            raise InputError(f"{run.path}: this fedsim knows no run of kind {kind}. Upgrade it.")
        return resolve_name(_BY_KIND[kind])

    def write(self, run: Run, path: Path) -> None:
        """Write the page, whether or not the run has finished."""
        results = self.results.read(run)
        page = render(self.template, results=results, manifest=run.manifest, **self.helpers)
        write_page(path, page)
