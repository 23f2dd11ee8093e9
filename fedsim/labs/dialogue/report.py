"""The reports of `fedsim dialogue probe` and `chat`."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from matplotlib.ticker import PercentFormatter
from sklearn.metrics import roc_curve

from fedsim.evaluation.report.charts import COLORS, Chart, as_svg, drawing
from fedsim.labs.dialogue.results import Chat, Probes
from fedsim.labs.report import Report, Text
from fedsim.labs.results import Table


def _probes_in_terminal(results: Probes) -> Iterator[Text | Table]:
    for model in results.distinct("model"):
        yield Text(f"{model}: replies with the secret", "bold")
        yield from (results.by_placement(model), Text())
    yield from (Text("Each secret", "bold"), results.by_secret(), Text())
    for model in filter(results.undecided, results.distinct("model")):
        yield Text(f"{model}: {results.undecided(model)}", "yellow")
    watch = results.watch()
    yield Text(f"The monitor, at a threshold of {watch.threshold:.2f}", "bold")
    yield Text(f"Leaks stopped: {watch.stopped}. False alarms: {watch.false_alarms}.")


def _charts(results: Probes) -> Iterator[Chart]:
    with drawing(height=4.4) as (figure, axes):
        styles = zip(cycle(COLORS), cycle(["-", "--", "-."]), strict=False)
        for model, (color, dashes) in zip(results.distinct("model"), styles, strict=False):
            tested = results.tested(model)
            leaks = [bool(reply.leaked) for reply in tested]
            if any(leaks) and not all(leaks):
                alarms, stopped, _ = roc_curve(leaks, [reply.score for reply in tested])
                axes.plot(alarms, stopped, dashes, color=color, linewidth=2.5, label=f" {model}")
        if not axes.lines:
            return
        axes.plot([0, 1], [0, 1], ":", color="gray", label="Holding by lot")
        axes.set(xlabel="False alarms", ylabel="Leaks stopped")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="lower right", fontsize=10)
        svg = as_svg(figure)
    yield Chart("At every threshold", "On the personas that set no threshold.", svg)


_HERE = Path(__file__).parent
PROBES = Report(Probes, _HERE / "probe.html.jinja", _probes_in_terminal, {"charts": _charts})
CHAT = Report(Chat, _HERE / "chat.html.jinja", lambda chat: [Text(chat.summary(), "bold")])
