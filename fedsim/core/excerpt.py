"""The little of an upload that its pictures need: a few kilobytes, where it has megabytes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedsim.core.frozen import Frozen
from fedsim.core.results import Target

MOST_UPLOADS = 24
"""Of a round. Nobody steps through a cohort of hundreds."""
SHADES = 9
_COLUMNS = 32


class PictureRow(Frozen):
    """One token's row in the embedding's update.

    Attributes:
        token: Its id.
        length: How far the whole row moved, as its L2 norm.
        shades: The size of its first entries, from 0 to `SHADES`.
        typical: Whether it is a row of median length, shown for comparison.
    """

    token: int
    length: float
    shades: list[int]
    typical: bool


class UpdatePicture(Frozen):
    """Some tokens' rows, then a few typical ones.

    Attributes:
        rows: Those rows.
        shape: The whole embedding's rows and columns.
    """

    rows: list[PictureRow]
    shape: tuple[int, ...]


class Candidate(Frozen):
    """A token that was tried after a prefix, its span distance, and whether the attack kept it."""

    token: int
    distance: float
    kept: bool


class TestedSentence(Frozen):
    """A sentence that was found, with the candidates for each position that a layer read."""

    ids: tuple[int, ...]
    candidates: list[list[Candidate]]


class SpanTests(Frozen):
    """The span check's two tests, around a few sentences.

    Attributes:
        rank: The dimensions of the first block's span.
        width: Those of the whole space.
        by_position: Whether its input depends on the position. Rotary positions come later.
        tokens: The sentences' tokens, then a few that no sentence has.
        distances: Each one's span distance at each position.
        sentences: The tests in the second block.
    """

    rank: int
    width: int
    by_position: bool
    tokens: list[int]
    distances: list[list[float]]
    sentences: list[TestedSentence]


class Excerpt(Frozen):
    """It has no `picture` if the embedding is frozen, and no `spans` if the update shows none."""

    target: Target
    picture: UpdatePicture | None
    spans: SpanTests | None


def draw_update(
    embedding: NDArray[np.float32], *, rows: int = 16, typical: int = 3, tokens: Sequence[int] = ()
) -> UpdatePicture:
    """Picture the first `rows` of `tokens`, or else of the rows that moved most."""
    lengths = np.linalg.norm(embedding, axis=1)
    ranking = np.argsort(-lengths, kind="stable").tolist()
    chosen = list(dict.fromkeys(tokens or ranking))[:rows]
    tokens = chosen + [t for t in ranking[len(ranking) // 2 :] if t not in chosen][:typical]
    sizes = np.abs(embedding[tokens, :_COLUMNS])
    darkest = float(np.quantile(sizes, 0.95))  # so that one large entry does not pale the others
    shades = np.rint(SHADES * np.minimum(sizes / (darkest or 1), 1)).astype(int).tolist()
    drawn = [
        PictureRow(token=t, length=float(lengths[t]), shades=row, typical=t not in chosen)
        for t, row in zip(tokens, shades, strict=True)
    ]
    return UpdatePicture(rows=drawn, shape=embedding.shape)
