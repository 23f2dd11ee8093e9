"""Whether whole records came back. One is a leak, however large its batch.

A record has surely come back if the update verifies it, or if a guess is far closer to it than any
other record is. The others show how close a guess could get without the update, so what they have
in common, such as a system prompt or a form's wording, counts for nothing.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fedsim.core.ground_truth import GroundTruth
from fedsim.core.results import Finding
from fedsim.core.template import Template
from fedsim.evaluation.report.significance import sure_on_any_upload
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.scoring.scorer import metric_for
from fedsim.evaluation.scoring.similarity import overlap, phrases, words
from fedsim.runs.private_files import DataSummary

_CLOSER = 4  # allows a wrong word in ten where records are unlike, and none where they share a form
_FEWEST_WORDS = 5  # a language model may hit on a shorter sentence by itself


@dataclass(frozen=True)
class RecordsRead:
    """The records that came back word for word. Without `private/`, only their share is known."""

    share: float
    count: int | None = None
    total: int = 0


def read_exactly(summary: Summary) -> RecordsRead | None:
    """Return the strongest attack's tally, if it is beyond chance or the update confirms one."""
    sure = sure_on_any_upload(summary, metric := metric_for("whole_records"))
    if summary.data is None:  # without private/, only the scores say which sentences matched
        exact = sure or summary.overall(metric)
        matched = exact and (sure or (exact.value > 0 and count_verified(summary)))
        return RecordsRead(exact.value) if exact and matched else None

    read, total, confirmed = Counter[tuple[str, bool]](), Counter[tuple[str, bool]](), False
    for finding in summary.findings:
        if finding.guess and (sentences := finding.guess.sequences) is not None:
            truths = summary.batch(finding)
            batch = Counter(t.ids for t in truths if any(_parts(t.text, summary.data.template)))
            attack = finding.attack, finding.masked
            read[attack] += sum(batch[ids] for ids in {sentence.ids for sentence in sentences})
            total[attack] += batch.total()
            confirmed |= any(sentence.verified and sentence.ids in batch for sentence in sentences)
    if not ((confirmed or sure) and read.total()):
        return None
    ((best, count),) = read.most_common(1)
    return RecordsRead(count / total[best], count, total[best])


def read_nearly(summary: Summary) -> bool:
    """Whether some record, or under a template its prompt or response, came back all but whole."""
    return any(singled_out(summary))


def singled_out(summary: Summary) -> Iterator[GroundTruth]:
    """Yield each record that came back whole or nearly so, once for every time that it did."""
    if data := summary.data:
        for finding in summary.findings:
            yield from _singled_out(summary, data, finding)


def count_verified(summary: Summary) -> int:
    """Count the different sentences that the updates verify."""
    guesses = ((f, f.guess.sequences or ()) for f in summary.findings if f.guess)
    return len({(f.target, s.ids) for f, sentences in guesses for s in sentences if s.verified})


def _singled_out(summary: Summary, data: DataSummary, finding: Finding) -> Iterator[GroundTruth]:
    """Yield each record that a guess is near, if no other record could explain that."""
    if not (sentences := finding.guess and finding.guess.sequences):
        return
    batch = summary.batch(finding)
    guesses = [phrases(part) for guess in sentences for part in _parts(guess.text, data.template)]
    for truth in batch:
        others = [*data.held_out, *(r for r in (*batch, *data.spare) if r.ids != truth.ids)]
        for text in (
            t for t in _parts(truth.text, data.template) if len(words(t)) >= _FEWEST_WORDS
        ):
            true = phrases(text)
            miss = min(1 - overlap(true, guess) for guess in guesses)
            # An attack that was given the wording is near without reading anything.
            if _CLOSER * miss < 1 and not (finding.granted and miss):
                texts = (part for other in others for part in _parts(other.text, data.template))
                if all(_CLOSER * miss < 1 - overlap(true, phrases(t)) for t in texts):
                    yield truth


def _parts(text: str, template: Template | None) -> list[str]:
    """Return a record, or its prompt and response without the template, which anyone knows."""
    return [text[part] for part in template.parts(text)] if template else [text]
