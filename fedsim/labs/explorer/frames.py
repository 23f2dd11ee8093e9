"""The parts of frames that are the same for typed sentences and for a recorded run."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from scipy.stats import hypergeom

from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.span_tokens import TOLERANCE
from fedsim.core.excerpt import SpanTests, UpdatePicture
from fedsim.evaluation.report.sentences import Pair
from fedsim.evaluation.report.token_text import labels, pieces
from fedsim.labs.explorer.source import Frame

_MOST_RECORDS = 8  # shown beside a picture
_BY_CHANCE = 1e-3


def compared(pairs: Iterable[Pair]) -> Frame:
    """Each record beside what the server read."""
    return {"pairs": list(map(asdict, pairs))}


def rows(tokenizer: Any, picture: UpdatePicture | None, records: Sequence[TokenIds] = ()) -> Frame:
    """The embedding's rows, and those of the `records` that may be shown, token by token."""
    if picture is None:
        return {"picture": None}
    texts = [pieces(tokenizer, ids) for ids in records[:_MOST_RECORDS]]
    tokens = [row.token for row in picture.rows]
    return {
        "picture": picture.model_dump(),
        "labels": labels(tokenizer, tokens, (piece for text in texts for piece in text)),
        "texts": texts,
        "used": sorted({token for ids in records for token in ids}.intersection(tokens)),
    }


def hits(picture: UpdatePicture | None, truths: Sequence[TokenIds]) -> Frame:
    """How many of the longest rows are of the clients' tokens, beside a blind pick of as many."""
    if not (picture and (used := {token for ids in truths for token in ids})):
        return {"hits": None}
    longest = [row.token for row in picture.rows if not row.typical][: len(used)]
    count, blind = (
        len(used.intersection(longest)),
        hypergeom(picture.shape[0], len(used), len(longest)),
    )
    beyond_chance = bool(blind.sf(count - 1) < _BY_CHANCE)
    return {
        "hits": {"count": count, "of": len(longest), "blind": blind.mean(), "sure": beyond_chance}
    }


def span_tests(tokenizer: Any, tests: SpanTests | None) -> Frame:
    """The span check's distances, with the text of their tokens."""
    if tests is None:
        return {"spans": None}
    texts = [pieces(tokenizer, sentence.ids) for sentence in tests.sentences]
    return {
        "spans": tests.model_dump() | {"tolerance": TOLERANCE},
        "labels": labels(tokenizer, tests.tokens, (piece for text in texts for piece in text)),
        "texts": texts,
    }
