"""The report of `fedsim diffusion`."""

from collections.abc import Iterator
from pathlib import Path

from fedsim.evaluation.report.charts import SHARES, Chart, Line, line_chart
from fedsim.labs.diffusion.results import Results
from fedsim.labs.report import Report, Text
from fedsim.labs.results import Table


def _in_terminal(results: Results) -> Iterator[Text | Table]:
    yield Text("Images extracted, by their number of copies in the data", "bold")
    yield results.table()
    real = f"{results.real_frechet:.2f}"
    yield Text(f" The distance is to held-out images. Real images have {real}.", "dim")
    for outcome in results.outcomes:
        yield Text()
        yield Text(f"{outcome.title}: {outcome.verdict.result}. {outcome.verdict.headline}", "bold")
        yield from map(Text, outcome.verdict.details)


def _chart(results: Results) -> Chart:
    caption = "Images with 0 copies are held out, and are the baseline."
    if unknown := [o.title for o in results.outcomes if o.verdict.result == "unknown"]:
        caption += f" Unknown, which is not safe: {', '.join(unknown)}."
    lines = {o.title: Line({str(g.copies): g.rate for g in o.groups}) for o in results.outcomes}
    svg = line_chart(list(lines), lines, SHARES, across="Copies in the data", up="Share extracted")
    return Chart("Extraction against duplicates", caption, svg)


REPORT = Report(
    Results, Path(__file__).with_name("diffusion.html.jinja"), _in_terminal, {"chart": _chart}
)
