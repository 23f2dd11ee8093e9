"""Where to start reading: a record's first token, its *stem*, and the one after it.

The first blocks show both. At a low rank, or after several steps, they only narrow down the first,
and the second is judged by its term in the last blocks. So are both tokens of a response. Its
prompt has no terms and stays unknown. But a term depends mostly on the last few tokens, so
responses can be read after a blank prompt.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.beam import Grower
from fedsim.attacks.inversion.sparse.pursuit.first_tokens import tries_after
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem
from fedsim.attacks.toolkit.prefix_tree import TokenIds


def starts_to_try(
    problem: Problem,
    grower: Grower,
    residual: Sequence[Tensor],
    records: Sequence[TokenIds],
    tried: Counter[TokenIds],
) -> tuple[list[TokenIds], list[TokenIds]]:
    """Return some stems, and the best prefixes of one token more.

    Args:
        problem: The update.
        grower: Reads the late layers' residual.
        residual: That of all layers.
        records: The guesses so far. Others may share their stems.
        tried: How often each stem and each such prefix has been returned.
    """
    target, first_tokens = problem.target, problem.first_tokens
    early = residual[target.early_layers]
    if first_tokens:
        firsts = first_tokens.best(early, tried, presets.STEMS, low_snr=target.low_snr)
        new: list[TokenIds] = [(token,) for token in firsts]
    else:
        new = _ranked(*_by_terms(grower, [target.prompt], tried, presets.FIRST_OF_RESPONSE))
        new = new[: presets.STEMS]
    stems = list(dict.fromkeys([*new, *(ids[: len(target.prompt) + 1] for ids in records)]))
    if first_tokens and not target.low_snr:
        priors, slopes, tries = _rough(grower, stems, tried)
        rough = 0.7 * priors + 1.5 * (slopes + first_tokens.energy(early))
        rough, tokens = rough.topk(presets.CLEAR_STARTS.judged)
        bigrams = torch.stack([torch.tensor(stems).expand_as(tokens), tokens], 2).flatten(0, 1)
        scores = 2.5 * first_tokens.bigram_energy(bigrams, early).view_as(tokens) + 0.5 * rough
        scores -= 0.1 * torch.arange(len(stems))[:, None]
        scores -= presets.CLEAR_STARTS.tried * tries.gather(1, tokens)
        prefixes, count = _ranked(stems, tokens, scores), presets.CLEAR_STARTS.grown
    else:
        prefixes = _ranked(*_by_terms(grower, stems, tried, presets.LOW_SNR_STARTS.judged))
        count = presets.LOW_SNR_STARTS.grown
    chosen, seconds = [], Counter[int]()
    # With rotary positions, a first token twice has the same states as once.
    for prefix in (ids for ids in prefixes if ids[-1] != ids[-2]):
        seconds[prefix[-1]] += 1
        if seconds[prefix[-1]] <= presets.STEMS_FOR_A_TOKEN:
            chosen.append(prefix)
    return new, chosen[:count]


def _rough(
    grower: Grower, stems: Sequence[TokenIds], tried: Counter[TokenIds]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return every token's ln p after each stem, its slope, and how often it was tried there."""
    nodes = torch.tensor(grower.tree.nodes_of(stems))
    priors = grower.tree.log_probabilities(nodes)
    return priors, grower.slopes(nodes), tries_after(stems, tried, priors.shape[1])


def _by_terms(
    grower: Grower, stems: Sequence[TokenIds], tried: Counter[TokenIds], count: int
) -> tuple[Sequence[TokenIds], Tensor, Tensor]:
    """Return the stems, some tokens after each, and their log-odds at their terms' best weights."""
    priors, slopes, tries = _rough(grower, stems, tried)
    penalty = presets.LOW_SNR_STARTS.tried * tries
    tokens = (presets.SLOPE_WEIGHT * slopes + priors - penalty).topk(count).indices
    products, energies = grower.weigh(torch.tensor(grower.tree.nodes_of(stems)), tokens)
    scores = products.clamp(min=0) ** 2 / energies / 2 + (priors / 2 - penalty).gather(1, tokens)
    return stems, tokens, scores - torch.arange(len(stems))[:, None].log1p()


def _ranked(stems: Sequence[TokenIds], tokens: Tensor, scores: Tensor) -> list[TokenIds]:
    rows = zip(stems, tokens.tolist(), strict=True)
    prefixes = [(*stem, token) for stem, row in rows for token in row]
    return [prefixes[place] for place in scores.flatten().argsort(descending=True).tolist()]
