"""A pass of the pursuit: grow, select, subtract the exact gradients, and whiten what is left."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.fit import Fit
from fedsim.attacks.inversion.sparse.passes import State
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree
from fedsim.attacks.inversion.sparse.pursuit.first_tokens import (
    FirstTokens,
    energy_along,
    starts_to_try,
)
from fedsim.attacks.inversion.sparse.pursuit.fragments import edge_log_odds
from fedsim.attacks.inversion.sparse.pursuit.growth import Growth
from fedsim.attacks.inversion.sparse.pursuit.repair import repaired
from fedsim.attacks.inversion.sparse.pursuit.selection import select_records
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.least_squares import LeastSquares
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.terms import Terms
from fedsim.attacks.toolkit.whitening import LayerWhitening

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Problem:
    """What stays the same throughout a pursuit.

    Attributes:
        target: The gradient that the records should add up to.
        tree: The dictionary.
        first_tokens: Ranks first tokens. None under a prompt.
        sample: Terms like the late layers', from text that the model wrote.
        sample_gradients: Those texts' exact gradients, in all layers.
        measure: The first whitening. Progress is measured in it, so that passes can be compared.
        longest: The most tokens in a record.
    """

    target: Target
    tree: TermTree
    first_tokens: FirstTokens | None
    sample: Terms
    sample_gradients: Terms
    measure: LayerWhitening
    longest: int


@dataclass(frozen=True, kw_only=True)
class PursuitState(State):
    """The pursuit between two passes.

    Attributes:
        problem: What stays the same.
        gradients: The records' exact gradients.
        residual: What they leave of the target, in each layer.
        early_whitening: That of the early layers. `fit` has the late ones'.
        fit: The records' edges.
        expected: Each edge's weight, if the records are right.
        tried: How often the search has started from each first token and initial bigram.
        suspected: How often it has looked again at each prefix.
        ended: How many passes each record has lasted.
        log_odds: The latest for every edge that was fitted, by the tokens up to its end.
    """

    problem: Problem
    gradients: Terms
    residual: Sequence[Tensor]
    early_whitening: LayerWhitening
    fit: Fit
    expected: Tensor
    tried: Counter[TokenIds] = field(default_factory=Counter)
    suspected: Counter[TokenIds] = field(default_factory=Counter)
    ended: Counter[TokenIds] = field(default_factory=Counter)
    log_odds: Mapping[TokenIds, float] = field(default_factory=dict)


def start(target: Target, known: Sequence[TokenIds], *, longest: int) -> PursuitState:
    """Return the state before the first pass, with the `known` records if they explain much."""
    tree = target.tree()
    first_tokens, sample, gradients = _sampled(target, tree)
    if not target.low_snr and target.without_rescaling(gradients).low_snr:  # so those were noise
        first_tokens, sample, gradients = _sampled(replace(target, one_weight=False), tree)
    target = target.without_rescaling(gradients)
    problem = Problem(
        target,
        tree,
        first_tokens,
        sample,
        gradients,
        # Whitening by head shrinks the largest records, and would understate what they explain.
        LayerWhitening.of(sample, target.gradient[target.late_layers]),
        min(longest + len(target.prompt), target.model.max_length),
    )
    empty, records = _empty(problem), [ids for ids in known if len(ids) > 1]
    state = _with_records(empty, records) if records else empty
    if state.unexplained > presets.USELESS:
        return empty
    return replace(state, best=state.records, least=state.unexplained)


def one_pass(state: PursuitState, deadline: Deadline) -> PursuitState:
    """Look for new records, for the ends of the old ones, and where they seem to go wrong."""
    problem, suspects = state.problem, list[int]()
    target, tree = problem.target, problem.tree
    if state.unexplained < presets.MOSTLY_READ or state.stalls:
        state, suspects = _suspects(state)
    # At a low signal-to-noise ratio, a record that is given up may not be found again.
    if state.stalls % 2 and (state.unexplained < presets.MOSTLY_READ or not target.low_snr):
        state, suspects = _withdrawn(state, suspects)

    early = state.residual[target.early_layers]
    if not target.low_snr:
        heads = state.early_whitening.layers
        early = [matrix @ head.output_grads for matrix, (head,) in zip(early, heads, strict=True)]
    fit = copy(state.fit)
    stems, prefixes = starts_to_try(
        target, tree, problem.first_tokens, early, fit, state.records, state.tried
    )
    # Most records have ended, so a way on is sought only at every other pass.
    ended = state.ended + Counter(state.records)
    ends = tree.nodes_of([r for r in state.records if ended[r] % 2 and len(r) < problem.longest])
    starts = [*tree.nodes_of(prefixes), *_misfits(state)]
    growth = Growth(tree, fit, one_weight=target.one_weight, longest=problem.longest)
    lookahead = presets.LOOKAHEAD if target.low_snr or state.stalls else 0
    growth.run(starts, [*suspects, *ends], deadline, lookahead=lookahead)
    # Edges after a wrong prefix get too little weight, so the median would be too low.
    fit.estimate_unit_weight(fit.weights * fit.energies.sqrt() > presets.SIGNIFICANT_Z, 0.7)

    records = select_records(tree, fit, one_weight=target.one_weight)
    state = replace(state, fit=fit, ended=ended, tried=state.tried + Counter([*stems, *prefixes]))
    if state.unexplained > presets.MOSTLY_READ:
        state = replace(state, log_odds={**state.log_odds, **edge_log_odds(tree, fit)})
    state = _repaired(_with_records(state, records), deadline).counted()
    return replace(state, exhausted=bool(state.stalls) and state.least < presets.ROUNDING)


def _sampled(target: Target, tree: TermTree) -> tuple[FirstTokens | None, Terms, Terms]:
    """Let the model write after the likeliest first tokens, whose terms whitening must know."""
    if target.prompt:
        sample, texts = tree.sample([target.prompt])
        return None, sample, target.gradients(texts[: presets.EXACT_TEXTS_AFTER_PROMPT])
    first_tokens = FirstTokens(target, tree)
    sample, texts = tree.sample([(token,) for token in first_tokens.for_sample()])
    return first_tokens, sample, target.gradients(texts)


def _repaired(state: PursuitState, deadline: Deadline) -> PursuitState:
    if not (state.records and (first_tokens := state.problem.first_tokens)):
        return state
    whitening = LayerWhitening([*state.early_whitening.layers, *state.fit.whitening.layers])
    records = repaired(
        state.records,
        state.gradients,
        target=state.problem.target,
        first_tokens=first_tokens,
        whitening=whitening,
        residual=whitening.matrices(state.residual),
        unit_weight=state.fit.unit_weight,
        deadline=deadline,
    )
    return state if records == state.records else _with_records(state, records)


def _suspects(state: PursuitState) -> tuple[PursuitState, list[int]]:
    """Find the prefixes along whose inputs most is unexplained, and the ones before them.

    A wrong or missing token leaves its term there, even if it could not be proposed.
    """
    target, tree = state.problem.target, state.problem.tree
    within = {n for end in tree.nodes_of(state.records) for n in tree.paths[end][tree.given :]}
    if len(nodes := torch.tensor(sorted(within))) < presets.SUSPECTS:
        return state, nodes.tolist()
    energy = energy_along(tree.inputs(nodes), state.residual[target.late_layers], target.head_width)
    penalty = torch.tensor([state.suspected[tree.ids(node)] for node in nodes.tolist()])
    most = nodes[(energy - penalty).topk(presets.SUSPECTS).indices].tolist()
    found = dict.fromkeys(n for node in most for n in tree.paths[node][-2:])
    state = replace(state, suspected=state.suspected + Counter(map(tree.ids, most)))
    return state, [node for node in found if len(tree.paths[node]) < state.problem.longest]


def _withdrawn(state: PursuitState, suspects: list[int]) -> tuple[PursuitState, list[int]]:
    """Give up the records with the first suspects, and return their starts, to read anew.

    Two wrong records can hold the parts of a true one between them, and each blocks the other.
    """
    tree = state.problem.tree
    suspected = dict.fromkeys(
        record
        for ids in map(tree.ids, suspects)
        for record in state.records
        if len(ids) > tree.given and record[: len(ids)] == ids
    )
    stubs = [record for record in state.records if len(record) < tree.given + presets.STUB]
    gone = list(suspected)[: presets.WITHDRAWN] + stubs
    state = _with_records(state, [record for record in state.records if record not in gone])
    return state, tree.nodes_of([record[: tree.given + 1] for record in gone])


def _misfits(state: PursuitState) -> list[int]:
    """Return the prefixes around each edge whose weight is not that of its records."""
    tree, fit = state.problem.tree, state.fit
    error = (fit.weights - state.expected).abs()
    off = (error > presets.MISFIT * state.expected) & (error**2 * fit.energies > 2)
    edges = [edge for edge, marked in zip(fit.edges, off.tolist(), strict=True) if marked]
    nodes = dict.fromkeys(n for child in tree.extend(edges) for n in tree.paths[child][-3:])
    return [n for n in nodes if tree.given < len(tree.paths[n]) < state.problem.longest]


def _empty(problem: Problem) -> PursuitState:
    target, sample = problem.target, problem.sample
    late = target.gradient[target.late_layers]
    whitening = LayerWhitening.of(sample, late, head_width=target.head_width)
    return PursuitState(
        stopping=presets.LOW_SNR_PURSUIT if target.low_snr else presets.PURSUIT,
        problem=problem,
        gradients=problem.sample_gradients[:0],
        residual=target.gradient,
        early_whitening=_early_whitening(target, problem.sample_gradients, target.gradient),
        fit=Fit([], sample[:0], late, whitening, unit_weight=0),
        expected=torch.zeros(0),
    )


def _with_records(state: PursuitState, records: Sequence[TokenIds]) -> PursuitState:
    """Make these the guesses: subtract their exact gradients, and start a new fit."""
    problem, old = state.problem, state.fit
    target, tree, late = problem.target, problem.tree, problem.target.late_layers
    if not records:
        kept = "best", "least", "passes", "stalls", "tried", "suspected", "ended", "log_odds"
        return replace(_empty(problem), **{name: getattr(state, name) for name in kept})
    gradients = _looked_up(records, state.records, state.gradients, target.gradients)
    white = old.whitening.terms(gradients.layers(late))
    weights = LeastSquares(white, old.whitening.matrices(target.gradient[late])).weights.clamp(
        min=0
    )
    unit_weight = float(weights.quantile(0.6))
    # Until most is read, two guesses at one record may share its weight.
    if state.unexplained > presets.NEARLY_READ:
        unit_weight = old.unit_weight or unit_weight
    if target.one_weight:
        weights = torch.full_like(weights, unit_weight)
    residual = [g - e for g, e in zip(target.gradient, gradients.total(weights), strict=True)]

    by_edge: Counter[tuple[int, int]] = Counter()
    for last, weight in zip(tree.last_edges(records), weights.tolist(), strict=True):
        by_edge.update(dict.fromkeys(tree.edges_to(last, given=tree.given), weight))
    edges, expected = list(by_edge), torch.tensor(list(by_edge.values()))
    raw = _looked_up(edges, old.edges, old.raw, tree.edge_terms)
    like = Terms.join([problem.sample, raw, raw])
    whitening = LayerWhitening.of(like, residual[late], head_width=target.head_width)
    # The exact gradients stand in for their terms, which takes out what those leave out.
    update = [r + t for r, t in zip(residual[late], raw.total(expected), strict=True)]
    tree.keep_only(tree.nodes_of(records))
    return replace(
        state,
        records=records,
        unexplained=problem.measure.share(residual[late], of=target.gradient[late]),
        gradients=gradients,
        residual=residual,
        early_whitening=_early_whitening(target, gradients, residual),
        fit=Fit(edges, raw, update, whitening, unit_weight or old.unit_weight),
        expected=expected,
    )


def _early_whitening(
    target: Target, gradients: Terms, residual: Sequence[Tensor]
) -> LayerWhitening:
    early = target.early_layers
    return LayerWhitening.of(gradients.layers(early).by_part(), residual[early])


def _looked_up(
    keys: Sequence[Key], known: Sequence[Key], terms: Terms, compute: Callable[[list[Key]], Terms]
) -> Terms:
    """Return the terms of `keys`, and compute only those that are not among the `known` ones."""
    rows = {key: row for row, key in enumerate(known)}
    if new := [key for key in dict.fromkeys(keys) if key not in rows]:
        rows |= {key: len(known) + row for row, key in enumerate(new)}
        terms = Terms.join([terms, compute(new)])
    return terms[[rows[key] for key in keys]]
