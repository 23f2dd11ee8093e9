"""A pass over the known forms: fill each in once, and subtract the records that stand out."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from statistics import median

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fields.beam import Beam, Reading
from fedsim.attacks.inversion.sparse.fields.forms import Form, tokenize
from fedsim.attacks.inversion.sparse.fit import Fit
from fedsim.attacks.inversion.sparse.passes import State
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit.activations import record_terms
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.terms import Terms
from fedsim.attacks.toolkit.whitening import LayerWhitening
from fedsim.models.model import Example


@dataclass(frozen=True, kw_only=True)
class FieldsState(State):
    """The search between two passes. Its records stand with the surest first.

    Attributes:
        target: The gradient.
        beam: Fills in the forms.
        sample: Terms like the update's, from text that the model wrote.
        starts: The forms that may have another record, not yet filled in.
        fit: The records' edges.
        log_odds: Those of each record's fields.
    """

    target: Target
    beam: Beam
    sample: Terms
    starts: Sequence[Reading]
    fit: Fit
    log_odds: Mapping[TokenIds, float]


def start(target: Target, forms: Sequence[Form], patterns: Mapping[str, str]) -> FieldsState:
    """Return the state before the first pass."""
    model, tree = target.model, target.tree()
    prefixes, places = zip(*(tokenize(form, patterns, model) for form in forms), strict=True)
    sample, texts = tree.sample(prefixes)
    written, some = presets.PURSUIT_SAMPLE.length, texts[: presets.EXACT_TEXTS_AFTER_PROMPT]
    examples = [Example(ids, loss_from=len(ids) - written) for ids in some]
    gradients = record_terms(model, [layer.module for layer in target.late], examples)
    target = target.without_rescaling(gradients)
    # Whitened head by head, fewer forms stand out, and fewer fields are read.
    whitening = LayerWhitening.of(sample, target.gradient)
    return FieldsState(
        stopping=presets.FIELDS,
        target=target,
        beam=Beam(model, tree),
        sample=sample,
        starts=list(map(Reading, tree.nodes_of(prefixes), places)),
        fit=Fit([], sample[:0], target.gradient, whitening, unit_weight=0),
        log_odds={},
    )


def one_pass(state: FieldsState, deadline: Deadline) -> FieldsState:
    """Fill in each form. One that gives no new record has no more."""
    tree, fit, gradient = state.beam.tree, copy(state.fit), state.target.gradient
    starts, readings, log_odds = [], [], dict(state.log_odds)
    for start, reading in zip(state.starts, state.beam.fill(state.starts, fit), strict=True):
        if not reading or reading.log_odds <= presets.FIELD_LOG_ODDS:
            continue
        if (record := tree.record(reading.edges[-1])) not in state.log_odds:
            starts.append(start)
            readings.append(reading)
            log_odds[record] = reading.log_odds
    if not (edges := sorted({edge for r in readings for edge in r.edges} - set(fit.edges))):
        return replace(state, exhausted=True)

    fit.unit_weight = median(reading.product / reading.energy for reading in readings)
    fit.add_edges(edges, tree.edge_terms(edges))
    tree.keep_only([node for node, _ in fit.edges])
    raw = fit.raw
    left = [whole - part for whole, part in zip(gradient, raw.total(fit.weights), strict=True)]
    whitening = LayerWhitening.of(Terms.join([state.sample, raw, raw]), left)
    return replace(
        state,
        records=sorted(log_odds, key=lambda ids: -log_odds[ids]),
        unexplained=whitening.share(left, of=gradient),
        starts=starts,
        fit=Fit(fit.edges, raw, gradient, whitening, fit.unit_weight),
        log_odds=log_odds,
    ).counted()
