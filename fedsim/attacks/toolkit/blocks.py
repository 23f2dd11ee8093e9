"""Running a decoder's blocks on single tokens, each of which sees only its own prefix."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fedsim.attacks.toolkit.prefix_tree import PrefixTree
from fedsim.models.families.base import Attention, BlockOutput, Decoder


class KeyValues(NamedTuple):
    """One block's keys and values, each of shape (prefixes, heads, length, head width)."""

    keys: Tensor
    values: Tensor


class BlockActivations(NamedTuple):
    """The residual stream before a block, and that block's activations, for each token."""

    before: Tensor
    attention: Attention
    output: BlockOutput


def run_blocks(
    adapter: Decoder,
    hidden: Tensor,
    positions: Tensor | int,
    attention: Callable[[int, Attention], Tensor],
    blocks: Iterable[int] = (),
) -> BlockActivations:
    """Run tokens through some blocks, or all, and return the last one's activations.

    Args:
        adapter: The model's.
        hidden: The residual stream before the first, shape (tokens, width).
        positions: The tokens' positions.
        attention: From a block's number and its heads to their joined output, (tokens, width).
        blocks: The blocks' numbers.
    """
    for index in blocks or range(len(adapter.blocks)):
        heads = adapter.start_block(index, hidden, positions)
        output = adapter.finish_block(index, hidden, attention(index, heads))
        last, hidden = BlockActivations(hidden, heads, output), output.hidden
    return last


def run_tree(
    adapter: Decoder, tree: PrefixTree, padding: Mapping[int, int] = {}, blocks: Iterable[int] = ()
) -> BlockActivations:
    """Run all prefixes of an unpruned tree at once, and return the last block's activations.

    `padding` has the number of positions before a record's first node, where there are any.
    """
    on_path = torch.zeros(len(tree.edges), len(tree.edges), dtype=torch.bool)
    for node in tree.edges:
        on_path[node, tree.paths[node]] = True
    positions = on_path.sum(1) - 1
    for first, count in padding.items():
        positions += count * on_path[:, first]

    def attention(_: int, heads: Attention) -> Tensor:
        query, key, value = (part.transpose(0, 1) for part in heads[1:])
        attended = scaled_dot_product_attention(query, key, value, on_path, scale=1.0)
        return attended.transpose(0, 1).flatten(1)

    tokens = torch.tensor([token for _, token in tree.edges.values()])
    return run_blocks(adapter, adapter.embed(tokens, positions), positions, attention, blocks)


def attend(
    query: Tensor, key: Tensor, value: Tensor, past: KeyValues, hidden: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attend from tokens that are alternatives for one place: each sees a prefix and itself.

    Args:
        query: Already scaled. Shape (heads, tokens, head width) to try the same tokens after every
            prefix, or with prefixes in front if they differ.
        key: Of the same shape.
        value: Of the same shape.
        past: The prefixes.
        hidden: Marks the places in them that a token does not see, shape (tokens, length).

    Returns:
        The output, shape (prefixes, tokens, width), and the attention weights on the prefixes,
        shape (prefixes, heads, tokens, length).
    """
    on_past = query @ past.keys.transpose(2, 3)
    if hidden is not None:
        on_past.masked_fill_(hidden, -torch.inf)
    on_self = (query * key).sum(-1, keepdim=True).expand(len(past.keys), -1, -1, -1)
    weights = torch.cat([on_past, on_self], dim=-1).softmax(-1)
    attended = (weights[..., :-1] @ past.values).addcmul_(weights[..., -1:], value)
    return attended.transpose(1, 2).flatten(2), weights[..., :-1]


def attend_one(heads: Attention, past: KeyValues) -> Tensor:
    """Return the output of `attend` for one token after each prefix, shape (prefixes, width)."""
    query, key, value = (part[:, :, None] for part in heads[1:])
    return attend(query, key, value, past)[0][:, 0]
