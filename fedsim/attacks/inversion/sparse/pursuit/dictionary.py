"""The pursuit's dictionary: the gradient of ln p(token | prefix), in the layers that it reads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.toolkit.prefix_tree import Edge, PrefixTree, TokenIds
from fedsim.attacks.toolkit.terms import Terms

PUSH = 3e-3
"""A change in an activation that is far above float32's rounding, and still linear."""
_AT_ONCE = 64


class Layer(NamedTuple):
    """A trained B matrix, and the block that it is in."""

    block: int
    module: nn.Linear


class TermTree(PrefixTree, ABC):
    """A tree of prefixes that can give the term of any token after any of them."""

    given = 1
    """How many of a record's tokens have no term: the first, or a prompt outside the loss."""

    @abstractmethod
    def layer_terms(self, nodes: Tensor, tokens: Tensor) -> Terms:
        """Return the terms of tokens of shape (nodes, choices), node by node."""

    @abstractmethod
    def slopes(self, nodes: Tensor, direction: Sequence[Tensor]) -> Tensor:
        """Return every token's term along a direction, up to one factor: (nodes, vocabulary).

        That is the slope of ln p(token) as the weights move that way, so one forward pass gives it.
        The direction has a matrix for each layer, or a stack of them with one for each node.
        """

    @abstractmethod
    def log_probabilities(self, nodes: Tensor) -> Tensor:
        """Return ln p of every token, shape (nodes, vocabulary)."""

    @abstractmethod
    def inputs(self, nodes: Tensor) -> list[Tensor]:
        """Return what each layer reads at these nodes."""

    @abstractmethod
    def states(self, nodes: Tensor) -> Tensor:
        """Return vectors that are alike for prefixes whose terms are alike."""

    def edge_terms(self, edges: Sequence[Edge]) -> Terms:
        """Return the term of each edge."""
        pairs = torch.tensor(edges).split(_AT_ONCE)
        return Terms.join([self.layer_terms(some[:, 0], some[:, 1:]) for some in pairs])

    def sample(self, prefixes: Sequence[TokenIds]) -> tuple[Terms, list[TokenIds]]:
        """Let the model go on from some prefixes. Return terms along the way, and its texts.

        Those terms are like the update's, so whitening needs no corpus.
        """
        texts, length, choices = presets.PURSUIT_SAMPLE
        nodes, terms = list(islice(cycle(self.nodes_of(prefixes)), texts)), []
        for _ in range(length):
            tokens = self.log_probabilities(torch.tensor(nodes)).exp().multinomial(1)
            nodes = self.extend(list(zip(nodes, tokens[:, 0].tolist(), strict=True)))
            chances = self.log_probabilities(torch.tensor(nodes)).exp() + 1e-12
            terms.append(self.layer_terms(torch.tensor(nodes), chances.multinomial(choices)))
        return Terms.join(terms), [self.ids(node) for node in nodes]


def standardized(scores: Tensor) -> Tensor:
    """Give each row a mean of 0 and a standard deviation of 1."""
    return (scores - scores.mean(-1, keepdim=True)) / (scores.std(-1, keepdim=True) + 1e-30)
