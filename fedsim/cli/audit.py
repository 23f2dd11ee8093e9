"""`fedsim audit`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.console import say, working
from fedsim.cli.options import Json, Overrides, checked_config
from fedsim.core.errors import InputError, RunError, blaming


def audit(
    config: Annotated[Path, typer.Argument(help="A YAML file with dp_sgd.")],
    overrides: Overrides = None,
    trials: Annotated[
        int, typer.Option(min=20, help="Clients with the canary, and as many without.")
    ] = 500,
    confidence: Annotated[float, typer.Option(help="Of the lower bound.")] = 0.99,
    as_json: Json = False,
) -> None:
    """Bound DP-SGD's ε from below, with canaries sent through the real client code."""
    if not 0.5 <= confidence < 1:
        raise InputError("--confidence: must be at least 0.5 and below 1, such as 0.99.")
    settings = checked_config(config, overrides)

    from fedsim.evaluation.report import formats

    with working("Loading the model and the data") as progress:
        from fedsim.experiments.audit.run import audit

        with blaming(config):
            found = audit(
                settings,
                trials=trials,
                confidence=confidence,
                on_trial=lambda done: progress(f"Sending canaries: {done:.0%}"),
            )

    if as_json:
        print(found.model_dump_json())
    else:
        lower = math.floor(found.epsilon_lower_bound * 100) / 100
        noise = found.noise_upper_bound
        say(
            f"Claimed:  ε ≤ {formats.epsilon(found.claimed_epsilon)} for one {found.unit} at "
            f"δ = {found.delta:g}, from noise multiplier {found.claimed_noise:.3g}"
        )
        say(
            f"Measured: ε ≥ {lower:,.2f} with {100 * confidence:g}% confidence"
            + (f", from noise multiplier at most {noise:.3g}" if noise else "")
        )
        say(
            f"{trials:,} trials of each kind can show at most ε = {found.ceiling:,.2f}. The bound "
            "assumes Gaussian noise and the claimed sampling of batches, which is not tested.",
            "dim",
        )
        if found.ceiling <= found.claimed_epsilon:
            say("That is too few to refute this claim. Raise --trials, or lower ε.", "yellow")
        elif not found.refuted:
            say("The claim stands. An audit can refute a claim, but never prove one.", "bold")
    if found.refuted:
        raise RunError("The claim is refuted: the canary shows more than that noise allows.")
