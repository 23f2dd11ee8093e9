"""Where records may start: their first token, and the one after it.

Every later token attends to the first positions, so their gradient at the values is several times
that of any other. In the first blocks, what a layer reads there depends on the token alone. So the
update has unusual energy along that token's input, which Capon's estimator measures.

At a low rank, or after several steps, those blocks have a low signal-to-noise ratio. They then only
narrow down the first token, and the second is judged by its term in the last blocks. So is the
first token of a response. Its prompt has no terms and stays unknown, but a term depends mostly on
the last few tokens, so responses can be read after a stand-in prompt.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fit import Fit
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
        self.pool = torch.zeros(0, dtype=torch.long)
        self.pool_inputs = [torch.zeros(0, module.in_features) for module in self._modules]

    def for_sample(self) -> list[int]:
        """Return first tokens like the batch's, before anything is known."""
        target, count = self._target, presets.PURSUIT_SAMPLE.texts
        if target.low_snr:
            return self._prior.topk(count).indices.tolist()
        return self.best(target.gradient[target.early_layers], Counter(), count)

    def best(self, residual: Sequence[Tensor], tried: Counter[TokenIds], count: int) -> list[int]:
        """Return the likeliest first tokens, given the early layers' residual."""
        energy, width = self.energy(residual), self._target.head_width
        if self._target.low_snr:
            prior = self._prior - presets.FIRST_TOKEN_TRIED * _tries(tried, [()], len(energy))[0]
            self._enlarge_pool(energy + prior)
            energy = energy_along(self.pool_inputs, residual, width).clamp(max=presets.MOST_ENERGY)
            scores = presets.SLOPE_WEIGHT * energy + prior[self.pool]
        else:
            self._enlarge_pool(energy)
            scores = standardized(energy[self.pool])
            if deeper := len(self._modules) - 1:
                scores += deeper * energy_along(self.pool_inputs[1:], residual[1:], width)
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

    def _enlarge_pool(self, scores: Tensor) -> None:
        count = presets.POOL_GROWTH if len(self.pool) else self._target.starts.pool
        new = scores.index_fill(0, self.pool, -torch.inf).argsort(descending=True)
        if len(new := new[: min(count, len(scores) - len(self.pool))]):
            inputs = last_inputs(self._target.model, self._modules, new[:, None])
            self.pool = torch.cat([self.pool, new])
            self.pool_inputs = [*map(torch.cat, zip(self.pool_inputs, inputs, strict=True))]


def starts_to_try(
    target: Target,
    tree: TermTree,
    first_tokens: FirstTokens | None,
    early: Sequence[Tensor],
    fit: Fit,
    records: Sequence[TokenIds],
    tried: Counter[TokenIds],
) -> tuple[list[TokenIds], list[TokenIds]]:
    """Return some stems, each a first token or the prompt, and prefixes of one token more.

    Args:
        target: The layers.
        tree: The prefixes.
        first_tokens: Ranks first tokens. None under a prompt.
        early: The early layers' residual.
        fit: The late layers'.
        records: The guesses so far.
        tried: How often each stem and each such prefix has been returned.
    """
    preset, stems, taken = target.starts, [target.prompt], set()
    if first_tokens:
        firsts = [
            *first_tokens.best(early, tried, presets.FIRST_TOKENS),
            *(record[0] for record in records),
        ]
        stems, taken = [(token,) for token in dict.fromkeys(firsts)], {r[:2] for r in records}
    nodes, residual = torch.tensor(tree.nodes_of(stems)), fit.residual()
    priors, rank = tree.log_probabilities(nodes), torch.arange(len(stems))[:, None]
    slopes = standardized(tree.slopes(nodes, fit.whitening.direction(residual)))
    penalty = preset.tried * _tries(tried, stems, priors.shape[1])
    if first_tokens and not target.low_snr:
        rough, tokens = (0.7 * priors + 1.5 * (slopes + first_tokens.energy(early))).topk(
            preset.judged
        )
        bigrams = torch.stack([torch.tensor(stems).expand_as(tokens), tokens], 2).flatten(0, 1)
        scores = (
            2.5 * first_tokens.bigram_energy(bigrams, early).view_as(tokens)
            + 0.5 * rough
            - 0.1 * rank
        )
    else:
        tokens = (presets.SLOPE_WEIGHT * slopes + priors - penalty).topk(preset.judged).indices
        scores = (
            _gains(tree, fit, residual, nodes, tokens) + priors.gather(1, tokens) / 2 - rank.log1p()
        )
    order = (scores - penalty.gather(1, tokens)).flatten().argsort(descending=True).tolist()
    prefixes = [
        (*stem, token) for stem, row in zip(stems, tokens.tolist(), strict=True) for token in row
    ]
    chosen, seconds = [], Counter[int]()
    for prefix in (prefixes[place] for place in order if prefixes[place] not in taken):
        seconds[prefix[-1]] += 1
        if seconds[prefix[-1]] <= presets.STEMS_FOR_A_TOKEN:
            chosen.append(prefix)
    return stems[: presets.FIRST_TOKENS], chosen[: preset.grown]


def _gains(
    tree: TermTree, fit: Fit, residual: Sequence[Tensor], nodes: Tensor, tokens: Tensor
) -> Tensor:
    """Return the log-likelihood ratio of each token's own term, at its best weight."""
    gains = []
    for few, theirs in zip(nodes.split(4), tokens.split(4), strict=True):
        white = fit.whitening.terms(tree.layer_terms(few, theirs))
        gains.append(
            white.products(residual).clamp(min=0) ** 2 / white.dot(white).clamp(min=1e-20) / 2
        )
    return torch.cat(gains).view_as(tokens)


def _tries(tried: Counter[TokenIds], stems: Sequence[TokenIds], vocabulary: int) -> Tensor:
    """Return how often each token has been tried after each stem."""
    tries, rows = torch.zeros(len(stems), vocabulary), {stem: n for n, stem in enumerate(stems)}
    for prefix, count in tried.items():
        if prefix[:-1] in rows:
            tries[rows[prefix[:-1]], prefix[-1]] = count
    return tries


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
