"""Growing the batch's prefixes one position at a time."""

import torch
from torch import Tensor

from fedsim.attacks.sequences.prefix_tree import ROOT, PrefixTree
from fedsim.attacks.subspace import InputSpan
from fedsim.models.adapter import Attention
from fedsim.models.model import Model

_PREFIXES_AT_ONCE = 32


def grow_prefixes(model: Model, tokens: Tensor, span: InputSpan, *, tolerance: float) -> PrefixTree:
    """Return the prefixes whose first attention output lies in `span`.

    Attention mixes a token with all before it, so its output identifies the whole prefix.
    Testing it needs no MLP and no second block: each token's query, key and value are computed
    once a position, and each prefix keeps its keys and values.

    Args:
        model: The global model.
        tokens: The tokens to build from, shape (bag,).
        span: The span of the inputs of the first block's attention output layer.
        tolerance: The largest misfit to accept.
    """
    adapter, tree = model.adapter, PrefixTree()
    frontier = [ROOT]
    keys = values = adapter.start_block(0, adapter.embed(tokens[:1], 0)).key[:, :, None][:, :, :0]
    for position in range(model.max_length):
        step = adapter.start_block(0, adapter.embed(tokens, position))
        chunks = zip(keys.split(_PREFIXES_AT_ONCE), values.split(_PREFIXES_AT_ONCE), strict=True)
        misfit = torch.cat([span.misfit(_attend(step, *past)) for past in chunks])

        # There are `rank` true prefixes. The cap keeps a weak signal from growing without end.
        passed = min(int((misfit < tolerance).sum()), 2 * span.rank - len(tree))
        if not passed:
            break
        best = misfit.flatten().topk(passed, largest=False).indices.sort().values
        prefix, token = best // len(tokens), best % len(tokens)
        pairs = zip(prefix.tolist(), tokens[token].tolist(), strict=True)
        frontier = [tree.add(frontier[index], next_token) for index, next_token in pairs]
        keys = torch.cat([keys[prefix], step.key[token, :, None]], dim=2)
        values = torch.cat([values[prefix], step.value[token, :, None]], dim=2)
    return tree


def _attend(step: Attention, keys: Tensor, values: Tensor) -> Tensor:
    """Return the attention output of every token after every prefix.

    Args:
        step: The candidate tokens' queries, keys and values.
        keys: The prefixes' keys, shape (prefixes, heads, length, head width).
        values: Their values, of the same shape.

    Returns:
        Shape (prefixes, tokens, width).
    """
    query, key, value = (x.transpose(0, 1) for x in step[1:])
    on_past = query @ keys.transpose(2, 3)
    on_self = (query * key).sum(-1, keepdim=True).expand(len(keys), -1, -1, -1)
    weights = torch.cat([on_past, on_self], dim=-1).softmax(-1)
    attended = (weights[..., :-1] @ values).addcmul_(weights[..., -1:], value)
    return attended.transpose(1, 2).flatten(2)
