"""Exact gradient inversion by a subspace test.

A linear layer's gradient is a sum of outer products of its inputs and its output gradients, so its
columns span those inputs while they number fewer than its width. A candidate prefix whose
activation lies in that span was in the batch.

Petrov, Dimitrov, Baader, Müller and Vechev, "DAGER: Exact Gradient Inversion for Large Language
Models", NeurIPS 2024, https://arxiv.org/abs/2405.15586. Unlike the paper, we set thresholds from
the noise floor, find the tokens by one nearest-neighbor query, filter prefixes on the first
attention output before any deeper layer runs, and read the last tokens from the last MLP, which
also checks the result.
"""

import math

import torch
from pydantic import Field
from torch import Tensor

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.inversion.dager.encoder_dropout import link_tokens
from fedsim.attacks.inversion.dager.encoder_search import assemble_records
from fedsim.attacks.inversion.dager.last_token import Reconstruction, finish_sentences
from fedsim.attacks.inversion.dager.last_token_lora import finish_adapted_sentences
from fedsim.attacks.inversion.dager.prefix_search import PrefixSearch
from fedsim.attacks.inversion.dager.tree import SpanTree
from fedsim.attacks.tokens.bag import longest_record
from fedsim.attacks.tokens.embedding_rows import EmbeddingTokens
from fedsim.attacks.toolkit.causes import distortions, why_no_span
from fedsim.attacks.toolkit.deadline import Deadline, offer, time_left
from fedsim.attacks.toolkit.guesses import guess_of
from fedsim.attacks.toolkit.layers import input_span, is_trained
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.span_tokens import TOLERANCE, span_tokens
from fedsim.attacks.toolkit.subspace import InputSpan
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess
from fedsim.models.families.base import Encoder, Role
from fedsim.models.lora import has_lora

_MOST_ATTEMPTS = 6
_LINKING_SECONDS = 600  # as for the other searches. Sixteen short records take under 100
_NOTHING = Reconstruction((), complete=False)


class SpanCheck(Attack):
    """Recover sentences exactly while they hold fewer tokens than the model is wide."""

    follows_device = True

    tolerance: float = Field(TOLERANCE, gt=1)
    """How many times its expected noise a prefix may lie outside the spans, at first."""

    def run(self, observation: Observation) -> Guess:
        model = observation.model
        if not is_trained(observation, 0, "attention_in"):
            raise NotApplicable("the first block's attention is frozen, or missing from the update")
        if isinstance(model.adapter, Encoder) and model.frame != 2:
            raise NotApplicable("an encoder's records must stand between two special tokens")
        token_span = input_span(observation, 0, "attention_in")
        if token_span is None:
            return _without_span(observation, ())
        if isinstance(model.adapter, Encoder) and (
            guess := _through_dropout(observation, token_span)
        ):
            return guess
        bag = span_tokens(model, token_span, tolerance=self.tolerance)
        if not model.tied and model.adapter.embedding in observation.update:
            # These rows show even a record whose gradient is too faint for the span.
            rows = torch.tensor(EmbeddingTokens().run(observation).tokens, dtype=torch.long)
            bag = torch.cat([bag, rows]).unique()

        offer(Guess(tokens=tuple(bag.tolist()), sequences=()))
        found = self._sentences(observation, token_span, bag) if len(bag) else _NOTHING
        if found is None:
            return _without_span(observation, tuple(bag.tolist()))
        tokens = {token for sentence in found.sentences for token in sentence.ids}
        return Guess(
            tokens=tuple(sorted(tokens if found.complete else tokens.union(bag.tolist()))),
            sequences=found.sentences,
            note="" if found.complete else _incomplete(observation),
            status="finished" if found.complete else "not_covered",
        )

    def _sentences(
        self, observation: Observation, token_span: InputSpan, bag: Tensor
    ) -> Reconstruction | None:
        model = observation.model
        if isinstance(model.adapter, Encoder):
            return assemble_records(observation, token_span, bag, tolerance=self.tolerance)
        if is_trained(observation, 0, "attention_out"):
            prefilter = input_span(observation, 0, "attention_out")
            if prefilter and (found := self._by_first_block(observation, bag, prefilter)):
                return found
            deeper = _deeper_spans(observation, "mlp_in") if prefilter else {}
        else:  # as under LoRA
            prefilter, deeper = None, _deeper_spans(observation, "attention_in")
        if not (prefilter or deeper):
            return None
        search = PrefixSearch(model, bag, prefilter, deeper)
        found = _finish(observation, self._prefixes(search), wide=False)
        if found.complete or distortions(observation):
            return found
        wider = _finish(observation, self._wide_prefixes(observation, search), wide=True)
        return wider if wider.complete or wider.unexplained < found.unexplained / 2 else found

    def _wide_prefixes(self, observation: Observation, search: PrefixSearch) -> SpanTree:
        model, longest = observation.model, min(2 * search.rank, observation.model.max_length)
        if known := longest_record(observation):  # no layer reads a language model's last token
            longest = known - 1 if model.task == "causal_lm" else known
        # As many prefixes as the last MLP is wide would explain any update.
        room = (
            model.adapter.blocks[-1]["mlp_out"][0].get_parameter("weight").numel()
            // model.network.config.hidden_size
            // 2
        )
        most = search.most if has_lora(model.network) else min(5 * search.rank, room)
        return search.grow_widely(self.tolerance, longest=longest, most=most)

    def _by_first_block(
        self, observation: Observation, bag: Tensor, prefilter: InputSpan
    ) -> Reconstruction | None:
        """Try without the deeper blocks, which a small and clean update does not need."""
        if distortions(observation) or not (span := input_span(observation, 0, "mlp_in")):
            return None
        search = PrefixSearch(observation.model, bag, prefilter, {(0, "mlp_in"): span})
        if len(tree := search.grow(self.tolerance)[0]) != search.rank:
            return None
        found = finish_sentences(observation, tree)
        return found if found.complete else None

    def _prefixes(self, search: PrefixSearch) -> SpanTree:
        """Search for the tolerance at which the prefixes are as many as the span's rank.

        True prefixes miss by more than the noise once weights drift over several local steps.
        False ones miss by less when a record's gradient is faint, which tilts the span.
        """
        rank, tolerance = search.rank, self.tolerance
        best, too_strict, too_loose = SpanTree(), 1.0, math.inf
        for _ in range(_MOST_ATTEMPTS):
            tree, nearest_miss = search.grow(tolerance)
            if len(tree) == search.most:
                too_loose = tolerance
            else:
                best, too_strict = tree, nearest_miss
            if len(best) >= rank or too_strict * 1.2 >= too_loose or not time_left():
                break
            if math.isfinite(too_loose):
                tolerance = math.sqrt(too_strict * too_loose)
            else:  # far from the rank, take large steps
                tolerance = too_strict * (1.5 if len(best) > 0.8 * rank else 8)
        return best


def _finish(observation: Observation, tree: SpanTree, *, wide: bool) -> Reconstruction:
    if tree and has_lora(observation.model.network) and observation.model.task == "causal_lm":
        return finish_adapted_sentences(observation, tree)
    return finish_sentences(observation, tree, wide=wide)


def _through_dropout(observation: Observation, token_span: InputSpan) -> Guess | None:
    deadline = Deadline("span_check", _LINKING_SECONDS)
    if not (records := link_tokens(observation, token_span, deadline)):
        return None
    note = "The clients used dropout, so no sentence can be verified."
    return guess_of(observation.model, records, note=note)


def _without_span(observation: Observation, tokens: TokenIds) -> Guess:
    note = f"The update shows no low-rank span, because {why_no_span(observation)}."
    return Guess(tokens=tokens, sequences=(), note=note, status="not_covered")


def _incomplete(observation: Observation) -> str:
    causes = distortions(observation)
    if not is_trained(observation, -1, "mlp_out") and not has_lora(observation.model.network):
        causes.append("the last block's MLP is frozen")
    because = f", because {' and '.join(causes)}" if causes else ""
    return f"The sentences found do not explain the whole update{because}."


def _deeper_spans(observation: Observation, role: Role) -> dict[tuple[int, Role], InputSpan]:
    """Return the input spans of up to three early blocks, avoiding the first if possible."""
    count = len(observation.model.adapter.blocks)
    if role == "attention_in":  # the first block's input knows nothing of the prefix
        usable = range(1, count)[:3]
    else:  # a classifier's last MLP has a gradient only where a record ends
        usable = range(count - (observation.model.task == "classification"))[:4][-3:]
    spans = {(index, role): input_span(observation, index, role) for index in usable}
    return {place: span for place, span in spans.items() if span}
