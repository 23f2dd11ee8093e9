"""What a run measured, and how sure each figure is."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ConfigDict

from fedsim.core.frozen import Frozen
from fedsim.evaluation.scoring.intervals import wilson
from fedsim.evaluation.scoring.roc import Rate
from fedsim.labs.results import LabResults, lab_score
from fedsim.runs.folder import Score

ZERO_SHOT, NON_PRIVATE, NAIVE_BAYES = BASELINES = "zero_shot", "non_private", "naive_bayes"


class Measurement(Frozen):
    """One method's result on one variant, at one ε and number of shots.

    Attributes:
        epsilon: None for a baseline.
        right: Correct answers, of `rows`. `unanswered` ones count as wrong.
        crossed: Answers that would be correct on the reverse of this variant.
        decisions: Distinct prompts. Asking one again adds no evidence.
        naive_bayes: The accuracy of Gaussian naive Bayes on the made-up rows, if there are any.
        released: The instruction, or the first made-up rows.
        account: How the budget was spent.
    """

    model_config = ConfigDict(ser_json_inf_nan="strings")
    variant: str
    method: str
    epsilon: float | None = None
    shots: int = 0
    right: int
    crossed: int = 0
    rows: int
    decisions: int
    unanswered: int = 0
    naive_bayes: float | None = None
    released: tuple[str, ...] = ()
    account: str = ""

    @property
    def accuracy(self) -> Rate:
        """With its 95% interval."""
        return pooled([self])


class TaskResults(Frozen):
    """A task's figures. `skipped` says why a method could not run."""

    name: str
    labels: tuple[str, ...]
    variants: tuple[str, ...]
    private_rows: int
    test_rows: int
    delta: float
    example: str
    notes: tuple[str, ...]
    cells: list[Measurement] = []
    skipped: dict[str, str] = {}

    def find(
        self, variant: str, method: str, epsilon: float | None = None, shots: int = 0
    ) -> Measurement | None:
        """Return a cell, if the run got that far."""
        wanted = variant, method, epsilon, shots
        return next(
            (c for c in self.cells if (c.variant, c.method, c.epsilon, c.shots) == wanted), None
        )

    def settings(self, method: str | None = None) -> list[tuple[str, float | None, int]]:
        """Return each method, ε and number of shots that was tried."""
        tried = ((c.method, c.epsilon, c.shots) for c in self.cells if method in (None, c.method))
        return list(dict.fromkeys(tried))

    @property
    def methods(self) -> list[str]:
        """The private methods that have a figure."""
        return list(dict.fromkeys(c.method for c in self.cells if c.method not in BASELINES))


class Results(LabResults):
    """A whole run. `trusting` names the methods that show raw rows to the model."""

    model: str
    trusting: tuple[str, ...]
    seeded: bool = True  # as it always was up to format 2
    tasks: list[TaskResults] = []

    def scores(self) -> Iterator[Score]:
        for task in self.tasks:
            for cell in task.cells:
                blind = task.find(cell.variant, ZERO_SHOT) or cell
                epsilon = "inf" if cell.epsilon == math.inf else cell.epsilon
                setting: dict[str, Any] = {"task": task.name, "variant": cell.variant}
                setting |= {"method": cell.method, "epsilon": epsilon, "shots": cell.shots}
                yield lab_score("accuracy", cell.accuracy.value, blind.accuracy.value, **setting)
                if cell.naive_bayes is not None:
                    chance = 1 / len(task.labels)
                    yield lab_score("naive_bayes", cell.naive_bayes, chance, **setting)


def pooled(cells: Sequence[Measurement], level: float = 0.95) -> Rate:
    """Return the joint accuracy of cells on the same test rows, each of which counts once."""
    share = sum(cell.right for cell in cells) / sum(cell.rows for cell in cells)
    return wilson(share, min(sum(cell.decisions for cell in cells), cells[0].rows), level)
