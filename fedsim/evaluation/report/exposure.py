"""How many records, people and identifiers came back, of those in the updates that were attacked.

Each counts once, however many updates held it or attacks read it.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from fedsim.core.ground_truth import GroundTruth
from fedsim.evaluation.report.records_read import singled_out
from fedsim.evaluation.report.result import Evidence
from fedsim.evaluation.scoring.reconstruction import secrets_in
from fedsim.evaluation.scoring.similarity import Text

# An e-mail address, or four digits or more. Some tokenizers put space around punctuation.
_IDENTIFIER = re.compile(r"\b[\w.]{1,64} ?@ ?\w+(?: ?\. ?\w+)+|\d(?:[ ./-]{0,3}\d){3,}")


class Share(NamedTuple):
    """So many of so many."""

    back: int
    of: int


@dataclass(frozen=True)
class Exposure:
    """The counts.

    Attributes:
        nearly: Further records that came back all but whole.
        people: Those with a record or an identifier that came back, if `data.person` names them.
        declared: Whether the identifiers are those of `data.secret`, and not found by their form.
    """

    records: Share
    nearly: int
    clients: Share
    people: Share | None
    identifiers: Share
    declared: bool

    @classmethod
    def of(cls, evidence: Evidence) -> Self | None:
        """Return them, or None if the truth is not at hand or no update was attacked."""
        summary = evidence.summary
        if not (data := summary.data):
            return None
        owners: dict[GroundTruth, int] = {}
        exact, named = set[GroundTruth](), set[GroundTruth]()
        identifiers, found = set[str](), set[str]()
        for finding in (f for f in summary.findings if f.guess and f.guess.describes_batch):
            assert finding.guess
            guesses: tuple[Text, ...] = (
                *(finding.guess.sequences or ()),
                *(finding.guess.fragments or ()),
            )
            guessed = {sentence.ids for sentence in finding.guess.sequences or ()}
            owned = summary.run.private.truths(finding.round, finding.contributors)
            owners |= {truth: client for client, truth in owned}
            exact |= {truth for _, truth in owned if evidence.read and truth.ids in guessed}
            batch = [truth for _, truth in owned]
            held = secrets_in(batch, data.secrets) if data.secrets else _by_form(batch)
            # One that other records hold too, such as a year, could be guessed.
            own = set(held) - set(secrets_in(data.held_out, held))
            read = secrets_in(guesses, own) if evidence.leaked else []
            named |= {truth for truth in batch if secrets_in([truth], read)}
            identifiers, found = identifiers | own, found | set(read)
        if not owners:
            return None
        nearly = set(singled_out(summary)) - exact if evidence.leaked else set()
        exposed = exact | nearly | named

        def people(records: set[GroundTruth]) -> int:
            return len({record.person for record in records} - {None})

        everyone = people(set(owners))
        return cls(
            records=Share(len(exact), len(owners)),
            nearly=len(nearly),
            clients=Share(len({owners[r] for r in exposed}), len(set(owners.values()))),
            people=Share(people(exposed), everyone) if everyone else None,
            identifiers=Share(len(found), len(identifiers)),
            declared=bool(data.secrets),
        )


def _by_form(records: list[GroundTruth]) -> list[str]:
    return [match for record in records for match in _IDENTIFIER.findall(record.text)]
