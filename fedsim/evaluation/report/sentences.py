"""Each true sentence beside its reconstruction, with the recovered words marked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fedsim.core.escape import printable
from fedsim.core.ground_truth import GroundTruth
from fedsim.core.results import Finding, Sentence
from fedsim.core.template import Template
from fedsim.evaluation.scoring.similarity import WORD, common_subsequence, pair_up, with_copies
from fedsim.runs.folder import Run

Marked = list[tuple[str, bool]]
"""Pieces of a text, each with whether it was recovered."""
NOT_SHOWN: Marked = [("(not shown)", False)]


@dataclass(frozen=True)
class Pair:
    """A truth and its guess. One of them is empty if it had no partner."""

    owner: int | None
    truth: Marked
    guess: Marked
    exact: bool = False
    verified: bool = False
    planted: bool = False


def pairs(run: Run, finding: Finding) -> list[Pair]:
    """Return a finding's truths with their guesses, then any guesses left over."""
    guesses = (finding.guess.sequences or ()) if finding.guess else ()
    with run.reading():
        owned = run.private.truths(finding.round, finding.contributors)
        data = run.private.data()
    rows = side_by_side(owned, guesses, data.template if data else None)
    for index, (_, truth) in enumerate(owned):
        if data and truth.ids in data.planted:
            rows[index] = replace(rows[index], planted=True)
    return rows


def withheld(pair: Pair) -> Pair:
    """Hide a record's text, unless it was planted or an attack read all of it."""
    return pair if pair.exact or pair.planted or not pair.truth else replace(pair, truth=NOT_SHOWN)


def plain(pieces: Marked) -> str:
    """Return a marked text without its marks."""
    return "".join(piece for piece, _ in pieces)


def side_by_side(
    owned: Sequence[tuple[int, GroundTruth]],
    guesses: Sequence[Sentence],
    template: Template | None = None,
) -> list[Pair]:
    """Pair clients' records with guesses, as `pairs` does."""

    def own_words(record: GroundTruth | Sentence) -> Sentence:
        return Sentence(
            ids=record.ids, text=template.strip(record.text) if template else record.text
        )

    guesses = with_copies([truth for _, truth in owned], guesses)
    partner = pair_up([own_words(truth) for _, truth in owned], list(map(own_words, guesses)))
    rows = [
        _pair(owner, truth, guesses[partner[index]] if index in partner else None, template)
        for index, (owner, truth) in enumerate(owned)
    ]
    spare = (guess for index, guess in enumerate(guesses) if index not in partner.values())
    return rows + [Pair(None, [], _mark(g.text, ()), verified=g.verified) for g in spare]


def _pair(
    owner: int, truth: GroundTruth, guess: Sentence | None, template: Template | None
) -> Pair:
    if guess is None:
        return Pair(owner, _mark(truth.text, ()), [])
    exact = truth.ids == guess.ids
    if exact and not template:
        marked = [(printable(truth.text), True)]
    else:
        true, guessed = (_own_words(record.text, template) for record in (truth, guess))
        shared = common_subsequence(list(true.values()), list(guessed.values()))
        marked = _mark(guess.text, {list(guessed)[index] for _, index in shared})
    return Pair(owner, _mark(truth.text, ()), marked, exact=exact, verified=guess.verified)


def _own_words(text: str, template: Template | None) -> dict[int, str]:
    """Return a text's words by their place, without the template's, which anyone knows."""
    parts = template.parts(text) if template else (slice(0, len(text)),)
    return {
        index: word[0].casefold()
        for index, word in enumerate(WORD.finditer(text))
        if any(part.start <= word.start() < part.stop for part in parts)
    }


def _mark(text: str, recovered: Collection[int]) -> Marked:
    """Split text so that each run of recovered words is one piece."""
    pieces: Marked = []
    end = 0
    for index, word in enumerate(WORD.finditer(text)):
        if index not in recovered:
            continue
        if index - 1 in recovered:
            pieces[-1] = (pieces[-1][0] + text[end : word.end()], True)
        else:
            pieces += [(text[end : word.start()], False), (word[0], True)]
        end = word.end()
    return [(printable(piece), hit) for piece, hit in [*pieces, (text[end:], False)] if piece]
