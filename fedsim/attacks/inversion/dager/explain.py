"""The span check's two tests, laid open: which token stood where, and what follows which prefix."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fedsim.attacks.base import Observation
from fedsim.attacks.toolkit.blocks import run_tree
from fedsim.attacks.toolkit.layers import input_span
from fedsim.attacks.toolkit.prefix_tree import PrefixTree, TokenIds
from fedsim.attacks.toolkit.span_tokens import pair_distances
from fedsim.core.errors import NotApplicable
from fedsim.core.excerpt import Candidate, Excerpt, SpanTests, TestedSentence, draw_update
from fedsim.core.results import Sentence, Target
from fedsim.models.families.base import Decoder

_MOST_SENTENCES, _MOST_TOKENS = 3, 160  # more would not fit on a screen
# To show what an unused token looks like.
_DECOYS = (" water", " music", " dog", " blue", " school", " house")


@torch.no_grad()
def excerpt_of(observation: Observation, target: Target, found: Sequence[Sentence]) -> Excerpt:
    """Draw an update's longest rows, and repeat the tests around sentences that were `found`."""
    model, picture, spans = observation.model, None, None
    with suppress(NotApplicable):  # it is frozen, or in a family whose layers are not known
        rows = observation.require(model.adapter.embedding, part="the token embedding")
        picture = draw_update(rows[: len(model.tokenizer)].numpy())
    with suppress(NotApplicable):
        spans = _span_tests(observation, list(dict.fromkeys(s.ids for s in found if s.ids)))
    return Excerpt(target=target, picture=picture, spans=spans)


def _span_tests(observation: Observation, found: list[TokenIds]) -> SpanTests | None:
    if not (found and (span := input_span(observation, 0, "attention_in"))):
        return None
    model, shown = observation.model, found[:_MOST_SENTENCES]
    while shown[1:] and sum(map(len, shown)) > _MOST_TOKENS:
        shown.pop()
    longest = min(max(map(len, shown)), _MOST_TOKENS, model.max_length)
    used = {token for ids in found for token in ids}
    in_order = dict.fromkeys(ids[n] for n in range(longest) for ids in shown if n < len(ids))
    decoys = (model.tokenizer.encode(word, add_special_tokens=False) for word in _DECOYS)
    tokens = [*in_order, *[ids[0] for ids in decoys if len(ids) == 1 and ids[0] not in used][:3]]
    distances = pair_distances(model, span, torch.tensor(tokens), positions=longest)
    return SpanTests(
        rank=span.rank,
        width=len(span.null),
        by_position=model.adapter.positions is not None,
        tokens=tokens,
        distances=[list(map(_rounded, row)) for row in distances.expand(-1, longest).tolist()],
        sentences=_continuations(observation, shown, found, longest),
    )


def _continuations(
    observation: Observation, shown: list[TokenIds], found: list[TokenIds], longest: int
) -> list[TestedSentence]:
    """After each prefix, try every token that one of the sentences has at that position."""
    model = observation.model
    options = [dict.fromkeys(ids[n] for ids in shown if n < len(ids)) for n in range(longest)]
    # A last token is predicted, and never read, so it is in no span.
    inputs = {ids: ids[: len(ids) - (model.task == "causal_lm")][:longest] for ids in shown}
    tree, kept = PrefixTree(), {ids[: end + 1] for ids in found for end in range(len(ids))}
    nodes = {
        ids: [tree.nodes_of([(*read[:n], t) for t in options[n]]) for n in range(len(read))]
        for ids, read in inputs.items()
    }
    deep = isinstance(model.adapter, Decoder) and len(model.adapter.blocks) > 1
    if not (deep and tree.edges and (span := input_span(observation, 1, "attention_in"))):
        return [TestedSentence(ids=ids, candidates=[]) for ids in shown]
    distances = span.distance(run_tree(model.decoder, tree, blocks=(0, 1)).attention.layer_input)

    def candidate(node: int) -> Candidate:
        ids, distance = tree.ids(node), _rounded(float(distances[node]))
        return Candidate(token=ids[-1], distance=distance, kept=ids in kept)

    return [
        TestedSentence(ids=ids, candidates=[list(map(candidate, tried)) for tried in places])
        for ids, places in nodes.items()
    ]


def _rounded(distance: float) -> float:
    return float(f"{max(distance, 0):.2g}")
