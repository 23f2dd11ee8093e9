"""The first tokens of records, which are never predicted and so have no term.

Every later token attends to the first positions, so their gradient at the values is several times
that of any other. In the first blocks, what a layer reads there depends on the token alone. So the
update has unusual energy along that token's input, which Capon's estimator measures.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree, standardized
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit.activations import last_inputs
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.whitening import inverse_root
from fedsim.models.model import Model

_ENDINGS = "That was all.\n", "it was a good day .\nso that was all .\n"  # with capitals, and not
_BIGRAM_BLOCKS = 6  # deeper ones cost as much, and add little


def _prior(model: Model, tree: TermTree) -> Tensor:
    """Return how likely each token is to start a sentence, in nats."""
    endings = torch.tensor(tree.nodes_of([model.encode(text) for text in _ENDINGS]))
    prior = tree.log_probabilities(endings).logsumexp(0).clamp(max=presets.MOST_FIRST_PRIOR)
    texts = model.tokenizer.batch_decode(torch.arange(len(prior))[:, None])
    words = torch.tensor([any(map(str.isalnum, text)) for text in texts])
    return prior.where(words, prior - presets.PUNCTUATION_PENALTY)


def _in_rows(model: Model, a: nn.Linear, update: Tensor) -> Tensor:
    """Return the nats for each token from how much of its input lies among the rows of A's update.

    Those inputs have the model's whole width, and so tell tokens apart even after steps of Adam.
    """
    every_token = torch.arange(len(model.parameter(model.adapter.head)))[:, None]
    (inputs,) = last_inputs(model, [a], every_token)
    white = inverse_root(inputs.T @ inputs, 1)
    rows = torch.linalg.qr((update @ white).T).Q
    shares = (normalize(inputs @ white, dim=1) @ rows).square().sum(1)
    z_scores = standardized(shares.clamp(min=1e-30).log())
    return presets.SLOPE_WEIGHT * (z_scores - presets.CLEAR_IN_ROWS).clamp(min=0)


class FirstTokens:
    """Ranks first tokens by the early layers. Only the first of those is run on every token.

    Attributes:
        pool: The tokens that passed it so far.
        pool_inputs: What each early layer reads from them.
    """

    def __init__(self, target: Target, tree: TermTree) -> None:
        self._target, self._prior = target, _prior(target.model, tree)
        self._modules = [layer.module for layer in target.early]
        every_token = torch.arange(len(self._prior))[:, None]
        self._vocabulary = last_inputs(target.model, self._modules[:1], every_token)
        if target.first_a:
            self._prior += _in_rows(target.model, *target.first_a)
        self.pool = torch.zeros(0, dtype=torch.long)
        self.pool_inputs = [torch.zeros(0, module.in_features) for module in self._modules]

    def usual(self) -> list[TokenIds]:
        """Return the tokens with which text most often starts, each as a prefix."""
        return [(token,) for token in self._prior.topk(presets.SAMPLE_TEXTS).indices.tolist()]

    def best(
        self, residual: Sequence[Tensor], tried: Counter[TokenIds], count: int, *, low_snr: bool
    ) -> list[int]:
        """Return the likeliest first tokens, given the early layers' residual."""
        energy, width = self.energy(residual), self._target.head_width
        if low_snr:
            prior = (
                self._prior - presets.FIRST_TOKEN_TRIED * tries_after([()], tried, len(energy))[0]
            )
            self._enlarge_pool(energy + prior, presets.LOW_SNR_STARTS.pool)
            energy = energy_along(self.pool_inputs, residual, width).clamp(max=presets.MOST_ENERGY)
            scores = presets.SLOPE_WEIGHT * energy + prior[self.pool]
        else:
            self._enlarge_pool(energy, presets.CLEAR_STARTS.pool)
            scores = standardized(energy[self.pool])
            if len(self._modules) > 1:
                scores += energy_along(self.pool_inputs[1:], residual[1:], width)
        return self.pool[scores.topk(count).indices].tolist()

    def energy(self, residual: Sequence[Tensor]) -> Tensor:
        """Return the first layer's energy along each token, at any position."""
        return energy_along(self._vocabulary, residual, self._target.head_width)

    def bigram_energy(self, bigrams: Tensor, residual: Sequence[Tensor]) -> Tensor:
        """Return the deeper early layers' energy along what they read from each second token."""
        if len(self._modules) == 1:
            return torch.zeros(len(bigrams))
        inputs = last_inputs(self._target.model, self._modules[:_BIGRAM_BLOCKS], bigrams)
        return energy_along(inputs[1:], residual[1:], self._target.head_width)

    def _enlarge_pool(self, scores: Tensor, at_first: int) -> None:
        count = presets.POOL_GROWTH if len(self.pool) else at_first
        new = scores.index_fill(0, self.pool, -torch.inf).argsort(descending=True)
        if len(new := new[: min(count, len(scores) - len(self.pool))]):
            inputs = last_inputs(self._target.model, self._modules, new[:, None])
            self.pool = torch.cat([self.pool, new])
            self.pool_inputs = [*map(torch.cat, zip(self.pool_inputs, inputs, strict=True))]


def energy_along(inputs: Sequence[Tensor], residual: Sequence[Tensor], head_width: int) -> Tensor:
    """Return how much energy layers' residuals have along each input, in standard deviations."""
    scores = []
    for vectors, matrix in zip(inputs, residual, strict=False):
        # A few first tokens fill a low rank, but they weigh differently in each attention head.
        heads = matrix.split(head_width, 1) if len(matrix) < presets.CLEAR_RANK else [matrix]
        usual, *here = (
            (vectors @ inverse_root(moments, 1e-4)).square().sum(1).log()
            for moments in (vectors.T @ vectors, *(head @ head.T for head in heads))
        )
        scores.append(standardized(usual - torch.stack(here).mean(0)))
    return standardized(torch.stack(scores).sum(0))


def tries_after(stems: Sequence[TokenIds], tried: Counter[TokenIds], vocabulary: int) -> Tensor:
    """Return how often each token has been tried after each stem."""
    tries, rows = torch.zeros(len(stems), vocabulary), {stem: n for n, stem in enumerate(stems)}
    for prefix, count in tried.items():
        if prefix[:-1] in rows:
            tries[rows[prefix[:-1]], prefix[-1]] = count
    return tries
