"""The read-out at its simplest and slowest: orthogonal matching pursuit over a prefix tree.

The last MLP's update is Σ w a δᵀ, with one rank-one term for each predicted token. The activation a
depends on a prefix, and the output gradient δ on the prefix and the token after it. So each edge of
the tree of prefixes has a term that the server can compute. Take the edge whose term best matches
what is unexplained, fit all weights again, offer the edges that leave its end, and repeat.

The method is fedsim's own. This version is for one step of SGD on a few records. The built-in
`readout` adds many edges at once, looks past faint ones, and adapts its whitening.

    fedsim run configs/leak.yaml --set attacks=attacks/reference_readout.py:ReferenceReadout \
        --set clients.batch_size=2
"""

import torch
from torch import Tensor

from fedsim import Attack, Guess, NotApplicable, Observation, Sentence
from fedsim.attacks.toolkit import (
    ROOT,
    Deadline,
    PrefixCache,
    RankOneTerms,
    Whitening,
    layer_update,
)


class ReferenceReadout(Attack):
    """Recover sentences by adding the best edge of the prefix tree, one at a time."""

    tokens: int = 64
    """How many tokens to build from: those whose embedding rows moved most."""
    min_z: float = 8.0
    """Stop when no edge stands this many standard deviations above the rest of the update."""
    seconds: float = 120
    """The time after which it answers with what it has."""

    def run(self, observation: Observation) -> Guess:
        model, deadline = observation.model, Deadline("reference_readout", self.seconds)
        layer = layer_update(observation, -1, "mlp_out")
        if model.task != "causal_lm" or layer is None or layer.projection is not None:
            raise NotApplicable("it needs a language model whose last MLP is trained")
        rows = observation.require(model.adapter.embedding, part="the token embedding")
        bag = rows.norm(dim=1).topk(self.tokens).indices
        cache = PrefixCache(model, bag)

        def edges_from(nodes: list[int]) -> list[tuple[int, int]]:
            return [(node, token) for node in nodes for token in bag.tolist()]

        # A first token is never predicted and so has no term. Any may start a record.
        edges = edges_from(cache.extend(edges_from([ROOT])))
        # Similar prefixes have nearly parallel terms. Whitening makes them nearly orthogonal.
        axes = Whitening.like(cache.terms(edges))
        whitening = axes.scaled_to_unit_variance(layer.update)
        residual = target = whitening.matrix(layer.update)
        terms = whitening.terms(cache.terms(edges))

        chosen: list[int] = []
        weights = torch.zeros(0)
        while residual.norm() > 0.01 * target.norm() and deadline.left():
            z_scores = correlations(terms, residual, self.tokens) / residual.std()
            if not z_scores.max() > self.min_z:
                break
            chosen.append(best := int(z_scores.argmax()))
            taken = RankOneTerms(*(part[chosen] for part in terms))
            weights = least_squares(taken, target)
            residual = target - taken.total(weights)
            edges += (onward := edges_from(cache.extend([edges[best]])))
            new = whitening.terms(cache.terms(onward))
            terms = RankOneTerms(*map(torch.cat, zip(terms, new, strict=True)))

        # True edges all have one weight, and a wrong one loses its own once they are all in.
        found = zip(chosen, weights, strict=True)
        kept = {cache.record(edges[index]) for index, w in found if w > weights.max() / 8}
        records = sorted(kept - {ids[:-1] for ids in kept})
        return Guess(
            sequences=tuple(Sentence(ids=ids, text=model.decode(ids)) for ids in records),
        )


def correlations(terms: RankOneTerms, residual: Tensor, per_prefix: int) -> Tensor:
    """Return aᵀ R δ / (‖a‖ ‖δ‖) for each term. A prefix's edges stand together, and share a."""
    activations, output_grads = terms
    unit = torch.nn.functional.normalize
    projections = unit(activations[::per_prefix]) @ residual
    return (projections.repeat_interleave(per_prefix, dim=0) * unit(output_grads)).sum(1)


def least_squares(terms: RankOneTerms, target: Tensor) -> Tensor:
    """Return the terms' best weights. The inner product of two terms is (a₁ · a₂)(δ₁ · δ₂)."""
    activations, output_grads = (part.double() for part in terms)
    gram = (activations @ activations.T) * (output_grads @ output_grads.T)
    return torch.linalg.solve(gram, (activations @ target.double() * output_grads).sum(1)).float()
