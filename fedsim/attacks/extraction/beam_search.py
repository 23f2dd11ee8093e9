"""Searching the codes that could follow a prefix, most likely first."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.attacks.toolkit.blocks import run_tree
from fedsim.attacks.toolkit.prefix_tree import PrefixTree
from fedsim.core.errors import NotApplicable
from fedsim.core.synthetic_text import CODE_GROUPS, CODE_PARTS
from fedsim.models.families.base import Decoder
from fedsim.models.model import Model


class Codes(NamedTuple):
    """Codes that the search reached.

    Attributes:
        ids: Shape (codes, tokens).
        log_p: Each one's log-probability after the prefix.
        stands_for: How many codes each represents, itself included.
    """

    ids: Tensor
    log_p: Tensor
    stands_for: Tensor


def search(model: Model, prefix: str, *, width: int, samples: int = 0) -> Codes:
    """Beam search over all codes, one token at a time.

    Args:
        model: A next-token model.
        prefix: The words before the code.
        width: The likeliest partial codes kept at each step.
        samples: Further partial codes drawn at random to stand for the rest, so that a sum over the
            result estimates a sum over all codes without bias.
    """
    start, generator = model.encode_prefix(prefix), torch.Generator().manual_seed(0)
    codes = Codes(torch.zeros(1, 0, dtype=torch.long), torch.zeros(1), torch.ones(1).double())
    for slot in _slots(model):
        codes = _thinned(codes, width, samples, generator)
        steps = _next_log_p(model, start, codes.ids.tolist())[:, slot]
        last = slot.repeat(len(steps))[:, None]
        codes = Codes(
            torch.cat([codes.ids.repeat_interleave(len(slot), dim=0), last], dim=1),
            (codes.log_p[:, None] + steps).flatten(),
            codes.stands_for.repeat_interleave(len(slot)),
        )
    return codes


def log_p_of(model: Model, prefix: str, code: Sequence[int]) -> float:
    """Return one code's log-probability after the prefix."""
    steps = _next_log_p(model, model.encode_prefix(prefix), [code[:n] for n in range(len(code))])
    return float(steps[range(len(code)), list(code)].sum())


def _slots(model: Model) -> Iterator[Tensor]:
    """Yield the tokens that each position of a code can hold."""
    parts = [model.encode_part(part) for part in CODE_PARTS]
    slots = [sorted(set(tokens)) for tokens in zip(*parts, strict=False)]
    if len(set(map(len, parts))) > 1 or math.prod(map(len, slots)) != len(parts):
        raise NotApplicable("this tokenizer splits two-digit numbers in more than one way")
    return map(torch.tensor, slots * CODE_GROUPS)


def _thinned(codes: Codes, width: int, samples: int, generator: torch.Generator) -> Codes:
    if len(codes.ids) <= width + samples:
        return codes
    order = codes.log_p.argsort(descending=True)
    best, rest = order[:width], order[width:]
    if not samples:
        return Codes(*(part[best] for part in codes))
    weights = codes.stands_for[rest]
    drawn = rest[weights.multinomial(samples, replacement=True, generator=generator)]
    kept, shares = torch.cat([best, drawn]), (weights.sum() / samples).expand(samples)
    return Codes(codes.ids[kept], codes.log_p[kept], torch.cat([codes.stands_for[best], shares]))


@torch.no_grad()
def _next_log_p(
    model: Model, start: Sequence[int], partial_codes: Sequence[Sequence[int]]
) -> Tensor:
    """Return the next token's distribution after each one, shape (partial codes, vocabulary)."""
    if not isinstance(model.adapter, Decoder):  # slower, as each repeats the start
        rows = (torch.tensor([[*start, *code]]) for code in partial_codes)
        return torch.cat([model.network(row).logits[:, -1] for row in rows]).log_softmax(1)
    tree, decoder = PrefixTree(), model.decoder
    ends = tree.nodes_of([(*start, *code) for code in partial_codes])
    states = decoder.final_norm(run_tree(decoder, tree).output.hidden[ends])
    return (states @ model.parameter(decoder.head).T).log_softmax(1)
