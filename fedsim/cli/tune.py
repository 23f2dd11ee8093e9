"""`fedsim tune`."""

import math
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli import console
from fedsim.cli.options import Out, Overrides, checked_config, require_positive


def tune(
    config: Annotated[Path, typer.Argument(help="A YAML file with your model and data.")],
    epsilon: Annotated[float, typer.Option(help="The ε of the training to find settings for.")],
    overrides: Overrides = None,
    out: Out = None,
    seconds: Annotated[float, typer.Option(help="The time to aim for.")] = 600,
    public: Annotated[
        bool, typer.Option("--public", help="The records are public, so tuning spends no ε.")
    ] = False,
) -> None:
    """Find DP-SGD settings that learn at an ε, and write them as a config."""
    require_positive({"--epsilon": epsilon, "--seconds": seconds})
    checked_config(config, overrides)

    from fedsim.evaluation.report import formats
    from fedsim.experiments.tune import run

    with console.working("Loading the model and the data") as on_step:
        done = run.tune(
            config,
            epsilon=epsilon,
            overrides=overrides or (),
            out=out,
            seconds=seconds,
            public=public,
            on_step=on_step,
        )
    metric, trainer, chosen = done.metric, done.settings.trainer, done.settings.config
    rows = []
    for part in dict.fromkeys(outcome.trial.shape.part for outcome in done.outcomes):
        own = [outcome for outcome in done.outcomes if outcome.trial.shape.part == part]
        best = max(own, key=lambda outcome: outcome.score)
        rows.append([part, str(len(own)), formats.utility(best.quality, metric)])
    if rows:
        console.table(["Trained", "Trials", f"Best {metric.name}"], rows)
    else:
        console.say("The number of trials is drawn by lot, and was 0. These settings are untried.")
    clients, model = chosen.clients, chosen.model
    console.say()
    console.say(
        f"Train {'the head' if model.head_only else 'LoRA' if model.lora else 'all weights'} for "
        f"{chosen.rounds} rounds of {formats.count(clients.local_steps, 'step')} of "
        f"{clients.optimizer}, with batch {clients.batch_size:,}, rate {clients.lr:g} and clip "
        f"{trainer.clip:g}.",
        "bold",
    )
    levels = [f"ε = {level:g}" if level < math.inf else "No noise" for level in done.curve]
    figures = [formats.utility(value, metric) for value in done.curve.values()]
    console.table(["", *levels], [[f"Held-out {metric.name}", *figures]])
    console.say()
    spends = f"A run spends ε = {epsilon:g} for each {trainer.unit}, at δ = {trainer.delta:g}."
    if done.spent:
        console.say(
            f"{spends} The search has spent another ε = {done.spent:g} at the same δ, on "
            "the held-out records too. That covers the two YAML files. No ε covers the figure, or "
            "the trials and scores above, so keep those as private as the records."
        )
    else:
        console.say(f"{spends} The search spent none, as these records are taken to be public.")
    console.say_path("Figure", done.path / "quality.png")
    console.say_path("For your own app", done.path / "opacus.yaml")
    console.say_path("To train", shlex.join(["fedsim", "run", str(done.path / "config.yaml")]))
