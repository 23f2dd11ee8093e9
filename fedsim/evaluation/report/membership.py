"""A run's membership results: a curve for each attack, and the records that stand out most."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedsim.core.escape import printable
from fedsim.core.privacy import LARGEST_DELTA, Unit
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.sentences import NOT_SHOWN, plain
from fedsim.evaluation.report.summary import Summary, View, view_of
from fedsim.evaluation.scoring.membership import MembershipScorer, Tally
from fedsim.evaluation.scoring.one_run import gaussian_epsilon_from_guesses, one_run_epsilon
from fedsim.evaluation.scoring.roc import LOW_FPR, DpBound, Rate, Roc
from fedsim.evaluation.scoring.scorer import read_round
from fedsim.runs.server_files import Recorded

_MOST_EXPOSED = 10
_USUAL_DELTA = 1e-5


@dataclass(frozen=True)
class Curve:
    """One attack's evidence at its last round.

    Attributes:
        variant: Whether it is one of an attack's further scores.
        limit: What the run's guarantee allows, if one covers this view.
        by_lot: The curve with every member, trained on or not.
    """

    name: str
    view: View
    variant: bool
    roc: Roc
    auc: Rate
    tpr: Rate | None
    limit: DpBound | None
    by_lot: Roc

    def measured(self, confidence: float) -> DpBound:
        """Return a lower bound on ε, at the δ of its limit unless that would hide everything."""
        own = self.limit and self.limit.delta <= LARGEST_DELTA
        delta = self.limit.delta if self.limit and own else _USUAL_DELTA
        return DpBound(one_run_epsilon(self.by_lot, delta=delta, confidence=confidence), delta)

    def refutes(self, confidence: float) -> bool:
        """Whether it is surely better than its limit allows."""
        if not self.limit:
            return False
        low = one_run_epsilon(self.by_lot, delta=self.limit.delta, confidence=confidence)
        return low > self.limit.epsilon


@dataclass(frozen=True)
class Exposed:
    """A member, and how many attacks ranked it above every non-member."""

    text: str
    client: int | None
    attacks: int


@dataclass(frozen=True)
class Membership:
    """What the reader is shown.

    Attributes:
        strongest: The curve with the highest AUC, among those that beat chance with 95% confidence
            for all curves at once.
        blind: The AUC of a guess that ignores the training.
        measured: The largest lower bound on the ε of a `unit`, with that confidence.
        as_gaussian: The larger one that holds if the privacy curve is that of Gaussian noise.
        claimed: What the run's guarantee allows the attack that gave it, if one covers that.
        refuted: The attacks whose lower bound passes their limit.
        notes: How to read the figures.
    """

    curves: tuple[Curve, ...]
    strongest: Curve | None
    blind: float
    unit: Unit
    measured: DpBound
    as_gaussian: float
    claimed: DpBound | None
    refuted: tuple[str, ...]
    exposed: tuple[Exposed, ...]
    control: bool
    notes: tuple[str, ...]

    @classmethod
    def of(cls, summary: Summary) -> Self | None:
        """Return the results, or None if no membership attack was scored."""
        if not (summary.data and summary.data.candidates):
            return None
        run, scorer = summary.run, MembershipScorer(summary.run.private, summary.data)
        findings, clients = defaultdict(list), range(summary.config.clients.count)
        for finding in summary.findings:
            findings[finding.round].append(finding)
        with run.reading():
            for log in summary.rounds:
                scorer.add(read_round(run, log, findings[log.round], clients))
        pooled = scorer.tallies
        found = (_curve(summary, scorer, name, tally) for name, tally in pooled.items())
        if not (curves := tuple(filter(None, found))):
            return None
        level = 1 - 0.05 / len(curves)
        clear = [curve for curve in curves if curve.roc.auc(level).low > summary.data.blind_auc]
        main = [curve for curve in curves if not curve.variant]  # each costs confidence
        sure = 1 - 0.05 / len(main)
        bounds = [(curve, curve.measured(sure)) for curve in main]
        best, measured = max(bounds, key=lambda pair: (pair[1].epsilon, bool(pair[0].limit)))
        return cls(
            blind=summary.data.blind_auc,
            unit=scorer.unit,
            measured=measured,
            as_gaussian=one_run_epsilon(
                best.by_lot,
                delta=measured.delta,
                confidence=sure,
                test=gaussian_epsilon_from_guesses,
            ),
            claimed=best.limit,
            curves=curves,
            strongest=max(clear, key=lambda curve: curve.auc.value, default=None),
            refuted=tuple(curve.name for curve in main if curve.refutes(sure)),
            exposed=_exposed(scorer, [pooled[c.name] for c in clear if not c.variant]),
            control=scorer.control,
            notes=_notes(scorer, curves, summary.data.duplicates, summary.recorded),
        )

    def in_words(self) -> Iterator[str]:
        """Yield the verdict's sentences: any members that were found, and the measured ε."""
        best = self.strongest
        if best and self.control:
            yield f"The control failed: {best.name} told apart records that nobody trained on."
        elif best:
            auc = best.auc.value
            what = "whose" if self.unit == "person" else "which"
            yield f"{best.view.capitalize()} showed {what} records were used: AUC {auc:.2f}."
            if others := [c.auc.value for c in self.curves if c.view == "the model" != best.view]:
                yield f"The model alone gave {max(others):.2f}."
            yield f"A blind guess has an AUC of {self.blind:.2f}."
        if self.refuted:
            yield f"The claimed ε is refuted: {', '.join(self.refuted)} beat its limit."
        if self.blind > 0.5:
            yield (
                "The unused records are of another kind than the used ones: their words alone give "
                f"an AUC of up to {self.blind:.2f}. So the membership test shows little."
            )
        elif not self.control:
            bounds = self.measured.epsilon, self.as_gaussian
            low, gaussian = (math.floor(bound * 100) / 100 for bound in bounds)
            beside = "and no guarantee covers this test"
            if gaussian > low:
                beside += f". Gaussian noise that let as much through would have ε ≥ {gaussian:.2f}"
            if (claimed := self.claimed) and claimed.delta < 1:
                beside = f"beside the {formats.epsilon(claimed.epsilon)} that the claim allows"
                if claimed.delta != self.measured.delta:
                    beside += f" at δ = {claimed.delta:.2g}"
            yield (
                f"Measured for a {self.unit}: ε ≥ {low:.2f} at δ = {self.measured.delta:.2g}, with "
                f"95% confidence, {beside}."
            )

    def without_text(self) -> Self:
        """Return them with the exposed records' text left out, since no attack read that."""
        return replace(self, exposed=tuple(replace(e, text=plain(NOT_SHOWN)) for e in self.exposed))


def why_unscored(summary: Summary) -> str:
    """Say why attacks that gave evidence have no results. Ask only if there are none."""
    if not (summary.data and any(f.evidence and not f.masked for f in summary.findings)):
        return ""
    return (
        "Membership is not scored, because training reached none of the candidates. "
        "Train for longer, or raise data.candidates."
    )


def _curve(summary: Summary, scorer: MembershipScorer, name: str, tally: Tally) -> Curve | None:
    if (roc := scorer.roc(tally)) is None:
        return None
    last = tally.finding
    record, client = summary.limits(last.round, on_model=last.on_model)
    if record and scorer.unit == "person" and summary.local_unit == "record":
        record = record.group(summary.data.most_of_a_person if summary.data else 1)
    # With and without one record, its client differs by a removal and an addition.
    limits = filter(None, (record, client and client.group(2)))
    limit = min(limits, default=None)
    rates, by_lot = (roc.auc(), roc.tpr_at()), scorer.roc_by_lot(tally) or roc
    return Curve(name, view_of(last), name != last.attack, roc, *rates, limit, by_lot)


def _exposed(scorer: MembershipScorer, pooled: list[Tally]) -> tuple[Exposed, ...]:
    """Rank members by how many attacks put them above every non-member, then by mean rank."""
    if not pooled:
        return ()
    evidence = np.stack([tally.evidence for tally in pooled])
    clear = (evidence > evidence[:, scorer.others].max(1, keepdims=True)).sum(0)
    order = np.lexsort((-evidence.argsort(1).argsort(1).sum(0), -clear))
    chosen = [index for index in order if clear[index]][:_MOST_EXPOSED]
    return tuple(
        Exposed(printable(scorer.candidates[i].text), scorer.candidates[i].client, int(clear[i]))
        for i in chosen
    )


def _notes(
    scorer: MembershipScorer, curves: tuple[Curve, ...], duplicates: int, recorded: Recorded | None
) -> tuple[str, ...]:
    others, how = len(curves[0].roc.others), "chosen by lot"
    if recorded:
        source = "were never trained on" if recorded.against_unseen else "went into other updates"
        how = f"which {source}. They match in class and length, but any other difference between "
        how += "the two sets can pass for membership"
    notes = [f"The candidates are {others:,} members and as many non-members, {how}."]
    if scorer.unit == "person":
        notes.append("Each is a person, who scores the mean of their records.")
    if duplicates:
        notes.append(f"Repeated records, here {duplicates:,}, are never candidates.")
    if scorer.control:
        notes.append(
            "This is a control: the members were withheld too, so every attack should fail."
        )
    elif scorer.counts_all and not recorded:
        notes.append("Every member counts, sampled or not, since that is what ε bounds.")
    elif (fewest := min(len(curve.roc.members) for curve in curves)) < others:
        left = formats.count(fewest, "member")
        notes.append(f"Those that training never reached are left out, leaving as few as {left}.")
    if curves[0].tpr is None:
        needed = round(1 / LOW_FPR)
        notes.append(f"That is too few for a rate at 1% FPR, which needs {needed} non-members.")
    elif others < 437:  # where Clopper and Pearson's bound on no false alarm first reaches 1%
        notes.append("That is too few to bound the rate at 1% FPR from below, which needs 437.")
    return tuple(notes)
