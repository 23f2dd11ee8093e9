"""FILM: recover the batch's tokens, and let the global model put them in order.

After the tokens, it never looks at the update again. So it reads only what the model finds natural,
which is more once the model has trained on the clients' text.

Gupta, Huang, Zhong, Gao, Li and Chen, "Recovering Private Text in Federated Learning of Language
Models", NeurIPS 2022, https://arxiv.org/abs/2205.08514. Ours takes the tokens from `tokens/bag.py`,
which also reads a tied embedding, where the paper's code takes them from the plain text. It makes
several sentences by penalizing the token pairs that earlier ones used.
"""

import math
import random
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from transformers import DynamicCache

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.tokens.bag import longest_record, read_bag
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.layers import next_token_model
from fedsim.attacks.toolkit.permutations import move_phrases, swap_two
from fedsim.attacks.toolkit.prefix_cache import PrefixCache
from fedsim.attacks.toolkit.prefix_tree import ROOT, TokenIds
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess, Sentence
from fedsim.models.model import Example, Model
from fedsim.models.per_sample_gradients import per_sample_gradients

_USUAL_LENGTH = 40
_SURE = 0.99  # the tokens that went missing after fine-tuning all had a chance above 0.998
_MOST_FIRST_TOKENS = 128
_SHOWN_TOKENS = 12
_STOPS = (".", "?", "!")


class Film(Attack):
    """Order the tokens by beam search with the global model as a prior, then reorder them."""

    sentences: PositiveInt | None = None
    """How many to make. Unset: the batch size if that is known, or else one."""
    beam: PositiveInt = 32
    """The width of the beam."""
    repeat_penalty: NonNegativeFloat = 4.0
    """Taken from the log-probability for each pair of tokens that was used before."""
    edits: NonNegativeInt = 200
    """Phrase reorderings to try on each sentence, and then as many token edits."""
    beta: NonNegativeFloat = 1.0
    """The weight of the gradient's norm beside the perplexity."""
    seconds: PositiveFloat = 600
    """The CPU time for reordering, after which sentences stay as the beam left them."""

    def run(self, observation: Observation) -> Guess:
        model = observation.model
        next_token_model(observation)
        if (bag := read_bag(observation)) is None:
            raise NotApplicable("no trained layer shows the tokens")
        if not len(tokens := bag.used):
            return Guess(tokens=(), sequences=())
        length = longest_record(observation) or min(_USUAL_LENGTH, model.max_length)
        tokens = _with_sure_tokens(model, tokens, length)
        count = self.sentences or (observation.hints.batch_size or 1) * len(
            observation.contributors
        )

        cache, records = PrefixCache(model, tokens), list[TokenIds]()
        for _ in range(count):
            records.append(self._search(model, cache, tokens, length, earlier=records))
        deadline, searched = Deadline("film", self.seconds), records[0]
        for index, record in enumerate(records):
            records[index] = self._reorder(model, record, tokens.tolist(), deadline)
            deadline.report(f"reordered {index + 1} of {count} sentences")
        return Guess(
            tokens=tuple(tokens.tolist()),
            sequences=tuple(Sentence(ids=ids, text=model.decode(ids)) for ids in records),
            note=_stages(model, tokens.tolist(), searched, records[0]),
        )

    def _search(
        self, model: Model, cache: PrefixCache, bag: Tensor, length: int, *, earlier: list[TokenIds]
    ) -> TokenIds:
        """Return the likeliest sentence of a given length that starts with a capital."""
        tokens = bag.tolist()
        column = {token: index for index, token in enumerate(tokens)}
        said = Counter(pair for record in earlier for pair in pairwise((ROOT, *record)))
        steps = [(ROOT, token) for token in _first_tokens(model, tokens)]
        scores = -self.repeat_penalty * torch.tensor([float(said[step]) for step in steps])
        with ExitStack() as stack:
            for _ in range(length - 1):
                nodes = stack.enter_context(cache.approximate(steps))
                total = scores[:, None] + cache.log_probabilities(torch.tensor(nodes), bag)
                for row, ids in enumerate(map(cache.ids, nodes)):
                    for (before, after), uses in (said + Counter(pairwise(ids))).items():
                        if before == ids[-1]:
                            total[row, column[after]] -= self.repeat_penalty * uses
                scores, best = total.flatten().topk(min(self.beam, total.numel()))
                steps = [(nodes[i // len(tokens)], tokens[i % len(tokens)]) for i in best.tolist()]
            return (*cache.ids(steps[0][0]), steps[0][1])

    def _reorder(
        self, model: Model, record: TokenIds, bag: list[int], deadline: Deadline
    ) -> TokenIds:
        """Keep each random change that makes the sentence look more like training text."""
        if not (self.edits and deadline.left()):
            return record
        costs = {record: self._cost(model, record)}
        # The beam fills the longest length, so a sentence may have ended sooner.
        stops = [n + 1 for n, token in enumerate(record) if model.decode([token]).strip() in _STOPS]
        for attempt in range(-len(stops), 2 * self.edits):
            if not deadline.left():
                break
            if attempt < 0:
                candidate = record[: stops[attempt]]
            else:
                candidate = move_phrases(record) if attempt < self.edits else _edit(record, bag)
            if len(candidate) > 1 and candidate not in costs and len(candidate) <= model.max_length:
                costs[candidate] = self._cost(model, candidate, to_beat=costs[record])
                record = min(record, candidate, key=costs.__getitem__)
        return record

    def _cost(self, model: Model, record: TokenIds, *, to_beat: float = math.inf) -> float:
        """Perplexity + β ‖∇θ L‖. Both are low for text that the model has trained on."""

        def mean_loss() -> Tensor:
            total, count = model.losses([Example(record)])
            return total / count

        # Most candidates lose on their perplexity alone, and need no backward pass.
        if (perplexity := float(mean_loss().exp())) >= to_beat or not self.beta:
            return perplexity
        trained = [parameter for parameter in model.network.parameters() if parameter.requires_grad]
        with torch.enable_grad():
            _, gradients = per_sample_gradients(model.network, trained, mean_loss)
        energy = sum(float(gradient.squared_norms()) for gradient in gradients.values())
        return perplexity + self.beta * energy**0.5


def _first_tokens(model: Model, bag: list[int]) -> list[int]:
    return [token for token in bag if model.decode([token])[:1].isupper()] or bag


def _with_sure_tokens(model: Model, bag: Tensor, length: int) -> Tensor:
    """Add the tokens that the model is sure of, as it writes on from each first token.

    A token that is predicted with certainty has no loss, and so leaves no trace in the update. The
    better a model knows a sentence, the more of it is therefore missing from the bag.
    """
    newest = torch.tensor(_first_tokens(model, bag.tolist())[:_MOST_FIRST_TOKENS])
    past, found = DynamicCache(), [bag]
    for position in range(1, length):
        seen = torch.ones(len(newest), position, dtype=torch.long)
        output = model.network(newest[:, None], attention_mask=seen, cache=past, use_cache=True)
        chances = output.logits[:, -1].softmax(1)
        best = chances.max(1)
        newest = best.indices.where(sure := best.values > _SURE, bag[chances[:, bag].argmax(1)])
        found.append(newest[sure])
    return torch.cat(found).unique()


def _stages(model: Model, bag: list[int], searched: TokenIds, reordered: TokenIds) -> str:
    """Show the first sentence as each stage left it."""
    words = " ".join(model.decode([token]).strip() for token in bag[-_SHOWN_TOKENS:])
    return (
        f"Stage 1 found {len(bag)} tokens: {'… ' * (len(bag) > _SHOWN_TOKENS)}{words}. "
        f"Stage 2, the beam search, gave “{model.decode(searched)}”. Stage 3, reordering, gave "
        f"“{model.decode(reordered)}”."
    )


def _edit(record: TokenIds, bag: list[int]) -> TokenIds:
    """Swap two tokens, delete one, or insert one from the bag."""
    place = random.randrange(len(record))
    before, after = record[:place], record[place:]
    return random.choice(
        (swap_two(record), before + after[1:], (*before, random.choice(bag), *after))
    )
