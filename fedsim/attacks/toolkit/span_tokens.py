"""Which tokens the first attention layer read."""

import torch
from torch import Tensor

from fedsim.attacks.toolkit.subspace import InputSpan
from fedsim.models.model import Model

TOLERANCE = 20.0
"""A span distance that true inputs, which lie near 1, do not reach by noise alone."""
_SEARCH_DIRECTIONS = 48
_CHUNK = 8192
_CLEAR_GAP = 2.0  # ratio of distances that separates used tokens from the rest


def span_tokens(model: Model, span: InputSpan, *, tolerance: float = TOLERANCE) -> Tensor:
    """Return the tokens near the span, up to the last clear gap in their distances."""
    tokens, distance = _candidate_tokens(model, span)
    ordered = distance.sort().values.clamp(min=tolerance)[: span.rank + 1]
    before_gap = ordered[:-1][ordered[1:] > _CLEAR_GAP * ordered[:-1]]
    return tokens[distance <= max([tolerance, *before_gap.tolist()])].sort().values


def _candidate_tokens(model: Model, span: InputSpan) -> tuple[Tensor, Tensor]:
    """Return the tokens nearest to the first attention layer's span, and their distances.

    That layer reads γ ⊙ center(e + p) / σ + β. Along null directions orthogonal to β, this
    vanishes only if the token's part cancels the position's, so one nearest-neighbor search
    replaces a scan of the vocabulary at every position.

    Args:
        model: The global model.
        span: The span of the first attention layer's inputs.
    """
    adapter = model.adapter
    gain, bias = adapter.first_norm.gain, adapter.first_norm.bias
    null = span.null[:, -_SEARCH_DIRECTIONS - 1 :]
    without_bias = torch.linalg.svd((bias @ null)[None]).Vh[1:].T
    directions = gain[:, None] * (null @ without_bias)
    directions = adapter.first_norm.center(directions.T).T  # and so every embedding

    token_parts = (model.parameter(adapter.embedding) @ directions).double()
    # A record of n tokens alone has rank n, which bounds the positions in use.
    position_parts = (adapter.position_offsets()[: span.rank] @ directions).double()
    nearest = [torch.cdist(part, -position_parts).amin(1) for part in token_parts.split(_CHUNK)]
    shortlist = torch.cat(nearest).argsort()[: 2 * span.rank]
    return shortlist, pair_distances(model, span, shortlist).amin(1)


def pair_distances(
    model: Model, span: InputSpan, tokens: Tensor, *, positions: int | None = None
) -> Tensor:
    """Return each token's distance at each position, by default at as many as the span's rank."""
    outside, noise = (
        pair_energies(model, directions.double(), tokens, positions=positions or span.rank)
        for directions in (span.null, span.noise_basis)
    )
    return outside / noise


def pair_energies(model: Model, directions: Tensor, tokens: Tensor, *, positions: int) -> Tensor:
    """Return the energy of the first layer's input along some directions: (tokens, positions)."""
    norm = model.adapter.first_norm
    e = model.parameter(model.adapter.embedding)[tokens].double()
    p = model.adapter.position_offsets()[:positions].double()
    e, p = norm.center(e), norm.center(p)
    scale = (torch.cdist(e, -p).square() / e.shape[1] + norm.eps).sqrt()
    scaled, offset = norm.gain[:, None] * directions, norm.bias.double() @ directions
    a, b = e @ scaled, p @ scaled
    cross = (a @ offset)[:, None] + b @ offset
    return (torch.cdist(a, -b) / scale).square() + 2 * cross / scale + offset @ offset
