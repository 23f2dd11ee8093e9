"""`fedsim assess`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli import console
from fedsim.cli.gate import Gate, MaxEpsilon, MinQuality, Require
from fedsim.cli.options import Json, Out, require_positive
from fedsim.core.errors import InputError


def assess(
    what: Annotated[
        list[str],
        typer.Argument(
            metavar="APP_DIR | -- COMMAND...",
            help="A Flower app's folder, or a Python command that trains.",
            show_default=False,
        ),
    ],
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The app's own Python. Default: fedsim's.")
    ] = None,
    clients: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="Default: the app's own number, or 2.")
    ] = None,
    run_config: Annotated[
        list[str] | None, typer.Option(metavar='"KEY=VALUE ..."', help="As for flwr run.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your records, to add people, secrets and unused ones."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="data.KEY=VALUE", help="How to read it: data.person=patient."
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="The time for all of it. The attacks get at least half.")
    ] = 600,
    disk: Annotated[float, typer.Option(metavar="GB", help="The most that is recorded.")] = 8,
    out: Out = None,
    as_json: Json = False,
    require: Require = None,
    max_epsilon: MaxEpsilon = None,
    min_quality: MinQuality = None,
) -> None:
    """Run your own training unchanged, attack what it sends, and give a verdict."""
    gate = Gate(require, max_epsilon, min_quality)
    require_positive({"--seconds": seconds, "--disk": disk})

    from fedsim.cli.candidates import read_data
    from fedsim.core.config.load import apply_overrides
    from fedsim.experiments.assess.launch import Training

    if len(what) == 1 and Path(what[0]).is_dir():
        training = Training.of_app(
            Path(what[0]), python=python, clients=clients, run_config=run_config or ()
        )
    elif python or clients or run_config:
        raise InputError(
            f"{what[0]}: --python, --clients and --run-config are for a Flower app's folder, and "
            "this is none. Correct the path, or remove them."
        )
    else:
        training = Training.of_command(what)
    given = apply_overrides({}, settings or ())
    if given and (not data or given.keys() != {"data"}):
        raise InputError("--set: only says how to read --data, as in data.text=note.")
    file = read_data(data, given.get("data", {})) if data else []

    from fedsim.cli import terminal
    from fedsim.evaluation.report.summary import Summary
    from fedsim.experiments.assess import run

    with console.only_json(as_json):
        with console.working("Starting the training") as on_step:
            done = run.assess(
                training, out=out, seconds=seconds, disk=disk * 1e9, file=file, on_step=on_step
            )
        terminal.show_assessment(Summary.of(done))
        console.say_path("Report, with the text that was read", done.report)
        share = shlex.join(["fedsim", "report", str(done.path), "--share", "assessment.html"])
        console.say_path("For one to hand on, with no text", share)
    if as_json:
        print(json.dumps(done.result))
    gate.enforce([done])
