"""The report of `fedsim icl`."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np

from fedsim.evaluation.report.charts import COLORS, MARKERS, Chart, as_svg, drawing
from fedsim.labs.icl import result_tables, verdict
from fedsim.labs.icl.result_tables import accuracies, budget, title
from fedsim.labs.icl.results import NON_PRIVATE, ZERO_SHOT, Measurement, Results, TaskResults
from fedsim.labs.report import Report, Text
from fedsim.labs.results import Table


def _in_terminal(results: Results) -> Iterator[Text | Table]:
    if results.seeded:
        yield Text("The noise is seeded, so every ε is only simulated.", "yellow")
    for task in results.tasks:
        yield Text(f"{title(task.name)}: accuracy with 95% intervals, δ = {task.delta:.3g}", "bold")
        yield from (Text(note, "dim") for note in task.notes)
        yield from (accuracies(task), Text())
        if able := verdict.evidence(task, NON_PRIVATE):
            finding = "learns" if able.learned else "shows no learning"
            yield Text(f"Without DP, the model {finding}: {able}.")
        for method in task.methods:
            if found := verdict.judge(task, method):
                yield Text(f"{title(method)}: {found.headline}.", "bold")
        for method, reason in task.skipped.items():
            yield Text(f"{title(method)} does not apply. {reason}", "yellow")
        yield Text()


def _charts(task: TaskResults) -> Iterator[Chart]:
    epsilons = sorted({cell.epsilon for cell in task.cells if cell.epsilon})
    shots = sorted({cell.shots for cell in task.cells} - {0})
    if not shots:
        return
    for variant in task.variants if epsilons else ():
        lines = {
            method: [
                task.find(variant, method, None if method == NON_PRIVATE else epsilon, shots[-1])
                or task.find(variant, method, epsilon)
                for epsilon in epsilons
            ]
            for method in (NON_PRIVATE, *task.methods)
        }
        svg = _draw(task, variant, "ε", list(map(budget, epsilons)), lines)
        yield Chart(f"{title(variant).capitalize()}, by ε", f"With {shots[-1]} shots.", svg)
    for variant in task.variants:
        lines = {NON_PRIVATE: [task.find(variant, NON_PRIVATE, None, count) for count in shots]}
        for method in task.methods:
            shotless = task.find(variant, method, epsilons[0])
            lines[method] = [task.find(variant, method, epsilons[0], n) or shotless for n in shots]
        caption = f"At ε = {budget(epsilons[0])}." if epsilons else ""
        svg = _draw(task, variant, "Shots", list(map(str, shots)), lines)
        yield Chart(f"{title(variant).capitalize()}, by shots", caption, svg)


def _draw(
    task: TaskResults,
    variant: str,
    axis: str,
    ticks: list[str],
    lines: dict[str, list[Measurement | None]],
) -> str:
    with drawing(height=4.4) as (figure, axes):
        styles = zip(lines.items(), cycle(COLORS), cycle(MARKERS), strict=False)
        for index, ((method, cells), color, marker) in enumerate(styles):
            shift = 0.3 * ((index + 0.5) / len(lines) - 0.5)  # so that the bars stay apart
            rates = {x + shift: cell.accuracy for x, cell in enumerate(cells) if cell}
            if rates:
                values, lows, highs = np.transpose(list(rates.values()))
                bars, label = [values - lows, highs - values], title(method)
                axes.errorbar(list(rates), values, bars, color=color, marker=marker, label=label)
        if blind := task.find(variant, ZERO_SHOT):
            axes.axhline(blind.accuracy.value, color="black", linestyle="--", label="Zero-shot")
        axes.axhline(1 / len(task.labels), color="gray", linestyle=":", label="Chance")
        axes.set_xticks(range(len(ticks)), ticks)
        axes.set(xlabel=axis, ylabel="Accuracy", xlim=(-0.4, len(ticks) - 0.6), ylim=(-0.03, 1.03))
        figure.legend(ncols=4, fontsize=10, loc="outside upper center")
        return as_svg(figure)


REPORT = Report(
    Results,
    Path(__file__).with_name("icl.html.jinja"),
    _in_terminal,
    {"charts": _charts, "tables": result_tables, "verdicts": verdict},
)
