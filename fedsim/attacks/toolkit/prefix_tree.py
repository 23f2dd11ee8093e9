"""Candidate records stored as a tree, so that a shared prefix is computed once."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

ROOT = -1
"""The node of the empty prefix."""
TokenIds: TypeAlias = tuple[int, ...]
"""A record, or a prefix of one."""
Edge: TypeAlias = tuple[int, int]
"""A prefix's node, and the token after it."""


class PrefixTree:
    """Each node is a prefix: its parent's tokens and one more. Nodes are numbered from 0.

    A subclass keeps something about each prefix, which it works out in `_compute`.

    Attributes:
        paths: For each node, the nodes from the first token down to it.
        edges: For each node, its parent and its own last token.
    """

    def __init__(self) -> None:
        self.paths: dict[int, tuple[int, ...]] = {ROOT: ()}
        self.edges: dict[int, Edge] = {}
        self._nodes: dict[Edge, int] = {}
        self._free: list[int] = []

    def add(self, parent: int, token: int) -> int:
        """Number a new node under `parent`, which may be `ROOT`, and compute nothing."""
        node = self._free.pop() if self._free else len(self.edges)
        self.paths[node], self.edges[node] = (*self.paths[parent], node), (parent, token)
        return node

    def extend(self, edges: Sequence[Edge]) -> list[int]:
        """Return the node of each (parent, token). New ones are computed in one batch."""
        new = {edge: self.add(*edge) for edge in dict.fromkeys(edges) if edge not in self._nodes}
        self._nodes |= new
        self._compute(list(new.values()))
        return [self._nodes[edge] for edge in edges]

    def nodes_of(self, prefixes: Sequence[Sequence[int]]) -> list[int]:
        """Add whole prefixes, and return the node of each. New nodes are computed in one batch."""
        ends, new = [], []
        for prefix in prefixes:
            node = ROOT
            for token in prefix:
                if (edge := (node, token)) not in self._nodes:
                    self._nodes[edge] = self.add(*edge)
                    new.append(self._nodes[edge])
                node = self._nodes[edge]
            ends.append(node)
        self._compute(new)
        return ends

    def last_edges(self, records: Sequence[Sequence[int]]) -> list[Edge]:
        """Add whole records, and return the edge that predicts each one's last token."""
        nodes = self.nodes_of([record[:-1] for record in records])
        return [(node, record[-1]) for node, record in zip(nodes, records, strict=True)]

    def edges_of(self, records: Sequence[Sequence[int]]) -> list[Edge]:
        """Add whole records, and return each of their prefixes with the token after it."""
        lasts = self.last_edges([record for record in records if len(record) > 1])
        return [edge for last in lasts for edge in self.edges_to(last)]

    def edges_to(self, last: Edge, *, given: int = 1) -> list[Edge]:
        """Return the edges down to this one, but for those of the first `given` tokens."""
        return [*(self.edges[node] for node in self.paths[last[0]][given:]), last]

    def known(self, edges: Sequence[Edge]) -> list[int]:
        """Return the nodes of those edges that have been extended."""
        return [self._nodes[edge] for edge in edges if edge in self._nodes]

    def ids(self, node: int) -> TokenIds:
        """Return a prefix's tokens."""
        return tuple(self.edges[step][1] for step in self.paths[node])

    def record(self, edge: Edge) -> TokenIds:
        """Return the tokens up to and including an edge."""
        return (*self.ids(edge[0]), edge[1])

    def keep_only(self, nodes: Collection[int]) -> None:
        """Forget every prefix but these and their ancestors. Its number is used again."""
        kept = {step for node in nodes for step in self.paths[node]}
        self._forget([node for node in self.edges if node not in kept])
        self._nodes = {edge: node for edge, node in self._nodes.items() if node in kept}

    def _compute(self, nodes: list[int]) -> None:
        """Work out what a subclass keeps about new nodes. A parent stands before its children."""

    def _forget(self, nodes: list[int]) -> None:
        for node in nodes:
            del self.paths[node], self.edges[node]
        self._free += nodes
