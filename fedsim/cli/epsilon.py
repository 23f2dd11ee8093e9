"""`fedsim epsilon`."""

import json
import math
from typing import Annotated

import typer

from fedsim.cli.options import Json
from fedsim.core.errors import InputError


def epsilon(
    sample_rate: Annotated[float, typer.Option(help="Each record's chance of being in a batch.")],
    noise: Annotated[float, typer.Option(help="The noise multiplier σ.")],
    steps: Annotated[int, typer.Option(help="Steps over all rounds.")],
    delta: Annotated[float, typer.Option(help="The δ at which to give ε.")] = 1e-5,
    as_json: Json = False,
) -> None:
    """Compute the ε of DP-SGD with Poisson sampling, for adding or removing one record."""
    for option, valid, expected in (
        ("--sample-rate", 0 < sample_rate <= 1, "above 0 and at most 1"),
        ("--noise", 1e-6 <= noise <= 1e6, "from 1e-6 to 1e6; without noise there is no guarantee"),
        ("--steps", 0 <= steps <= 10**12, "from 0 to 10^12"),
        ("--delta", 0 < delta < 1, "between 0 and 1"),
    ):
        if not valid:
            raise InputError(f"{option}: must be {expected}.")

    from fedsim.core.privacy import DpEvent
    from fedsim.defenses.dp.accounting import guarantee

    charge = DpEvent(sample_rate=sample_rate, noise_multiplier=noise, steps=steps)
    bound = guarantee([charge], delta=delta)
    if as_json:
        print(json.dumps({"epsilon": bound.epsilon, "accountant": bound.accountant}))
        return
    shown = math.ceil(bound.epsilon * 1e4) / 1e4
    said = f"ε = {shown} at δ = {delta:g}, by the {bound.accountant} accountant"
    if bound.accountant == "RDP":
        said += ", which is looser, as PRV cannot resolve these settings"
    print(said)
