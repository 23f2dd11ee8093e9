"""A key-value cache in the shape of a tree, so that extending a prefix costs a single token."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.attacks.toolkit.blocks import KeyValues, attend, run_blocks
from fedsim.attacks.toolkit.prefix_tree import Edge, PrefixTree
from fedsim.attacks.toolkit.terms import RankOneTerms
from fedsim.models.families.base import Attention
from fedsim.models.model import Model

_AT_ONCE = 256
_SHARING = 64  # nodes that attend to one list of ancestors. More would mostly see others' prefixes


class Ancestors(NamedTuple):
    """All that some nodes attend to. A long prefix that they share is listed, and copied, once.

    Attributes:
        nodes: The ancestors of any of them.
        hidden: Marks those that are not a node's own, shape (those nodes, ancestors).
    """

    nodes: Tensor
    hidden: Tensor


def centered_head_rows(model: Model) -> Tensor:
    """Return F: the LM head's rows as the final norm sees them, shape (vocabulary, width)."""
    norm = model.decoder.final_norm
    rows = norm.center(model.parameter(model.adapter.head) * norm.gain)
    return rows.sub_(rows.mean(0))  # only differences matter, and float32 keeps more of them


def with_rows(table: Tensor, nodes: list[int], rows: Tensor) -> Tensor:
    """Write some nodes' rows into a table. Return it, or a longer copy if they did not fit."""
    if max(nodes) >= len(table):
        longer = rows.new_empty(max(nodes) + len(table) // 2 + 64, *rows.shape[1:])
        longer[: len(table)] = table.view(-1, *rows.shape[1:])
        table = longer
    table[nodes] = rows
    return table


class PrefixCache(PrefixTree):
    """A tree of prefixes, each a numbered node with its activations.

    Attributes:
        norm: The final norm.
        head_rows: F, the LM head's rows as the final norm sees them, less their mean.
        activation: What the last MLP's output layer reads there, shape (nodes, MLP width).
        hidden: The final residual stream, shape (nodes, width).
        expected: Σ p(v) F_v under the model's prediction, shape (nodes, width).
        log_normalizer: The logarithm of that softmax's denominator, shape (nodes,).
    """

    def __init__(self, model: Model, bag: Tensor) -> None:
        """`bag` holds the tokens to which `approximate` limits the softmax."""
        super().__init__()
        self._adapter, self.norm = model.decoder, model.decoder.final_norm
        self._head, self.head_rows = model.parameter(model.adapter.head), centered_head_rows(model)
        self._within_bag = self._head[bag], self.head_rows[bag]
        self._keys_and_values: dict[int, Tensor] = defaultdict(partial(torch.empty, 0))
        self.activation = self.hidden = self.expected = self.log_normalizer = torch.empty(0)

    @contextmanager
    def approximate(self, edges: Sequence[Edge]) -> Iterator[list[int]]:
        """Yield nodes like `extend`'s at a third of the cost, and forget them afterwards."""
        nodes = [self.add(*edge) for edge in edges]
        self._forward(nodes, *self._within_bag)
        yield nodes
        self._forget(nodes)

    def log_probabilities(self, nodes: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Return ln p of some tokens, or all, after each prefix, shape (nodes, tokens)."""
        head = self._head if tokens is None else self._head[tokens]
        return self.norm(self.hidden[nodes]) @ head.T - self.log_normalizer[nodes, None]

    def terms(self, edges: Sequence[Edge]) -> RankOneTerms:
        """Return what predicting each token after its prefix adds to the last MLP's update."""
        nodes, tokens = torch.tensor(edges, dtype=torch.long).view(-1, 2).T
        return RankOneTerms(self.activation[nodes], self.output_grads(nodes, tokens))

    def output_grads(self, nodes: Tensor, tokens: Tensor) -> Tensor:
        """Return the negative gradient of each prediction's loss at the final residual stream.

        It is δ = (u − x̂ (x̂·u) / d) / σ. Here u = F_y − Σ p(v) F_v is that at the head's input, and
        x̂, σ and d are the final norm's output, scale and width.
        """
        state, sigma = self.norm.split(self.hidden[nodes])
        neg_grad = self.head_rows[tokens] - self.expected[nodes]
        return (neg_grad - state * (state * neg_grad).mean(1, keepdim=True)) / sigma

    def _compute(self, nodes: list[int]) -> None:
        for start in range(0, len(nodes), _AT_ONCE):
            self._forward(nodes[start : start + _AT_ONCE], self._head, self.head_rows)

    def _ancestors(self, nodes: Sequence[int]) -> Ancestors:
        paths = [self.paths[node][:-1] for node in nodes]
        places = {node: n for n, node in enumerate(dict.fromkeys(chain.from_iterable(paths)))}
        hidden = torch.ones(len(nodes), len(places), dtype=torch.bool)
        rows = [row for row, path in enumerate(paths) for _ in path]
        hidden[rows, [places[node] for node in chain.from_iterable(paths)]] = False
        return Ancestors(torch.tensor(list(places), dtype=torch.long), hidden)

    def _positions(self, nodes: Sequence[int]) -> Tensor:
        return torch.tensor([len(self.paths[node]) - 1 for node in nodes])

    def _attend(
        self, block: int, heads: Sequence[Tensor], ancestors: Ancestors
    ) -> tuple[Tensor, Tensor]:
        """Return the output for some nodes' queries, keys and values, and their attention weights.

        Those are on the ancestors, and have the shape (heads, nodes, ancestors).
        """
        past = KeyValues(
            *self._keys_and_values[block][ancestors.nodes, None].permute(2, 1, 3, 0, 4)
        )
        query, key, value = (part.transpose(0, 1) for part in heads)
        attended, weights = attend(query, key, value, past, ancestors.hidden)
        return attended[0], weights[0]

    def _forward(self, nodes: list[int], head: Tensor, rows: Tensor) -> None:
        groups = [self._ancestors(nodes[n : n + _SHARING]) for n in range(0, len(nodes), _SHARING)]

        def attention(block: int, heads: Attention) -> Tensor:
            own = torch.stack([heads.key, heads.value], dim=1)
            self._keys_and_values[block] = with_rows(self._keys_and_values[block], nodes, own)
            parts = zip(groups, *(part.split(_SHARING) for part in heads[1:]), strict=True)
            return torch.cat([self._attend(block, some, group)[0] for group, *some in parts])

        tokens, positions = (
            torch.tensor([self.edges[node][1] for node in nodes]),
            self._positions(nodes),
        )
        hidden = self._adapter.embed(tokens, positions)
        _, activation, hidden = run_blocks(self._adapter, hidden, positions, attention).output
        logits = self.norm(hidden) @ head.T
        top = logits.amax(1, keepdim=True)
        odds = logits.sub_(top).clamp_(min=-60).exp_()  # denormal floats are very slow
        total = odds.sum(1, keepdim=True)
        self.activation = with_rows(self.activation, nodes, activation)
        self.hidden = with_rows(self.hidden, nodes, hidden)
        self.expected = with_rows(self.expected, nodes, odds @ rows / total)
        self.log_normalizer = with_rows(self.log_normalizer, nodes, (top + total.log())[:, 0])
