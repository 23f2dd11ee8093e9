"""ROC curves on log-log axes, and the canaries by round."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np

from fedsim.core.synthetic_text import CODES
from fedsim.evaluation.report import charts, formats
from fedsim.evaluation.report.canaries import Secrets
from fedsim.evaluation.report.charts import COLORS, MARKERS, SHARES, Chart, Line, line_chart
from fedsim.evaluation.report.membership import Curve, Membership


def roc_charts(results: Membership) -> Iterator[Chart]:
    """Yield a chart for the attacks on updates, one for those on the model, and one of variants."""
    main = [curve for curve in results.curves if not curve.variant]
    for title, curves in (
        ("From the updates", [curve for curve in main if curve.view != "the model"]),
        ("From the model", [curve for curve in main if curve.view == "the model"]),
        ("Single scores", [curve for curve in results.curves if curve.variant]),
    ):
        if curves:
            caption = "The upper left is where an attacker can be sure. Dotted: a blind guess."
            caption += " Hatched: ruled out by ε." * any(curve.limit for curve in curves)
            yield Chart(title, caption, _draw(curves))


def canary_charts(secrets: Secrets) -> Iterator[Chart]:
    """Yield the exposure and the extraction rate by round, with a line for each repeat count."""
    groups, most = {group.label: group for group in secrets.groups[::-1]}, math.log2(CODES)
    lines = {label: Line(group.exposure) for label, group in groups.items()}
    caption = f"In bits. At {most:.1f}, the secret is the likeliest of all {CODES:,} codes."
    yield Chart("Exposure", caption, line_chart(list(groups), lines, (-0.5, most + 1)))
    lines = {label: Line(group.rate) for label, group in groups.items()}
    caption = "The share of secrets that the attack's one guess got right."
    yield Chart("Extraction rate", caption, line_chart(list(groups), lines, SHARES))


def _draw(curves: Sequence[Curve]) -> str:
    floor = 0.5 / len(curves[0].roc.others)  # where no false alarm is drawn
    with charts.drawing(height=5.6) as (figure, axes):
        for curve, color, marker in zip(curves, cycle(COLORS), cycle(MARKERS), strict=False):
            false, true = (part.clip(min=floor) for part in curve.roc.points())
            label = curve.name.rpartition(".")[2].removeprefix("membership_")
            axes.plot(false, true, color=color, marker=marker, markevery=0.17, lw=2.2, label=label)
        axes.plot([floor, 1], [floor, 1], ":", color="black")
        if limit := max((curve.limit for curve in curves if curve.limit), default=None):
            rates = np.geomspace(floor, 1, 200)
            style = {"facecolor": "none", "edgecolor": "0.7", "hatch": "//"}
            label = f"ε = {formats.epsilon(limit.epsilon)}"
            axes.fill_between(rates, limit.max_tpr(rates), 1, label=label, **style)  # type: ignore[arg-type]
        axes.set(xscale="log", yscale="log", xlim=(floor, 1), ylim=(floor, 1.15))
        axes.set(xlabel="Non-members accused (FPR)", ylabel="Members found (TPR)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
            axis.set_minor_formatter(lambda *_: "")
        axes.grid(alpha=0.25)
        figure.legend(loc="outside upper center", ncols=3)
        return charts.as_svg(figure)
