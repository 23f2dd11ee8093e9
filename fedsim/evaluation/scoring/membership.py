"""Joining membership evidence with who really had each candidate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.core.privacy import Unit
from fedsim.core.results import Finding, Target
from fedsim.evaluation.scoring.base import FinishedRound, Metric, Scorer
from fedsim.evaluation.scoring.roc import LOW_FPR, Floats, Roc
from fedsim.runs.folder import Score
from fedsim.runs.private_files import DataSummary, PrivateFiles

AUC = Metric(
    "auc",
    "AUC",
    "headline",
    "Membership (AUC)",
    cumulative=True,
    meaning="The chance that a used record looks more used than an unused one. Guessing gives 0.5.",
)
TPR = Metric(
    "tpr_at_1pct_fpr",
    "TPR at 1% FPR",
    cumulative=True,
    meaning="The share of used records found while accusing 1% of the unused ones.",
)
_Mask: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True)
class Tally:
    """What an attack believes of each candidate after a round.

    Attributes:
        finding: Its latest attempt.
        evidence: The sum over all updates so far, or the latest model's scores.
        trained: Marks the candidates that went into those updates, or into that model.
    """

    finding: Finding
    evidence: Floats
    trained: _Mask


class MembershipScorer(Scorer):
    """Scores each client's upload, and as `"sum"`, each attack's evidence so far.

    Without differential privacy, a member that the attacked training never touched is left out.
    With it, all count: hiding who was sampled is part of the guarantee, so ε bounds only that.

    Attributes:
        candidates: The records tested.
        others: Marks the non-members.
        control: Whether the members were withheld too.
        unit: What is a member or not.
        counts_all: Whether every member counts.
        tallies: The evidence so far, by the name of its scores. Masked uploads are left out.
    """

    metrics = (AUC, TPR)

    def __init__(self, private: PrivateFiles, data: DataSummary | None) -> None:
        super().__init__(private, data)
        self.candidates = data.candidates if data else ()
        self.others = np.array([not c.member for c in self.candidates], dtype=bool)
        self.counts_all = self.control = all(c.client is None for c in self.candidates)
        self.tallies: dict[str, Tally] = {}
        self._place = {candidate.ids: index for index, candidate in enumerate(self.candidates)}
        self._in_model = np.zeros_like(self.others)
        people = [-1 - n if c.person is None else c.person for n, c in enumerate(self.candidates)]
        self._person = np.unique(np.array(people, dtype=int), return_inverse=True)[1]
        self.unit: Unit = "person" if max(people, default=-1) >= 0 else "record"

    def score(self, finished: FinishedRound) -> Iterator[Score]:
        if not self.candidates:
            return
        self.add(finished)
        number = finished.log.round
        for finding in (f for f in finished.findings if f.evidence and f.target != "sum"):
            members = self._trained(finished, finding.contributors)
            if self.counts_all:
                members = np.array([c.client in finding.contributors for c in self.candidates])
            for name, evidence in finding.evidence.items():
                yield from self._scores(self._roc(evidence, members), number, name, finding.target)
        for name, tally in self.tallies.items():
            if tally.finding.round == number:
                yield from self._scores(self.roc(tally), number, name, "sum")

    def add(self, finished: FinishedRound) -> None:
        """Pool a round's evidence with that of the earlier ones."""
        log = finished.log
        if log.guarantee or any(entry.guarantee for entry in finished.entries.values()):
            self.counts_all = True
        if not log.aborted:
            self._in_model = self._in_model | self._trained(finished, log.contributors)
        for finding in (f for f in finished.findings if f.evidence and not f.masked):
            heard = self._trained(finished, finding.contributors)
            for name, scores in finding.evidence.items():
                evidence, trained = np.array(scores), self._in_model if finding.on_model else heard
                if (earlier := self.tallies.get(name)) and not finding.on_model:
                    evidence, trained = evidence + earlier.evidence, trained | earlier.trained
                self.tallies[name] = Tally(finding, evidence, trained)

    def roc(self, tally: Tally) -> Roc | None:
        """Return the curve of pooled evidence, or None if there is no member to find."""
        return self._roc(tally.evidence, ~self.others if self.counts_all else tally.trained)

    def roc_by_lot(self, tally: Tally) -> Roc | None:
        """Return the curve with every member, trained on or not, which is the one that ε bounds."""
        return self._roc(tally.evidence, ~self.others)

    def _roc(self, evidence: ArrayLike, members: _Mask) -> Roc | None:
        """A person scores the mean of their records, and is a member if any of those is."""
        scores = np.bincount(self._person, np.asarray(evidence)) / np.bincount(self._person)
        inside, outside = (np.bincount(self._person, marks) > 0 for marks in (members, self.others))
        return Roc.of(scores[inside], scores[outside]) if members.any() else None

    def _trained(self, finished: FinishedRound, clients: Iterable[int]) -> _Mask:
        marks = np.zeros_like(self.others)
        marks[[self._place[r.ids] for r in finished.truths(clients) if r.ids in self._place]] = True
        return marks

    def _scores(self, roc: Roc | None, number: int, attack: str, target: Target) -> Iterator[Score]:
        # Where members are chosen by lot, a guess that ignores the training has these baselines.
        blind = self._data.blind_auc if self._data else 0.5
        rates = ((AUC, roc.auc(), blind), (TPR, roc.tpr_at(), LOW_FPR)) if roc else ()
        for metric, rate, chance in rates:
            if rate:
                yield metric.score(number, rate.value, chance, attack=attack, target=target)
