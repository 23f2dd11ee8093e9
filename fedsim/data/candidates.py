"""Drawing the members and non-members that membership attacks must tell apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from fedsim.core.config.schema import Config
from fedsim.core.errors import InputError
from fedsim.core.seeds import derive_seed
from fedsim.data.partition import Person, sparable
from fedsim.models.model import Example

_USUAL = 500  # records that are members
_FOR_A_PERSON = 8  # records; more would cost time and add little


@dataclass(frozen=True)
class Draw:
    """The candidates.

    Attributes:
        members: Whether each is a member, by its index. The order says nothing about that.
        absent: The first record of each person who must not be trained on.
        count: How many people are members.
        duplicates: How many records could not be drawn, as another repeats or continues them.
    """

    members: dict[int, bool] = field(default_factory=dict)
    absent: set[int] = field(default_factory=set)
    count: int = 0
    duplicates: int = 0


def draw_candidates(
    config: Config,
    examples: Sequence[Example],
    people: Sequence[Person],
    owners: Sequence[str | None],
) -> Draw:
    """Pick people first, and only then toss which are members, so both kinds are alike.

    Args:
        config: The run's settings.
        examples: Every record, including those held out and planted.
        people: In random order, those whose records clients could get.
        owners: Each record's client, if the data names one.
    """
    ordered = sorted(example.ids for example in examples)
    # Training on a copy, or on a longer record that starts alike, would make it a member in effect.
    repeated = {ids for ids, after in pairwise(ordered) if after[: len(ids)] == ids}
    unique = {index for person in people for index in person if examples[index].ids not in repeated}
    eligible = list(sparable([p for p in people if unique.intersection(p)], people, owners))
    tested = [[index for index in person if index in unique][:_FOR_A_PERSON] for person in eligible]

    usual = _USUAL * len(tested) // max(sum(map(len, tested)), 1)
    count = config.data.candidates or max(2, min(usual, len(eligible) // 3))
    if 2 * count > len(eligible):
        what = "people with a record" if config.data.person else "records"
        raise InputError(
            f"data.candidates: {count} members and as many non-members need {2 * count} {what} "
            f"that no other repeats, but there are {len(eligible)}. Lower it, or give more data."
        )
    toss = np.random.default_rng(derive_seed(config.seed, "members")).permutation(2 * count) < count
    drawn = list(zip(eligible, tested, toss.tolist(), strict=False))
    left_out = (person for person, _, member in drawn if config.data.withhold_members or not member)
    return Draw(
        members={index: member for _, indices, member in drawn for index in indices},
        absent={person[0] for person in left_out},
        count=count,
        duplicates=sum(map(len, people)) - len(unique),
    )
