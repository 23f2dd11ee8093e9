"""Leakage against utility, and both against whatever a sweep varies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fedsim.core.escape import printable
from fedsim.evaluation.report.summary import headline_metrics
from fedsim.evaluation.scoring.base import Metric
from fedsim.experiments.sweep.axes import Axis, curves, find_axes
from fedsim.experiments.sweep.canvas import Canvas
from fedsim.experiments.sweep.heat_map import heat_map, two_keys
from fedsim.experiments.sweep.results import Estimate, Outcome, Point

_GREY = "#767f89"
_WIDE = 8  # the ratio of the largest value to the least, from which an axis is logarithmic
_UNKNOWN = "A question mark: no leak was found and no ε bounds one, which is not safe."
_Series = list[tuple[float, Estimate]]


@dataclass(frozen=True)
class Plot:
    """A figure, the name of its file, and its caption."""

    name: str
    title: str
    caption: str
    figure: Figure


def plots(points: Sequence[Point], outcomes: Sequence[Outcome], canvas: Canvas) -> Iterator[Plot]:
    """Yield every plot that has data. Perplexity and accuracy never share one."""
    by_metric = defaultdict(list)
    for point in points:
        by_metric[point.first.utility_metric].append(point)
    for metric, group in by_metric.items():
        suffix = f"-{metric.name}" * (len(by_metric) > 1)
        shown = headline_metrics(point.first for point in group)
        leaks = [leak for leak in shown if any(point.strongest(leak) for point in group)]
        if two_keys(outcomes) and len(by_metric) == 1:
            caption = "Darker is worse for the honest clients. In brackets: the baseline."
            figure = heat_map(group, outcomes, leaks, canvas)
            yield Plot("grid", "Side by side", f"{caption} {_UNKNOWN * bool(leaks)}", figure)
        if leaks:
            caption = f"The strongest attack. Numbers are the table's rows. {_UNKNOWN}"
            figure = _trade_off(group, leaks, metric, canvas)
            yield Plot(f"trade-off{suffix}", f"Leakage against {metric.name}", caption, figure)
        for axis in find_axes(group):
            figure = _against(axis, leaks, metric, canvas)
            yield Plot(f"{axis.name}{suffix}", axis.title, _UNKNOWN * bool(leaks), figure)


def _trade_off(
    points: Sequence[Point], leaks: list[Metric], metric: Metric, canvas: Canvas
) -> Figure:
    figure, panels = canvas.panels(len(leaks), height=1.1)
    for axes, leak in zip(panels, leaks, strict=True):
        scored = [(point, score) for point in points if (score := point.strongest(leak))]
        for (family, groups), style in zip(curves(points).items(), canvas.series(), strict=False):
            for group in groups:
                if own := [(p.utility, score) for p in group if (score := p.strongest(leak))]:
                    x, y = zip(*own, strict=True)
                    axes.errorbar(
                        _means(x), _means(y), _bars(y), _bars(x), **style, label=_label(family)
                    )
        _mark_unknown(axes, [(p.utility.mean, score.mean, p) for p, score in scored], canvas)
        across = [v for point, _ in scored for v in (point.utility.mean, point.utility.baseline)]
        _reference(axes, [score.baseline for _, score in scored])
        _reference(axes, [point.utility.baseline for point, _ in scored], upright=True)
        _scale(axes, "x", across)
        axes.set(xlabel=_utility_title(metric), ylabel=_title(leak, points[0]), ylim=(-0.05, 1.12))
        _number(axes, [(p.utility.mean, score.mean, p.number) for p, score in scored], canvas)
    canvas.add_legend(figure)
    return figure


def _against(axis: Axis, leaks: list[Metric], metric: Metric, canvas: Canvas) -> Figure:
    pairs = [pair for line in axis.lines.values() for pair in line]
    others = list(dict.fromkeys(other for _, point in pairs for other in point.of_model))
    figure, (*left, right) = canvas.panels(len(leaks) + len(others) + 1)
    attacks = dict.fromkeys(a for _, point in pairs for a, kind in point.leaks if kind in leaks)
    names, styles = pairs[0][1].names, canvas.series()
    of_attack = {(label, attack): next(styles) for label in axis.lines for attack in attacks}
    for axes, leak in zip(left, leaks, strict=False):
        for (label, attack), style in of_attack.items():
            if scored := [(x, p) for x, p in axis.lines[label] if (attack, leak) in p.leaks]:
                series = [(x, p.leaks[attack, leak]) for x, p in scored]
                _line(axes, series, style, names.get(attack, attack), label)
                baselines = [score.baseline for _, score in series]
                axes.plot([x for x, _ in series], baselines, ":", color=style["color"])
                _mark_unknown(axes, [(x, p.leaks[attack, leak].mean, p) for x, p in scored], canvas)
        axes.plot([], [], ":", color=_GREY, label="Blind guess")
        axes.set(title=_title(leak, pairs[0][1]), ylim=(-0.05, 1.05))

    heights = []
    for (label, line), style in zip(axis.lines.items(), styles, strict=False):
        style |= {"color": "black", "markersize": 7 * canvas.scale} if len(axis.lines) == 1 else {}
        for axes, other in zip(left[len(leaks) :], others, strict=True):
            if series := [(x, p.of_model[other]) for x, p in line if other in p.of_model]:
                _line(axes, series, style, "Trained model", label)
            axes.set_title(_title(other, pairs[0][1]))
        _line(right, [(x, p.utility) for x, p in line], style, "Trained model", label)
        across, untrained = [x for x, _ in line], [p.utility.baseline for _, p in line]
        right.plot(across, untrained, "--", color=_GREY, label="Untrained model")
        if without_dp := [(x, point.non_private.mean) for x, point in line if point.non_private]:
            right.plot(*zip(*without_dp, strict=True), "-.", color=style["color"])
            right.plot([], [], "-.", color=_GREY, label="Without DP")
        heights += [*untrained, *(p.utility.mean for _, p in line), *(y for _, y in without_dp)]
    right.set_title(f"Held-out {metric.name}")
    _scale(right, "y", heights)
    for axes in figure.axes:
        axes.set_xlabel(printable(axis.title))
        axes.grid(axis="y", alpha=0.25)
        _scale(axes, "x", [x for x, _ in pairs], ticks=True)
    canvas.add_legend(figure)
    return figure


def _mark_unknown(axes: Axes, marks: list[tuple[float, float, Point]], canvas: Canvas) -> None:
    """Keep a low score that nothing backs from looking like the best point."""
    if unknown := [(x, y) for x, y, point in marks if point.result == "unknown"]:
        (x, y), size = zip(*unknown, strict=True), 11 * canvas.scale
        axes.plot(x, y, "o", ms=1.55 * size, color="white", mec=_GREY, alpha=0.8, zorder=4)
        with rc_context({"text.parse_math": True}):  # a marker's text is math, unlike users'
            style: Any = {"marker": "$?$", "ms": size, "mew": 0.3, "zorder": 5}
            axes.plot(x, y, "k", ls="", label="Unknown, not safe", **style)


def _line(axes: Axes, series: _Series, style: dict[str, Any], *names: str) -> None:
    x, y = zip(*series, strict=True)
    axes.errorbar(x, _means(y), _bars(y), **style, label=_label(*names))


def _label(*names: str) -> str:
    # Matplotlib leaves out of the legend whatever starts with an underscore.
    return printable(", ".join(filter(None, names))).lstrip("_")


def _title(metric: Metric, point: Point) -> str:
    return printable(point.names.get(metric.label, metric.title or metric.label))


def _means(estimates: Sequence[Estimate]) -> list[float]:
    return [estimate.mean for estimate in estimates]


def _bars(estimates: Sequence[Estimate]) -> list[list[float]]:
    return [
        [abs(e.interval[end] - e.mean) if e.interval else 0.0 for e in estimates] for end in (0, 1)
    ]


def _reference(axes: Axes, values: list[float], *, upright: bool = False) -> None:
    """Mark where the baselines lie: a line at their mean, in a band that holds them all."""
    line, band = (axes.axvline, axes.axvspan) if upright else (axes.axhline, axes.axhspan)
    dashes, label = ("--", "Untrained model") if upright else (":", "Blind guess")
    line(sum(values) / len(values), color=_GREY, linestyle=dashes, label=label)
    band(min(values), max(values), color=_GREY, alpha=0.1, linewidth=0)


def _scale(axes: Axes, which: str, values: list[float], *, ticks: bool = False) -> None:
    """Choose the scale by the means, which a wide interval must not squeeze together."""
    low, high, axis = min(values), max(values), getattr(axes, f"{which}axis")
    if low > 0 and high >= _WIDE * low:
        axes.set(**{f"{which}scale": "log"})
        margin = (high / low) ** 0.08
        axes.set(**{f"{which}lim": (low / margin, high * margin)})
        axis.set_major_locator(LogLocator(subs=(1, 3) if high < 200 * low else (1,), numticks=6))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    distinct = sorted(set(values))
    if ticks and len(distinct) <= 7 and all(isinstance(value, int) for value in distinct):
        axis.set_ticks(distinct)


def _number(axes: Axes, marks: list[tuple[float, float, int]], canvas: Canvas) -> None:
    """Write each point's number beside it. Points that nearly coincide share a label."""
    axes.autoscale_view()
    groups: list[tuple[tuple[float, float], Any, list[int]]] = []
    for x, y, number in marks:
        place = (axes.transScale + axes.transLimits).transform((x, y))
        near = (numbers for _, at, numbers in groups if abs(at - place).max() < 0.06)
        if (numbers := next(near, None)) is None:
            groups.append(((x, y), place, numbers := []))
        numbers.append(number)
    for index, (point, place, numbers) in enumerate(groups):
        text, side = ", ".join(map(str, numbers)), "right" if place[0] > 0.7 else "left"
        crowded = any((abs(at - place) < (0.25, 0.04)).all() for _, at, _ in groups[:index])
        x, y = (canvas.scale * v for v in (-7 if side == "right" else 7, -16 if crowded else 7))
        axes.annotate(text, point, (x, y), textcoords="offset points", size="small", ha=side)


def _utility_title(metric: Metric) -> str:
    return f"Held-out {metric.name} ({'higher' if metric.higher_is_better else 'lower'} is better)"
