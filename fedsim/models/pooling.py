"""A classifier on a text's embedding, in place of transformers' own head, which reads one token.

A sentence encoder was trained so that the mean of its tokens' states, or its first token's, stands
for the text (Reimers and Gurevych, "Sentence-BERT", EMNLP 2019, https://arxiv.org/abs/1908.10084).
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils import cached_file

POOLING_KEY, HEAD_ONLY_KEY = "fedsim_pooling", "fedsim_head_only"
"""In a network's Hugging Face config: `mean`, `first` or `last`, and whether the rest is frozen."""
_MODES = {"pooling_mode_cls_token": "first", "pooling_mode_lasttoken": "last"}
_AT_ONCE = 64  # records

_Ids = tuple[int, ...]
_features: dict[str, dict[_Ids, Tensor]] = {}


def pooling_of(name: str) -> str:
    """Return how a model was trained to pool, as sentence-transformers notes it, or else `mean`."""
    missing = {"_raise_exceptions_for_missing_entries": False}
    missing["_raise_exceptions_for_connection_errors"] = False
    if name == "tiny" or not (path := cached_file(name, "1_Pooling/config.json", **missing)):
        return "mean"
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        settings = json.load(file)
    return next((mode for key, mode in _MODES.items() if settings.get(key)), "mean")


def pool(config: Any, states: Tensor, real: Tensor) -> Tensor:
    """Return one vector for each right-padded record, with entries of size 1 as after a norm."""
    match getattr(config, POOLING_KEY):
        case "first":
            pooled = states[:, 0]
        case "last":
            pooled = states[torch.arange(len(states)), real.sum(1) - 1]
        case _:
            pooled = (states * real[..., None]).sum(1)
    return torch.nn.functional.normalize(pooled, dim=1) * pooled.shape[1] ** 0.5


@torch.no_grad()
def remembered(
    backbone: str, batch: Sequence[_Ids], embed: Callable[[list[_Ids]], Tensor]
) -> Tensor:
    """Return a frozen backbone's features, each computed once in a process.

    `backbone` is a hash of its weights. Only the latest one's features are kept.
    """
    if backbone not in _features:
        _features.clear()
    known = _features.setdefault(backbone, {})
    new = sorted({ids for ids in batch if ids not in known}, key=lambda ids: (len(ids), ids))
    for start in range(0, len(new), _AT_ONCE):
        some = new[start : start + _AT_ONCE]
        known.update(zip(some, embed(some).cpu(), strict=True))
    return torch.stack([known[ids] for ids in batch])
