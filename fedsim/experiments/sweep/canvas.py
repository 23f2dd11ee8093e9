"""A figure's panels and its legend, for a screen or for one column of a paper."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedsim.evaluation.report.charts import COLORS, MARKERS, STYLE

_COLUMN = 3.25  # inches, in the usual two-column styles


@dataclass(frozen=True)
class Canvas:
    """On `paper`, panels stand one above another, and all is drawn at its final size."""

    paper: bool

    @property
    def scale(self) -> float:
        """Of lines and markers."""
        return 0.5 if self.paper else 1

    @property
    def style(self) -> Any:
        """Matplotlib's settings, under which to draw and to save."""
        sizes = {"font.size": 8, "lines.linewidth": 0.9, "axes.titlesize": 8} if self.paper else {}
        return STYLE | {"pdf.fonttype": 42, "legend.fontsize": 7 if self.paper else 13} | sizes

    def panels(self, count: int, *, height: float = 1) -> tuple[Figure, list[Axes]]:
        """Return a new figure. `height` stretches each panel."""
        shape, size = (1, count), (max(13, 4.3 * count) if count > 1 else 9, 4.4 * height)
        if self.paper:
            shape, size = (count, 1), (_COLUMN, 1.8 * height * count)
        figure = Figure(figsize=size, layout="constrained")
        return figure, list(figure.subplots(*shape, squeeze=False).flat)

    def series(self) -> Iterator[dict[str, Any]]:
        """Yield a style for each series. Later markers are smaller, so equal results all show."""
        for color, marker, size in zip(cycle(COLORS), cycle(MARKERS + "*"), cycle((12, 9, 6))):
            sizes = {"markersize": size, "elinewidth": 1, "capsize": 3, "linewidth": 2}
            yield {"color": color, "marker": marker} | {k: self.scale * v for k, v in sizes.items()}

    def add_legend(self, figure: Figure) -> None:
        """Name every labelled thing once, below the panels, and make room for that."""
        entries: dict[str, Any] = {}
        for axes in figure.axes:
            handles, labels = axes.get_legend_handles_labels()
            entries |= {k: v for k, v in zip(labels, handles, strict=True) if k not in entries}
        if not entries:
            return
        letters = 56 if self.paper else 9 * figure.get_figwidth()
        columns = max(1, min(4, int(letters // (max(map(len, entries)) + 7))))
        wrapped = [fill(label, int(letters) - 7) for label in entries]
        lines = -(-sum(text.count("\n") + 1 for text in wrapped) // columns)
        figure.set_figheight(figure.get_figheight() + lines * (0.15 if self.paper else 0.3))
        place: Any = "outside lower center"
        figure.legend(entries.values(), wrapped, loc=place, ncols=columns)
