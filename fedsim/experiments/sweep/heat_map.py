"""A sweep over two things, such as adversaries and strategies, drawn as a grid."""

from collections.abc import Mapping, Sequence
from textwrap import fill

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fedsim.core.escape import printable
from fedsim.evaluation.scoring.base import Metric
from fedsim.experiments.sweep.canvas import Canvas
from fedsim.experiments.sweep.labels import shown, spell
from fedsim.experiments.sweep.results import Outcome, Point

_Place = tuple[str, str]
_MOST_ROWS, _MOST_COLUMNS = 12, 6  # that fit a paper's column


def two_keys(outcomes: Sequence[Outcome]) -> tuple[str, str] | None:
    """Return the keys of the rows and the columns, if every cell has just those, and they fit."""
    match list({tuple(outcome.cell.setting) for outcome in outcomes}):
        case [(rows, columns)]:
            height, width = (
                len({spell(o.cell.setting[k]) for o in outcomes}) for k in (rows, columns)
            )
            return (rows, columns) if height <= _MOST_ROWS and width <= _MOST_COLUMNS else None
    return None


def heat_map(
    points: Sequence[Point], outcomes: Sequence[Outcome], leaks: Sequence[Metric], canvas: Canvas
) -> Figure:
    """Draw a panel for the utility, and one for each attack's success. Darker is worse."""
    keys, names, run = two_keys(outcomes) or (), points[0].names, points[0].first

    def place(setting: Mapping[str, object]) -> _Place:
        row, column = (printable(shown(setting[key], names)) for key in keys)
        return row, column

    of_model = dict.fromkeys(metric for point in points for metric in point.of_model)
    metrics = [run.utility_metric, *of_model, *leaks]
    tried = {place(o.cell.setting): "cannot\nrun" if o.refused else "failed" for o in outcomes}
    figure, panels = canvas.panels(len(metrics), height=0.55 + 0.11 * len({r for r, _ in tried}))
    for axes, metric in zip(panels, metrics, strict=True):
        texts, values = dict(tried), {}
        for point in points:
            found = point.strongest(metric) if metric in leaks else point.of_model.get(metric)
            estimate, at = point.utility if metric is metrics[0] else found, place(point.setting)
            texts[at] = "–"
            if estimate:
                values[at] = estimate.mean
                texts[at] = _text(estimate.mean, metric)
                texts[at] += " ?" * (metric in leaks and point.result == "unknown")
                texts[at] += f"\n({_text(estimate.baseline, metric)})" * (found is not None)
        low, high = (
            (0, 1) if metric.limits == (0, 1) else (min(values.values()), max(values.values()))
        )
        good = metric.higher_is_better and (
            metric is metrics[0] or metric.name in run.added_metrics
        )
        worst = low if good else high
        _draw(axes, texts, {at: 1 - abs(v - worst) / (high - low or 1) for at, v in values.items()})
        axes.set_title(printable(names.get(metric.label, metric.label)))
    return figure


def _text(value: float, metric: Metric) -> str:
    return f"{value:.0%}" if metric.limits == (0, 1) else f"{value:,.4g}"


def _draw(axes: Axes, texts: dict[_Place, str], harm: dict[_Place, float]) -> None:
    """Cells are rectangles, since the report allows no embedded image."""
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*texts, strict=True))
    for at, text in texts.items():
        x, y, shade = columns.index(at[1]), rows.index(at[0]), harm.get(at)
        color = "#f3f4f6" if shade is None else colormaps["Oranges"](0.1 + 0.9 * shade)
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=color, edgecolor="white"))
        ink = "0.99" if (shade or 0) > 0.65 else "0.01"  # a dark page swaps pure black and white
        axes.text(x, y, text, ha="center", va="center", color=ink, size="small")
    across = [fill(name, 8, break_long_words=False) for name in columns]
    axes.set_xticks(range(len(columns)), across, size="x-small")
    axes.set_yticks(range(len(rows)), [fill(name, 14) for name in rows], size="small")
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
