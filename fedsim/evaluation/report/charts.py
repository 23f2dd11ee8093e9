"""Leakage, utility and ε by round, as inline SVG."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, get_args

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedsim.core.privacy import Unit
from fedsim.evaluation.report.summary import Summary, headline_metrics
from fedsim.runs.private_files import Reference

# Okabe and Ito's colors, which stay apart for color-blind readers.
COLORS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "osD^vPX"
SHARES = (-0.05, 1.05)
"""The limits of an axis from 0 to 1, with room for the markers."""
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedsim",
    "font.size": 14,
    "legend.fontsize": 12,
    "legend.frameon": False,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Chart:
    """A figure and its caption."""

    title: str
    caption: str
    svg: str


@dataclass(frozen=True)
class Line:
    """Values by round or by some other place, and others to draw dotted beside them."""

    values: Mapping[Any, float]
    baseline: Mapping[int, float] | None = None


def charts(runs: Mapping[str, Summary], unknown: Sequence[str]) -> Iterator[Chart]:
    """Yield the charts that have data, with a line for each labelled run. Some are `unknown`."""
    for metric in headline_metrics(runs.values()):
        lines = {}
        for label, summary in runs.items():
            if best := summary.strongest(metric):
                lines[label] = Line(
                    {number: figure.value for number, figure in best[1].items()},
                    {number: figure.baseline for number, figure in best[1].items()},
                )
        if lines:
            caption = "The strongest attack. Dotted: a blind guess."
            if unknown:
                caption += f" Unknown, which is not safe: {', '.join(unknown)}."
            chart = line_chart(list(runs), lines, SHARES)
            yield Chart(metric.title or metric.label, caption, chart)

    for metric in dict.fromkeys(summary.utility_metric for summary in runs.values()):
        lines = {
            k: Line(
                s.utility, dict(enumerate(other.utility)) if (other := _compared(s)[1]) else None
            )
            for k, s in runs.items()
            if s.utility_metric == metric and s.utility
        }
        if lines:
            better = "Higher" if metric.higher_is_better else "Lower"
            caption = f"{better} is better. Round 0 is the model before training."
            dotted = dict.fromkeys(_compared(runs[k])[0] for k in lines if lines[k].baseline)
            caption += f" Dotted: {' or '.join(dotted)}." * bool(dotted)
            majorities = (runs[k].majority for k in lines)
            if shares := dict.fromkeys(f"{s:.1%}" for s in majorities if s is not None):
                caption += f" Always naming the commonest class gets {' or '.join(shares)}."
            yield Chart(f"Held-out {metric.name}", caption, line_chart(list(runs), lines))

    others = (m for summary in runs.values() for m in summary.model_scores if m.shown != "detail")
    for metric in dict.fromkeys(others):
        lines = {
            label: Line(
                {s.round: s.value for s in scores},
                {s.round: s.baseline for s in scores if s.baseline is not None},
            )
            for label, summary in runs.items()
            if (scores := summary.model_scores.get(metric))
        }
        twins = any(summary.without_adversaries for summary in runs.values())
        caption = f"On held-out records. Dotted: {'with no adversary' if twins else 'untrained'}."
        limits = SHARES if metric.limits == (0, 1) else None
        yield Chart(metric.label, caption, line_chart(list(runs), lines, limits))

    by_unit: dict[Unit, dict[str, dict[int, float]]] = {
        unit: {label: s.epsilon for label, s in runs.items() if s.local_unit == unit}
        for unit in get_args(Unit)
    }
    by_unit["client"] = {label: summary.client_epsilon for label, summary in runs.items()}
    for unit, spent in by_unit.items():
        if lines := {label: Line({0: 0.0} | by) for label, by in spent.items() if by}:
            caption = f"The largest of any {unit}. A run without a line has no such bound."
            seeded = [k for k in lines if runs[k].protection(unit).seeded]
            if seeded:
                caption += f" Only simulated, with seeded noise: {', '.join(seeded)}."
            yield Chart(f"Privacy spent (ε of a {unit})", caption, line_chart(list(runs), lines))


def _compared(summary: Summary) -> tuple[str, Reference | None]:
    if summary.without_adversaries:
        return "with no adversary", summary.without_adversaries
    return "without DP", summary.reference


def line_chart(
    labels: list[str],
    lines: Mapping[str, Line],
    limits: tuple[float, float] | None = None,
    *,
    across: str = "Round",
    up: str = "",
) -> str:
    """Draw lines. A label keeps its color and marker in every chart."""
    with drawing(height=4) as (figure, axes):
        styles = zip(labels, cycle(COLORS), cycle(MARKERS), strict=False)
        for index, (label, color, marker) in enumerate(styles):
            if (line := lines.get(label)) is None:
                continue
            # Later runs are drawn thinner, then dashed, so that equal results all stay visible.
            size = max(1.0, 2.0 - 0.5 * index) if len(labels) > 1 else 1.3
            axes.plot(
                list(line.values),
                list(line.values.values()),
                label=label,
                color=color,
                linestyle="--" if index >= 2 else "-",
                marker=marker if len(line.values) <= 25 else "",
                linewidth=2.2 * size,
                markersize=6.5 * size,
            )
            if line.baseline:
                axes.plot(list(line.baseline), list(line.baseline.values()), ".:", color=color)
        axes.set(xlabel=across, ylabel=up, ylim=limits)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y", alpha=0.25)
        if len(labels) > 1:
            figure.legend(loc="outside upper center", ncols=3)
        return as_svg(figure)


@contextmanager
def drawing(*, height: float) -> Iterator[tuple[Figure, Axes]]:
    """Yield a new chart in the reports' style. `height` is in inches."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.4, height), layout="constrained")
        yield figure, figure.subplots()


def as_svg(figure: Figure) -> str:
    """Return a figure for use inside HTML. Call it under `STYLE`."""
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :]
    # Black and white follow the page, which may be dark. Only styles are changed, and no text.
    return re.sub(r'(?<=style=")[^"]*', lambda style: _on_page(style[0]), svg)


def _on_page(style: str) -> str:
    return style.replace("#000000", "currentColor").replace("#ffffff", "var(--page)")
