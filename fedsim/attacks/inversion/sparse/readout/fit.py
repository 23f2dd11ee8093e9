"""The edges found so far, with the weights that best explain the update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.attacks.toolkit.least_squares import LeastSquares
from fedsim.attacks.toolkit.prefix_tree import Edge
from fedsim.attacks.toolkit.terms import Terms
from fedsim.attacks.toolkit.whitening import LayerWhitening

_FEWEST_CLEAR = 4  # with fewer edges, the typical one may be shared by several records


class Fit(LeastSquares):
    """Least squares on edges' whitened terms, where the residual has about unit variance.

    Attributes:
        edges: Each a prefix's node and the token after it.
        whitening: The coordinates of `terms` and `target`.
        energies: The squared norm of each whitened term.
        unit_weight: The weight of an edge that one record takes, or 0 until that is known.
    """

    def __init__(
        self,
        edges: Sequence[Edge],
        raw: Terms,
        update: Sequence[Tensor],
        whitening: LayerWhitening,
        unit_weight: float,
    ) -> None:
        self.edges, self.whitening, self.unit_weight = list[Edge](), whitening, unit_weight
        self.energies, self._raw = torch.zeros(0), list[Terms]()
        super().__init__(whitening.terms(raw[:0]), whitening.matrices(update))
        self.add_edges(edges, raw)

    @property
    def raw(self) -> Terms:
        """The edges' terms before whitening."""
        return Terms.join(self._raw)

    @property
    def errors(self) -> Tensor:
        """The weights' standard errors."""
        return self.variances.sqrt()

    def add_edges(self, edges: Sequence[Edge], raw: Terms) -> None:
        """Add edges with their terms, whatever they explain."""
        self.ridge = self.unit_weight**-2 if self.unit_weight else 0
        self.add(white := self.whitening.terms(raw))
        self.edges, self._raw = [*self.edges, *edges], [*self._raw, raw]
        self.energies = torch.cat([self.energies, white.dot(white)])

    def by_edge(self, values: Tensor) -> dict[Edge, float]:
        """Label a value for each edge."""
        return dict(zip(self.edges, values.tolist(), strict=True))

    def estimate_unit_weight(self, clear: Tensor, quantile: float) -> None:
        """Take a typical weight of the `clear` edges, as most edges belong to one record."""
        if clear.sum() >= _FEWEST_CLEAR:
            self.unit_weight = float(self.weights[clear].quantile(quantile))
