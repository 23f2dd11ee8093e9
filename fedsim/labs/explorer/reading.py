"""The span check's two tests, laid open: which token stood where, and what follows which prefix."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from fedsim.attacks.base import Observation
from fedsim.attacks.toolkit.activations import last_inputs
from fedsim.attacks.toolkit.causes import why_no_span
from fedsim.attacks.toolkit.layers import input_span
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.span_tokens import TOLERANCE, pair_distances
from fedsim.attacks.toolkit.subspace import InputSpan
from fedsim.core.errors import NotApplicable
from fedsim.core.escape import printable
from fedsim.core.results import Sentence
from fedsim.evaluation.report.update_picture import token_label
from fedsim.labs.explorer.source import Frame
from fedsim.models.families.base import Decoder
from fedsim.models.model import Model

_MOST_SENTENCES, _MOST_POSITIONS = 3, 40  # more would not fit on a screen
# To show what an unused token looks like.
_DECOYS = (" water", " music", " dog", " blue", " school", " house")


@torch.no_grad()
def lay_open(observation: Observation, sentences: Sequence[Sentence]) -> Frame:
    """Repeat the tests around a few of the sentences that an attack found. It sees no truth."""
    model = observation.model
    shown = list(dict.fromkeys(s.ids[:_MOST_POSITIONS] for s in sentences))[:_MOST_SENTENCES]
    first = second = None
    with suppress(NotApplicable):  # a family whose layers are not known
        first = input_span(observation, 0, "attention_in")
        if isinstance(model.adapter, Decoder) and len(model.adapter.blocks) > 1:
            second = input_span(observation, 1, "attention_in")
    longest = max(map(len, shown), default=0)
    found = {s.ids[:end] for s in sentences for end in range(len(s.ids) + 1)}
    return {
        "grid": _grid(model, first, shown, sentences) if first and shown else None,
        "why_no_grid": "" if first else f"There is no grid, because {why_no_span(observation)}.",
        "tolerance": TOLERANCE,
        "steps": [_step(model, second, shown, found, position) for position in range(longest)],
    }


def _grid(model: Model, span: InputSpan, shown: list[TokenIds], found: Sequence[Sentence]) -> Frame:
    longest, used = max(map(len, shown)), {token for sentence in found for token in sentence.ids}
    in_order = dict.fromkeys(ids[n] for n in range(longest) for ids in shown if n < len(ids))
    decoys = (model.tokenizer.encode(word, add_special_tokens=False) for word in _DECOYS)
    tokens = [*in_order, *[ids[0] for ids in decoys if len(ids) == 1 and ids[0] not in used][:2]]
    distances = pair_distances(model, span, torch.tensor(tokens))[:, :longest]
    return {
        "labels": [token_label(model.tokenizer, token) for token in tokens],
        "distances": distances.clamp(min=0).round(decimals=1).tolist(),
        "rank": span.rank,
        "width": len(span.null),
    }


def _step(
    model: Model, span: InputSpan | None, shown: list[TokenIds], found: set[TokenIds], position: int
) -> list[Frame]:
    """Each sentence up to a position, with the test of every token that some sentence has there."""
    candidates = list(dict.fromkeys(ids[position] for ids in shown if position < len(ids)))
    rows = []
    for ids in shown:
        # A last token is predicted, and never read, so it is in no span.
        is_input = position < len(ids) - (model.task == "causal_lm")
        tried = []
        if span and is_input:
            inputs = _second_blocks_input(model, [(*ids[:position], token) for token in candidates])
            tried = [
                {"label": token_label(model.tokenizer, token), "distance": round(distance, 1)}
                | {"kept": (*ids[:position], token) in found}
                for token, distance in zip(candidates, span.distance(inputs).tolist(), strict=True)
            ]
        before, text = (printable(model.decode(ids[:end])) for end in (position, position + 1))
        before = before if text.startswith(before) else ""  # a character of several tokens
        last = position == len(ids) - 1 and not is_input
        rows.append({"before": before, "new": text[len(before) :], "tried": tried, "last": last})
    return rows


def _second_blocks_input(model: Model, prefixes: list[TokenIds]) -> Tensor:
    return last_inputs(model, model.adapter.blocks[1]["attention_in"][:1], torch.tensor(prefixes))[
        0
    ]
