"""The tree of the prefixes that passed the span check."""

from collections.abc import Callable, Iterable

from torch import Tensor

from fedsim.attacks.toolkit.prefix_tree import ROOT, PrefixTree


class SpanTree(PrefixTree):
    """It is never pruned in place, so parents come before children.

    Attributes:
        padding: The number of positions before a record's first node, where there are any.
        misses: The distance of each node that lies too far from the span to be sure.
    """

    def __init__(self) -> None:
        super().__init__()
        self.padding: dict[int, int] = {}
        self.misses: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self.edges)

    def children(self, node: int) -> dict[int, int]:
        """Return the token of each node that extends `node`."""
        return {child: token for child, (parent, token) in self.edges.items() if parent == node}

    def leaves(self) -> list[int]:
        """Return the nodes that nothing extends."""
        return sorted(self.edges.keys() - {parent for parent, _ in self.edges.values()})

    def deepest(self, marked: Tensor) -> list[int]:
        """Return the prefixes of a mask that lead to no other of them."""
        nodes = marked.nonzero().flatten().tolist()
        inner = {step for node in nodes for step in self.paths[node][:-1]}
        return [node for node in nodes if node not in inner]

    def leading_to(self, nodes: Iterable[int]) -> "SpanTree":
        """Return the tree of these nodes and their ancestors."""
        tree, places = SpanTree(), {ROOT: ROOT}
        for node in sorted({step for last in nodes for step in self.paths[last]}):
            parent, token = self.edges[node]
            places[node] = tree.add(places[parent], token)
        tree.padding = {places[node]: n for node, n in self.padding.items() if node in places}
        tree.misses = {places[node]: far for node, far in self.misses.items() if node in places}
        return tree

    def best_end(self, node: int, expected: Callable[[int], int]) -> int:
        """Follow each node's `expected` token, or else its nearest child, to a leaf."""
        while children := self.children(node):
            wanted = expected(node)
            named = [child for child, token in children.items() if token == wanted]
            node = min(named or children, key=lambda child: self.misses.get(child, 0))
        return node
