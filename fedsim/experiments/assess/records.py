"""The records that guesses are compared with: those held out, and the membership candidates."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from fedsim.core.ground_truth import Candidate, GroundTruth
from fedsim.data.records import Record
from fedsim.evaluation.scoring.roc import Roc
from fedsim.experiments.assess.own_file import OwnFile
from fedsim.experiments.assess.recording import Recording, Turn
from fedsim.models.model import Example, Model
from fedsim.runs.private_files import DataSummary

T = TypeVar("T")
_MOST_HELD_OUT, _MOST_SPARE = 512, 2048
_MOST_MEMBERS, _FEWEST = 64, 8
_MOST_TESTED = 4  # updates, for membership
_WORK = 1e12  # parameters times tokens: under a minute of forward passes on two cores
_LENGTH_SLACK = 0.2


@dataclass(frozen=True)
class Texts:
    """Writes records as the attacks' guesses are written, or by the tokenizer if none can run."""

    tokenizer: Any
    model: Model | None
    people: dict[tuple[int, ...], int] = field(default_factory=dict)
    """A number for each record's person, by its tokens."""

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokenize a record."""
        return self.model.encode(text) if self.model else tuple(self.tokenizer.encode(text))

    def decode(self, ids: tuple[int, ...]) -> str:
        """Return a record's text."""
        if self.model:
            return self.model.decode(ids)
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def truths(self, examples: Iterable[Example]) -> tuple[GroundTruth, ...]:
        """Return records with their text."""
        return tuple(
            GroundTruth(
                ids=e.ids, text=self.decode(e.ids), label=e.label, person=self.people.get(e.ids)
            )
            for e in examples
        )


@dataclass(frozen=True)
class Records:
    """What is chosen from a recording.

    Attributes:
        unseen: Records that the app never trained on.
        tested: The round and client of each update that the members come from.
        against_unseen: Whether the non-members are unseen records, and not other updates'.
        people: A number for each record's person, by its tokens, if the user's file tells.
    """

    summary: DataSummary
    unseen: list[Example]
    tested: list[tuple[int, int]]
    against_unseen: bool
    people: dict[tuple[int, ...], int]

    @classmethod
    def of(
        cls, recording: Recording, texts: Texts, kept: dict[int, list[int]], file: Sequence[Record]
    ) -> Self:
        """`kept` has the clients whose updates are stored, by round. `file` is the user's own."""
        trained = {e.ids: e for turn in recording.turns for e in turn.examples}
        written = {ids: texts.decode(ids) for ids in trained} if file else {}
        own = OwnFile.of(file, written, lambda text: texts.decode(texts.encode(text)))
        unseen: list[Example] = []
        if model := texts.model:
            found = _evaluated(recording, model)
            if not found or (recording.trained[0].target == "class" and found[0].label is None):
                found = _unused_rows(own, model, trained) or found
            usable = {e.ids: e for e in found if len(e.ids) >= model.min_length}
            new = [example for ids, example in usable.items() if ids not in trained]
            unseen = _sample(new, min(_MOST_HELD_OUT, _affordable(new, model)))
        tested, pairs, against_unseen = _membership_test(recording, kept, unseen, texts.model)
        candidates = [
            Candidate(**vars(e), text=texts.decode(e.ids), member=member, client=owner)
            for client, *pair in pairs
            for e, member, owner in zip(pair, (True, False), (client, None), strict=True)
        ]
        by_client = [set[tuple[int, ...]]() for _ in range(recording.clients)]
        for turns in recording.rounds:
            for client, turn in turns.items():
                by_client[client].update(ids for ids, *_ in turn.records)
        note = f"{len(own.rows):,} of the records that were trained on are in --data."
        summary = DataSummary(
            records=tuple(map(len, by_client)),
            too_short=0,
            cut=0,
            held_out=texts.truths(unseen),
            spare=texts.truths(_sample(list(trained.values()), _MOST_SPARE)),
            candidates=tuple(_sample(candidates, len(candidates))),
            notes=(note,) if file else (),
            blind_auc=_blind_auc(pairs),
            template_tokens=texts.encode(""),
            secrets=tuple(sorted({row.secret for row in own.rows.values()} - {""})),
        )
        names = {ids: row.person for ids, row in own.rows.items() if row.person}
        numbers = {name: number for number, name in enumerate(sorted(set(names.values())))}
        people = {ids: numbers[name] for ids, name in names.items()}
        return cls(summary, unseen, tested, against_unseen, people)


def _evaluated(recording: Recording, model: Model) -> list[Example]:
    kind = model.network.config.model_type
    events = (event for event in recording.events["evaluated"] if event["model_type"] == kind)
    return [Example(tuple(ids), *rest) for event in events for ids, *rest in event["records"]]


def _unused_rows(own: OwnFile, model: Model, trained: Iterable[tuple[int, ...]]) -> list[Example]:
    """Tokenize the rows that were not trained on, unless the app writes its records otherwise.

    A template around the members alone would pass for membership.
    """
    longest = max(map(len, trained), default=model.max_length)

    def tokens(row: Record) -> tuple[int, ...]:
        return model.cut(model.encode(row.text), longest)

    if 2 * sum(tokens(row) == ids for ids, row in own.rows.items()) < len(own.rows):
        return []
    config = model.network.config
    classes = {str(row): row for row in range(config.num_labels)} | (config.label2id or {})
    rows = _sample(own.unused, _MOST_SPARE)
    return [Example(tokens(row), classes.get(row.label or "")) for row in rows]


def _membership_test(
    recording: Recording, kept: dict[int, list[int]], unseen: list[Example], model: Model | None
) -> tuple[list[tuple[int, int]], list[tuple[int, Example, Example]], bool]:
    """Test the first kept round against unseen records, or if those are too few, other updates'."""
    if not (kept and model):
        return [], [], False
    number, clients = next(iter(kept.items()))
    options = []
    for against_unseen in (True, False):
        most = _MOST_TESTED if against_unseen else min(_MOST_TESTED, len(recording.trained) // 2)
        tested = {client: recording.rounds[number - 1][client] for client in clients[:most]}
        keys = {turn.key for turn in tested.values()}
        others = [e for turn in recording.trained if turn.key not in keys for e in turn.examples]
        pairs = _matched_pairs(tested, unseen if against_unseen else _sample(others, _MOST_SPARE))
        # A backward pass costs twice a forward one.
        pairs = pairs[: max(_FEWEST, _affordable([member for _, member, _ in pairs], model) // 4)]
        options.append(([(number, client) for client in tested if pairs], pairs, against_unseen))
    return max(
        options,
        key=lambda o: (min(len(o[1]), _FEWEST), -_blind_auc(o[1]), min(len(o[1]), 2 * _FEWEST)),
    )


def _blind_auc(pairs: list[tuple[int, Example, Example]]) -> float:
    """Return how well their tokens alone tell members from non-members, if that is beyond chance.

    An attack must beat this, or an evaluation set of another kind would pass for a leak.
    """
    if len(pairs) < 2:
        return 0.5
    bags = [set(member.ids) for _, member, _ in pairs] + [set(other.ids) for *_, other in pairs]
    overlaps = np.array([[len(a & b) / len(a | b) for b in bags] for a in bags])
    np.fill_diagonal(overlaps, np.nan)
    with_members, with_others = (np.nanmean(half, axis=1) for half in np.hsplit(overlaps, 2))
    auc = Roc.of(*np.split(with_members - with_others, 2)).auc()
    return auc.high if auc.low > 0.5 else 0.5


def _matched_pairs(
    turns: dict[int, Turn], others: Sequence[Example]
) -> list[tuple[int, Example, Example]]:
    """Return members by lot, each with its client and a non-member of its class and length.

    Nobody drew lots for what the app trained on. Matching keeps at least those two from passing for
    membership.
    """
    members = {e.ids: (client, e) for client, turn in turns.items() for e in turn.examples}
    spare = list({e.ids: e for e in others if e.ids not in members}.values())
    pairs: list[tuple[int, Example, Example]] = []
    for client, member in _sample(list(members.values()), _MOST_SPARE):
        size = len(member.ids)
        alike = [e for e in spare if member.label is None or e.label == member.label]
        twin = min(alike, key=lambda e: abs(len(e.ids) - size), default=None)
        if twin and abs(len(twin.ids) - size) <= 2 + _LENGTH_SLACK * size:
            spare.remove(twin)
            pairs.append((client, member, replace(twin, label=member.label)))
        if len(pairs) == _MOST_MEMBERS:
            break
    return pairs


def _affordable(examples: Sequence[Example], model: Model) -> int:
    """Return how many such records the model can read in about a minute."""
    mean = sum(len(example.ids) for example in examples) / max(len(examples), 1)
    return max(_FEWEST, int(_WORK / model.network.num_parameters() / max(mean, 1)))


def _sample(items: list[T], most: int) -> list[T]:
    return random.Random(0).sample(items, min(most, len(items)))
