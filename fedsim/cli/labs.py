"""`fedsim icl` and `fedsim diffusion`, and what the commands of all labs share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedsim
from fedsim.cli import console
from fedsim.cli.options import Out, Overrides, Resume

if TYPE_CHECKING:
    from fedsim.core.config.load import Source


def icl(
    config: Annotated[Path, typer.Argument(help="A YAML file, such as configs/labs/icl.yaml.")],
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Check whether private in-context learning learns from its examples."""
    from fedsim.core.config.load import load_settings
    from fedsim.labs.icl.config import IclConfig

    load_settings(IclConfig, config, overrides or ())  # a typo should not have to wait for torch
    run_lab("run_icl", config, overrides, out, resume)


def diffusion(
    config: Annotated[
        Path, typer.Argument(help="A YAML file, such as configs/labs/diffusion.yaml.")
    ],
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Train a small diffusion model, and extract its training images."""
    from fedsim.core.config.load import load_settings
    from fedsim.labs.diffusion.config import DiffusionConfig

    load_settings(DiffusionConfig, config, overrides or ())
    run_lab("run_diffusion", config, overrides, out, resume)


def run_lab(name: str, config: Source, overrides: Overrides, out: Out, resume: bool) -> None:
    """Call the public function of that name, which is slow to load, and print its results."""
    with console.working("Loading") as on_step:
        lab = getattr(fedsim, name)
        run = lab(config, overrides=overrides or (), out=out, resume=resume, on_step=on_step)
    show_lab(run)
    console.say_path("Report", run.report)


def show_lab(run: fedsim.Run) -> None:
    """Print a lab's results."""
    from fedsim.labs.report import Report, Text

    report = Report.of(run)
    for part in report.in_terminal(report.results.read(run)):
        if isinstance(part, Text):
            console.say(*part)
        else:
            console.table(*part)
