"""The pursuit's dictionary: the gradient of ln p(token | prefix), in the layers that it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from fedsim.attacks.toolkit.prefix_tree import Edge, PrefixTree, TokenIds
from fedsim.attacks.toolkit.terms import Terms

Move: TypeAlias = Callable[[Tensor], Tensor]
"""From what a layer reads, (nodes, parts, inputs), to a change in its outputs."""
Push: TypeAlias = Sequence[Move]
"""A direction in the weights for each node, as a move for each layer."""

_PUSH = 3e-3  # a change in an activation that is far above float32's rounding, and still linear
_AT_ONCE = 64


class Layer(NamedTuple):
    """A trained matrix of the adapter, and the block that it is in."""

    block: int
    module: nn.Linear


class TermTree(PrefixTree, ABC):
    """A tree of prefixes that can give the term of any token after any of them."""

    modules: Sequence[nn.Module]
    """The layers."""
    given = 1
    """How many of a record's tokens have no term: the first, or a prompt outside the loss."""

    @abstractmethod
    def layer_terms(self, nodes: Tensor, tokens: Tensor) -> Terms:
        """Return the terms of tokens of shape (nodes, choices), node by node."""

    @abstractmethod
    def slopes(self, nodes: Tensor, push: Push) -> Tensor:
        """Return about every token's term along a direction, shape (nodes, vocabulary).

        That is the slope of ln p(token) as the weights move that way, so a forward pass gives it.
        Each node's row has a scale of its own.
        """

    @abstractmethod
    def log_probabilities(self, nodes: Tensor) -> Tensor:
        """Return ln p of every token, shape (nodes, vocabulary)."""

    @abstractmethod
    def inputs(self, nodes: Tensor) -> list[Tensor]:
        """Return what each layer reads at these nodes."""

    def _small(self, push: Push, inputs: Sequence[Tensor]) -> dict[nn.Module, Move]:
        """Scale a push so that its effect is linear, given what the layers read at the nodes."""
        moved = [move(x[:, None]).square().mean(2) for move, x in zip(push, inputs, strict=True)]
        scale = _PUSH * torch.stack(moved).amax(0).clamp(min=1e-30).rsqrt()[..., None]
        pairs = zip(self.modules, push, strict=True)
        return {module: partial(_scaled, move, scale) for module, move in pairs}

    def edge_terms(self, edges: Sequence[Edge]) -> Terms:
        """Return the term of each edge."""
        pairs = torch.tensor(edges).split(_AT_ONCE)
        return Terms.join([self.layer_terms(some[:, 0], some[:, 1:]) for some in pairs])

    def write(self, prefixes: Sequence[TokenIds], *, tokens: int) -> list[TokenIds]:
        """Let the model go on from each prefix, at random."""
        nodes = self.nodes_of(prefixes)
        for _ in range(tokens):
            drawn = self.log_probabilities(torch.tensor(nodes)).exp().multinomial(1)
            nodes = self.extend(list(zip(nodes, drawn[:, 0].tolist(), strict=True)))
        return [self.ids(node) for node in nodes]


def _scaled(move: Move, scale: Tensor, inputs: Tensor) -> Tensor:
    return scale * move(inputs)


def standardized(scores: Tensor) -> Tensor:
    """Give each row a mean of 0 and a standard deviation of 1."""
    return (scores - scores.mean(-1, keepdim=True)) / (scores.std(-1, keepdim=True) + 1e-30)
