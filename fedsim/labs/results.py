"""`results.json`, which holds all that a lab's report needs."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from fedsim.core.frozen import Frozen
from fedsim.core.io import read_json, write_text
from fedsim.runs.folder import Run, Score

RESULTS = "results.json"


class LabResults(Frozen):
    """What a lab has measured so far."""

    def scores(self) -> Iterable[Score]:
        """Return the lines of `scores.jsonl`."""
        return ()

    def save(self, run: Run) -> None:
        """Store the results and their scores."""
        write_text(run.path / RESULTS, self.model_dump_json(indent=1))
        run.replace_scores(self.scores())

    @classmethod
    def read(cls, run: Run) -> Self:
        """Return what `save` stored."""
        run.require_whole()
        return read_json(run.path / RESULTS, cls.model_validate_json)


class Table(NamedTuple):
    """Headings, and rows below them, for the page and the terminal alike."""

    headings: list[str]
    rows: list[list[str]]


def lab_score(
    metric: str,
    value: float,
    baseline: float | None,
    attack: str | None = None,
    **setting: str | float | None,
) -> Score:
    """Return a figure for a setting, as a lab has no rounds and no clients."""
    figure = {"metric": metric, "value": value, "baseline": baseline, "setting": setting}
    return Score(round=0, attack=attack, target="sum", **figure)
