"""What a scorer is given, and how it declares its metrics.

Verdicts, tables, charts and sweeps know no metric by name. They follow these declarations.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from fedsim.core.client_log import LogEntry
from fedsim.core.config.schema import Task
from fedsim.core.ground_truth import GroundTruth
from fedsim.core.results import Finding, Target
from fedsim.runs.folder import Score
from fedsim.runs.private_files import DataSummary, PrivateFiles
from fedsim.runs.server_files import RoundLog

Role: TypeAlias = Task | Literal["whole_records", "privacy_spent"]
"""A task's held-out figure, the share of records read word for word, or the ε so far."""


@dataclass(frozen=True)
class Metric:
    """One kind of score.

    Attributes:
        name: Its key in `scores.jsonl`.
        label: Its heading in a table.
        shown: A `headline` gets a column, a chart, and a place in comparisons. A `column` gets
            only that, and a `detail` stays in `scores.jsonl` and a sweep's CSV.
        title: Its heading on a chart, if that is not `label`.
        reveals: For the verdict, what the server did if this beats its baseline. The first
            declared metric that does gives the headline.
        over: What a batch's score is a mean over, which sets the width of its interval.
        cumulative: Whether a round's value covers all rounds so far, so that a run's is its last.
        judged: Whether a score above its baseline is a sign of a leak.
        higher_is_better: For whoever the metric serves: the attacker, or for utility the clients.
        limits: The least and the greatest value that it can have.
        meaning: What it measures, for a reader who has not met it.
        role: What a report asks for it by, if anything.
        of_model: Whether it is a further figure of the trained model, which cards and sweeps show.
        outcome: For the verdict, a sentence about the last model's figure, which stands in `{}`.
        harmful_growth: Training made the model worse if its figure grew by more than this factor.
    """

    name: str
    label: str
    shown: Literal["headline", "column", "detail"] = "column"
    title: str = ""
    reveals: str = ""
    over: Literal["records", "tokens", "secrets"] = "records"
    cumulative: bool = False
    judged: bool = True
    higher_is_better: bool = True
    limits: tuple[float, float] = (0, 1)
    meaning: str = ""
    role: Role | None = None
    of_model: bool = False
    outcome: str = ""
    harmful_growth: float | None = None

    def score(
        self,
        server_round: int,
        value: float,
        baseline: float | None,
        *,
        attack: str | None = None,
        target: Target = "sum",
    ) -> Score:
        """Return one figure of this kind."""
        return Score(
            round=server_round,
            attack=attack,
            target=target,
            metric=self.name,
            value=value,
            baseline=baseline,
        )


@dataclass(frozen=True)
class FinishedRound:
    """Both sides of one round.

    Attributes:
        log: What the server noted.
        findings: What its attacks guessed.
        entries: Each client's latest log entry up to this round, if it has one.
    """

    log: RoundLog
    findings: Sequence[Finding]
    entries: Mapping[int, LogEntry]

    def truths(self, clients: Iterable[int]) -> list[GroundTruth]:
        """Return what these clients trained on in this round."""
        entries = (self.entries.get(client) for client in clients)
        return [r for e in entries if e and e.round == self.log.round for r in e.records]


class Scorer(ABC):
    """Is shown a run's rounds in order, and keeps whatever it needs of the earlier ones."""

    metrics: ClassVar[tuple[Metric, ...]]
    """All that it yields."""

    def __init__(self, private: PrivateFiles, data: DataSummary | None) -> None:
        """`data` is None if the truth is on other machines."""
        self._private, self._data = private, data

    @abstractmethod
    def score(self, finished: FinishedRound) -> Iterator[Score]:
        """Yield a round's scores."""
