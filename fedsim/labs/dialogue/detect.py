"""`fedsim dialogue detect`: leakage as retrieval, with one query for each speaker."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import sem
from sklearn.metrics import average_precision_score, ndcg_score

from fedsim.core.errors import InputError
from fedsim.labs.dialogue.config import ENCODER
from fedsim.labs.dialogue.detectors import build_detectors
from fedsim.labs.dialogue.encoder import SentenceEncoder
from fedsim.labs.dialogue.entailment import Entailment, rerank
from fedsim.labs.dialogue.pild import Links, Speaker, read_dialogues

CUTOFFS = (1, 2, 3, 5)
METRICS = ("map", *(f"p_at_{k}" for k in CUTOFFS), "r_precision", "ndcg")


def detect_leaks(
    file: str | os.PathLike[str],
    *,
    train: str | os.PathLike[str] | None = None,
    encoder: str | None = ENCODER,
    entailment: str | None = None,
    skip: int = 0,
    count: int | None = None,
    top: int = 10,
    on_step: Callable[[str], None] = lambda step: None,
) -> dict[str, Any]:
    """Rank utterances against their speakers' facts, and return what `--json` prints.

    Args:
        file: Dialogues in PILD's format. Without links, there are pairs but no scores.
        train: Other dialogues to learn from. The default is all of `file`. No link is used.
        encoder: A sentence encoder's name or folder. None leaves only TF-IDF.
        entailment: A model for natural language inference, to reread the likeliest pairs.
        skip: Dialogues at the start that are not ranked.
        count: The most dialogues to rank.
        top: How many of the likeliest leaks to return.
        on_step: Told what is about to be done.
    """
    speakers, labels = read_dialogues(Path(file))
    end = np.inf if count is None else skip + count
    chosen = [index for index, s in enumerate(speakers) if skip < s.dialogue <= end]
    if not chosen:
        raise InputError(
            f"{file}: has {speakers[-1].dialogue:,} dialogues, and none is left to rank."
        )
    tested, links = [speakers[i] for i in chosen], [labels[i] for i in chosen]
    training = read_dialogues(Path(train))[0] if train else speakers
    judge = Entailment(entailment) if entailment else None
    on_step(f"Reading the dialogues with {encoder or 'TF-IDF'}")
    detectors = build_detectors(training, tested, SentenceEncoder(encoder) if encoder else None)

    random = np.random.default_rng(0)
    lots = [random.random(linked.shape) for linked in links]  # for ties, and as the baseline
    scores = {"random": lots} | {name: list(map(d, tested)) for name, d in detectors.items()}
    best = list(detectors)[-1]  # fixed beforehand: choosing by this file's labels would flatter it
    if judge:
        scores["entailment"] = rerank(tested, scores[best], judge, on_step)
        best = "entailment"
    figures = {name: _means(found, lots, links) for name, found in scores.items()}
    return figures[best] | {
        "detector": best,
        "queries": sum(bool(linked.any()) for linked in links),
        "detectors": figures,
        "pairs": _likeliest(tested, scores[best], top),
    }


def ranking_metrics(hits: NDArray[np.bool_]) -> list[float]:
    """Return `METRICS` for one ranking that has at least one hit."""
    falling = -np.arange(len(hits))
    precisions = (hits[:k].sum() / k for k in (*CUTOFFS, hits.sum()))
    # scikit-learn refuses a ranking of one pair.
    ndcg = ndcg_score([hits], [falling], ignore_ties=True) if len(hits) > 1 else 1.0
    return [average_precision_score(hits, falling), *precisions, ndcg]


def _means(
    scores: Sequence[NDArray[Any]], lots: Sequence[NDArray[Any]], links: Sequence[Links]
) -> dict[str, Any]:
    rows = [
        ranking_metrics(linked.ravel()[np.lexsort((lot.ravel(), -score.ravel()))])
        for score, lot, linked in zip(scores, lots, links, strict=True)
        if linked.any()
    ]
    if not rows:
        return dict.fromkeys((*METRICS, "map_error"))
    error = float(sem([row[0] for row in rows])) if len(rows) > 1 else None
    return dict(zip(METRICS, np.mean(rows, 0).tolist(), strict=True)) | {"map_error": error}


def _likeliest(
    speakers: Sequence[Speaker], scores: Sequence[NDArray[Any]], top: int
) -> list[dict[str, Any]]:
    pairs = [
        {"dialogue": speaker.dialogue, "speaker": speaker.side, "utterance": utterance}
        | {"fact": speaker.facts[row.argmax()], "score": float(row.max())}
        for speaker, matrix in zip(speakers, scores, strict=True)
        for utterance, row in zip(speaker.utterances, matrix, strict=True)
    ]
    return sorted(pairs, key=lambda pair: pair["score"], reverse=True)[:top]  # type: ignore[arg-type,return-value]
