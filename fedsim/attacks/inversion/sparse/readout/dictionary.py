"""The read-out's dictionary: the residual's correlation with every possible next token."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.readout.fit import Fit
from fedsim.attacks.tokens.bag import Bag
from fedsim.attacks.toolkit.prefix_cache import PrefixCache
from fedsim.attacks.toolkit.prefix_tree import Edge
from fedsim.attacks.toolkit.terms import Terms
from fedsim.attacks.toolkit.whitening import LayerWhitening, Whitening


class Correlations(NamedTuple):
    """The residual R against the edges that leave some prefixes. All of it is whitened.

    Attributes:
        activations: Each prefix's a.
        projections: aᵀ R, which is near the δ of the token that came next.
        overlaps: Each a's product with each activation in the fit.
        product: Each edge's term times R, shape (prefixes, bag). So are the rest.
        energy: Roughly, the squared norm of the part of that term which the fit does not hold yet.
        z_score: `product` in standard deviations of the noise.
        max_cosine: The largest cosine of a with that of a known edge with the same token.
    """

    activations: Tensor
    projections: Tensor
    overlaps: Tensor
    product: Tensor
    energy: Tensor
    z_score: Tensor
    max_cosine: Tensor


class ClosedFormFit(Fit):
    """A fit to the last MLP's gradient, which can test new edges without building their terms.

    Attributes:
        cache: The prefixes.
        tokens: The tokens to try.
        column: The place of each among them.
        seen: Those that the embeddings clearly showed.
        maps: The whitening of the one layer.
    """

    def __init__(
        self,
        cache: PrefixCache,
        bag: Bag,
        edges: list[Edge],
        gradient: Tensor,
        whitening: Whitening,
        unit_weight: float,
    ) -> None:
        raw = Terms.of(cache.terms(edges))
        super().__init__(edges, raw, [gradient], LayerWhitening([whitening]), unit_weight)
        self.cache, self.maps = cache, whitening
        self.tokens, self.seen = bag.possible, set(bag.used.tolist())
        self.column = {token: column for column, token in enumerate(self.tokens.tolist())}
        self._rows = cache.head_rows[self.tokens]
        self._white_rows = self._rows @ whitening.output_grads

    def counts(self) -> dict[Edge, float]:
        """Return the number of records that seem to take each edge."""
        return self.by_edge(self.weights / self.unit_weight)

    def strong_edges(self) -> list[Edge]:
        """Return the edges that are nearer to one record than to none."""
        return [edge for edge, count in self.counts().items() if count > presets.STRONG_COUNT]

    def add_new(self, edges: list[Edge]) -> None:
        """Add edges that are not in the fit yet."""
        self.add_edges(edges, Terms.of(self.cache.terms(edges)))

    def project(self, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `activations`, `projections` and `overlaps` of `Correlations`."""
        activations, fitted = (
            self.cache.activation[nodes] @ self.maps.activations,
            self.terms.rank_one(),
        )
        overlaps = activations @ fitted.activations.T
        explained = (overlaps * self.weights) @ fitted.output_grads
        return activations, activations @ self.target[0] - explained, overlaps

    def test_exactly(
        self, found: Correlations, nodes: Tensor, row: Tensor, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return some edges' orthogonalized Gram matrix, and their products with the residual.

        Edge i is `tokens[i]` after `nodes[row[i]]`, and `found` is what `correlate(nodes)` gave.
        """
        grads = self.cache.output_grads(nodes[row], tokens) @ self.maps.output_grads
        gram = (found.activations @ found.activations.T)[row][:, row] * (grads @ grads.T)
        cross = found.overlaps[row] * (grads @ self.terms.rank_one().output_grads.T)
        return self.orthogonalized(gram, cross), (found.projections[row] * grads).sum(1)

    def correlate(self, nodes: Tensor) -> Correlations:
        """Test every token of the bag after each of these prefixes."""
        activations, projections, overlaps = self.project(nodes)
        product, energy = self._against_every_token(nodes, projections)
        # An edge with the same token after a similar prefix may already explain most of this one.
        lengths = activations.norm(dim=1, keepdim=True)
        cosines = overlaps / lengths / self.terms.rank_one().activations.norm(dim=1)
        columns = torch.tensor([self.column[token] for _, token in self.edges], dtype=torch.long)
        nearest = torch.zeros_like(product).scatter_reduce_(
            1, columns.expand(len(nodes), -1), cosines.clamp_(0, presets.MAX_COSINE), "amax"
        )
        energy = energy * lengths.square() * (1 - nearest.square()) + 1e-20
        z_score = product / energy.sqrt()
        return Correlations(activations, projections, overlaps, product, energy, z_score, nearest)

    def _against_every_token(self, nodes: Tensor, projections: Tensor) -> tuple[Tensor, Tensor]:
        """Return projection · δ and ‖δ‖² for each token of the bag.

        This is `PrefixCache.output_grads` multiplied out, as building each δ would fill the memory.
        """
        state, sigma = self.cache.norm.split(self.cache.hidden[nodes])
        expected, whiten = self.cache.expected[nodes], self.maps.output_grads
        along = (state @ self._rows.T - (state * expected).sum(1, keepdim=True)) / state.shape[1]
        state, expected = state @ whiten, expected @ whiten

        def times_u(vectors: Tensor) -> Tensor:
            return vectors @ self._white_rows.T - (vectors * expected).sum(1, keepdim=True)

        product = times_u(projections) - along * (projections * state).sum(1, keepdim=True)
        floor = presets.MIN_GRADIENT_ENERGY * self._white_rows.square().sum(1)
        energy = torch.cdist(expected, self._white_rows).square()
        energy += along * (along * state.square().sum(1, keepdim=True) - 2 * times_u(state))
        return product / sigma, energy.clamp(min=floor) / sigma.square()
