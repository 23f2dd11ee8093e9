"""A pass over the known forms: fill each in once, and subtract the records that stand out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fields.beam import FormGrower
from fedsim.attacks.inversion.sparse.fields.forms import Form, Place, token_text, tokenize
from fedsim.attacks.inversion.sparse.passes import State
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds

_LONGEST = 256  # tokens after the prompt, in case a field's pattern has no end


@dataclass(frozen=True, kw_only=True)
class FieldsState(State):
    """The search between two passes. Its records stand with the surest first.

    Attributes:
        grower: Reads what the records leave.
        starts: The forms that may have another record: each one's prefix, and the place after it.
        log_odds: Those of each record's fields.
    """

    grower: FormGrower
    starts: Sequence[tuple[TokenIds, Place]]
    log_odds: Mapping[TokenIds, float]


def start(target: Target, forms: Sequence[Form], patterns: Mapping[str, str]) -> FieldsState:
    """Return the state before the first pass."""
    starts = [tokenize(form, patterns, target.model) for form in forms]
    prefixes = [prefix for prefix, _ in starts]
    problem = Problem.of(target, longest=max(map(len, prefixes)) + _LONGEST, stems=prefixes)
    free = problem.grower(problem.target.gradient, (), unit_weight=0)
    free = replace(free, unit_weight=presets.FORM_WEIGHT * free.clear_weight(prefixes), ending=())
    grower = FormGrower(**vars(free), text=cache(partial(token_text, target.model)), places={})
    return FieldsState(stopping=presets.FIELDS, grower=grower, starts=starts, log_odds={})


def one_pass(state: FieldsState, deadline: Deadline) -> FieldsState:
    """Fill in each form. One that gives no new record has no more."""
    places = {(beam, prefix): place for beam, (prefix, place) in enumerate(state.starts)}
    grower = replace(state.grower, places=places)
    readings = grower.read([ids for ids, _ in state.starts], deadline, width=presets.FORM_BEAM)
    if not state.passes:  # another record's words can fill the fields of a form that is absent
        readings = [r for r in readings if r.score - r.log_odds > presets.FORM_LOG_ODDS]
    new = [
        r for r in readings if r.log_odds > presets.FORM_LOG_ODDS and r.ids not in state.log_odds
    ]
    log_odds = {**state.log_odds, **{reading.ids: reading.log_odds for reading in new}}
    return replace(
        state,
        records=sorted(log_odds, key=lambda ids: -log_odds[ids]),
        unexplained=grower.share_left(log_odds.values()),
        grower=grower.without([reading.ids for reading in new]),
        starts=[state.starts[reading.beam] for reading in new],
        log_odds=log_odds,
        exhausted=not new,
    ).counted()
