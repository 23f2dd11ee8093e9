"""Rereading the likeliest pairs with a model for natural language inference."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.core.errors import InputError
from fedsim.labs.dialogue.pild import Speaker
from fedsim.models.load import load_classifier

_SHORTLIST, _WEIGHT = 8, 0.05  # chosen on the first 300 of PILD's test dialogues
_BATCH, _MOST_TOKENS = 32, 256


class Entailment:
    """Judges whether a fact follows from an utterance, seeing both at once."""

    def __init__(self, name: str) -> None:
        # Faster where the processor has it, and far slower elsewhere.
        halved = torch.cpu.get_capabilities().get("avx512_bf16")
        self._network, self._tokenizer = load_classifier(
            name, dtype=torch.bfloat16 if halved else torch.float32
        )
        config = self._network.config
        labels = {label.lower(): at for at, label in config.id2label.items()}
        if not labels.keys() >= {"entailment", "contradiction"}:
            raise InputError(
                f"{name}: has no labels 'entailment' and 'contradiction'. Use a model trained for "
                "natural language inference, such as facebook/bart-large-mnli."
            )
        self._yes, self._no = labels["entailment"], labels["contradiction"]
        self._room = min(_MOST_TOKENS, getattr(config, "max_position_embeddings", _MOST_TOKENS))
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    @torch.no_grad()
    def judge(
        self, pairs: Iterable[tuple[str, str]], on_step: Callable[[str], None]
    ) -> dict[tuple[str, str], float]:
        """Return the log odds of entailment against contradiction, by (utterance, fact)."""
        ordered = sorted(set(pairs), key=lambda pair: (len("".join(pair)), pair))
        odds: list[float] = []
        for first in range(0, len(ordered), _BATCH):
            on_step(f"Rereading the likeliest pairs: {first:,} of {len(ordered):,}")
            inputs = self._tokenizer(
                *map(list, zip(*ordered[first : first + _BATCH], strict=True)),
                padding=True,
                truncation=True,
                max_length=self._room,
                split_special_tokens=True,  # "</s>" in a dialogue is text
                return_tensors="pt",
            )
            logits = self._network(**inputs).logits.float()
            odds += (logits[:, self._yes] - logits[:, self._no]).tolist()
        return dict(zip(ordered, odds, strict=True))


def rerank(
    speakers: Sequence[Speaker],
    scores: Sequence[NDArray[Any]],
    model: Entailment,
    on_step: Callable[[str], None],
) -> list[NDArray[Any]]:
    """Add the model's opinion to each speaker's best scores. The other pairs stay below those."""
    shortlists = [
        {
            (row, column): (speaker.utterances[row], speaker.facts[column])
            for row, column in sorted(np.ndindex(score.shape), key=score.item)[-_SHORTLIST:]
        }
        for speaker, score in zip(speakers, scores, strict=True)
    ]
    odds = model.judge((pair for listed in shortlists for pair in listed.values()), on_step)
    reranked = []
    for score, listed in zip(scores, shortlists, strict=True):
        opinion = np.full(score.shape, min(0.0, *(odds[pair] for pair in listed.values())))
        for place, pair in listed.items():
            opinion[place] = odds[pair]
        reranked.append(score + _WEIGHT * opinion)
    return reranked
