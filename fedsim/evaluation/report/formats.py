"""Numbers as the reader sees them."""

import math
from decimal import ROUND_CEILING, Context

from fedsim.core.results import Target
from fedsim.evaluation.report.summary import MeanScore, Summary
from fedsim.evaluation.scoring.base import Metric
from fedsim.evaluation.scoring.roc import Rate
from fedsim.runs.private_files import DataSummary


def beside_baseline(figure: MeanScore | None) -> str:
    """Return a score with its baseline in brackets."""
    return "–" if figure is None else f"{figure.value:.2f} ({figure.baseline:.2f})"


def interval(rate: Rate | None, *, percent: bool = False) -> str:
    """Return an estimate with its interval in square brackets."""
    if rate is None:
        return "too few candidates"
    value, low, high = (f"{part:.1%}" if percent else f"{part:.3f}" for part in rate)
    return f"{value} [{low}, {high}]"


def chance(bound: float) -> str:
    """Return an upper bound on a probability, rounded up."""
    return f"{math.ceil(bound * 1e4) / 100:g}%"


def utility(value: float, metric: Metric) -> str:
    """Return a share as a percentage, and any other figure as it is."""
    if metric.limits == (0, 1):
        return f"{value:.1%}"
    if metric.limits == (-1, 1):
        return f"{value:.3f}"
    return f"{value:,.1f}" if value < 1e6 else f"{value:.2e}"


def quality(value: float | None, summary: Summary) -> str:
    """Return a trained model's held-out figure, and say so if one fixed answer does as well."""
    if value is None:
        return "–"
    return utility(value, summary.utility_metric) + no_better(value, summary.majority)


def progress(summary: Summary) -> str:
    """Return the first held-out figure, an arrow and the last."""
    if not (values := list(summary.utility.values())):
        return "–"
    return f"{utility(values[0], summary.utility_metric)} → {quality(values[-1], summary)}"


def model_figures(summary: Summary) -> list[str]:
    """Return the last model's other figures, each after its name."""
    latest, figures = max(summary.utility, default=0), []
    for metric, (*_, score) in summary.model_scores.items():
        abbreviated = metric.label[1:] != metric.label[1:].lower()
        if score.round == latest:
            name = metric.label if abbreviated else metric.label.lower()
            figures.append(f"{name} {utility(score.value, metric)}")
    return figures


def no_better(accuracy: float, majority: float | None) -> str:
    """Return the words to follow an accuracy that shows no learning."""
    learned = majority is None or accuracy > majority + 1e-9
    return "" if learned else " (no better than the commonest class)"


def epsilon(value: float | None, *, simulated: bool = False) -> str:
    """Return ε rounded up, so that the figure shown is still a bound."""
    if value is None:
        return "none"
    figure = f"{math.ceil(value * 100) / 100:.2f}" if value < 1000 else f"{math.ceil(value):,}"
    if value >= 1e12:  # a float has no more digits to show
        figure = f"{Context(prec=3, rounding=ROUND_CEILING).create_decimal(value):.2e}"
    return f"{figure} (simulated)" if simulated else figure


def odds(epsilon: float) -> str:
    """Return e^ε, rounded up."""
    factor = math.exp(epsilon)
    return f"{math.ceil(factor * 10) / 10:g}" if factor < 100 else f"{math.ceil(factor):,}"


def target(whose: Target) -> str:
    """Return `the sum`, or for example `client 2`."""
    return "the sum" if whose == "sum" else f"client {whose}"


def count(number: int, noun: str) -> str:
    """Return, for example, `1 client` or `3 clients`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def chosen_line(summary: Summary) -> str:
    """Say what a private run picked, if anything."""
    picked = ", ".join(f"{key} = {value:g}" for key, value in summary.run.server.chosen().items())
    return picked and f"Chosen from the model, ε and the number of records: {picked}."


def data_line(data: DataSummary) -> str:
    """Say how many records there are, and what was left out or cut."""
    about = f" about {sum(data.people):,} people" if data.people else ""
    text = (
        f"{count(sum(data.records), 'record')}{about} for training, {len(data.held_out):,} held out"
    )
    text += f", {data.cut:,} cut to length" * bool(data.cut)
    text += f", {data.too_short:,} left out as too short" * bool(data.too_short)
    text += f", {data.empty:,} left out as empty" * bool(data.empty)
    more = [f"{len(data.notes) - 5:,} more such notes are in private/data.json."]
    return " ".join([f"{text}.", *data.notes[:5], *more * (len(data.notes) > 5)])
