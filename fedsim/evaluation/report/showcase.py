"""What a run's card shows at a glance: one sentence, and the update that held it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedsim.core.results import Finding, Target
from fedsim.evaluation.report.sentences import NOT_SHOWN, Pair, plain
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.update_picture import UpdatePicture, draw_kept_update


@dataclass(frozen=True)
class Showcase:
    """The user's own sentence if there is one, and else the first that was read."""

    pair: Pair
    target: Target
    picture: UpdatePicture | None

    @classmethod
    def of(cls, summary: Summary, batches: Sequence[tuple[Finding, list[Pair]]]) -> Self | None:
        """Choose among the rows of a report."""
        rows = [(f, pair) for f, pairs in batches if not f.masked for pair in pairs]
        if not rows:
            return None
        finding, pair = max(
            rows, key=lambda row: (row[1].planted, row[1].exact, bool(row[1].guess))
        )
        text = plain(pair.guess if pair.truth in ([], NOT_SHOWN) else pair.truth)
        with summary.run.reading():
            picture = draw_kept_update(
                summary.run, finding.round, finding.target, rows=6, typical=2, text=text
            )
        return cls(pair, finding.target, picture)
