"""A pass of the read-out, in coordinates that suit what is still unexplained."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, replace
from statistics import median

import torch
from torch import Tensor

from fedsim.attacks.base import Observation
from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.passes import State
from fedsim.attacks.inversion.sparse.readout.decode import (
    EdgePath,
    choose_paths,
    drop_duplicate_paths,
)
from fedsim.attacks.inversion.sparse.readout.dictionary import ClosedFormFit
from fedsim.attacks.inversion.sparse.readout.growth import grow
from fedsim.attacks.inversion.sparse.readout.head_prior import HeadPrior
from fedsim.attacks.inversion.sparse.readout.initial_bigrams import InitialBigrams
from fedsim.attacks.inversion.sparse.readout.local_edits import local_edits, with_usual_ending
from fedsim.attacks.inversion.sparse.readout.surrogate import surrogate
from fedsim.attacks.tokens.bag import Bag
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.optimizers import looks_like_signs, working_response
from fedsim.attacks.toolkit.prefix_cache import PrefixCache
from fedsim.attacks.toolkit.prefix_tree import ROOT, TokenIds
from fedsim.attacks.toolkit.terms import RankOneTerms
from fedsim.attacks.toolkit.unit_weight import common_unit, most_records
from fedsim.attacks.toolkit.whitening import Whitening
from fedsim.models.model import Model


@dataclass(frozen=True)
class Problem:
    """What the read-out is given.

    Attributes:
        observation: All that the server sees.
        update: The last MLP's, shape (MLP width, width).
        bag: The tokens to build from.
        longest: The most tokens in a record.
    """

    observation: Observation
    update: Tensor
    bag: Bag
    longest: int


@dataclass(frozen=True, kw_only=True)
class ReadoutState(State):
    """The read-out between two passes.

    Attributes:
        problem: What it was given.
        bigrams: Proposes records' first two tokens.
        sample: Terms like the update's, from text that the model wrote.
        measure: The first whitening. Progress is measured in it, so that passes can be compared.
        placed: Whether the weights at which the client took its gradients have been chosen.
        gradient: The update, or under Adam the current estimate of its gradient.
        axes: The principal axes of the terms.
        fit: The edges so far.
        paths: The edges of each record.
    """

    problem: Problem
    bigrams: InitialBigrams
    sample: RankOneTerms
    measure: Whitening
    placed: bool
    gradient: Tensor
    axes: Whitening
    fit: ClosedFormFit
    paths: Sequence[EdgePath] = ()


def start(problem: Problem, model: Model, known: Sequence[TokenIds]) -> ReadoutState:
    """Return the state before the first pass, with the records that are already `known`."""
    observation, tokens = problem.observation, problem.bag.possible
    cache = PrefixCache(model, tokens)
    sample, states = _sample(cache, tokens, min(presets.SAMPLED_LENGTH, model.max_length))
    gradient = problem.update / problem.update.abs().max()
    if looks_like_signs(problem.update):
        gradient = working_response(problem.update, torch.zeros_like(gradient), _sizes(sample))
    rows = observation.update.get(model.adapter.head)
    head = None if rows is None else HeadPrior(rows[tokens], states)
    axes = Whitening.like(sample)
    measure = axes.scaled_to_unit_variance(gradient)
    one_gradient = (observation.hints.local_steps, observation.hints.optimizer) == (1, "sgd")
    state = ReadoutState(
        stopping=presets.READOUT,
        problem=problem,
        bigrams=InitialBigrams(model, problem.bag, head),
        sample=sample,
        measure=measure,
        placed=one_gradient or model is not observation.model,
        gradient=gradient,
        axes=axes,
        fit=(fit := ClosedFormFit(cache, problem.bag, [], gradient, measure, unit_weight=0)),
    )
    _add_records(state, filter(set(tokens.tolist()).issuperset, known))
    if not fit.edges:
        return state
    # False records have weights near 0, and at such a weight any text would fit.
    if (fit.weights / fit.errors).median() < presets.SIGNIFICANT_Z:
        return replace(state, fit=ClosedFormFit(cache, problem.bag, [], gradient, measure, 0))
    fit.unit_weight = float(fit.weights.median())
    return _pruned(state)


def one_pass(state: ReadoutState, deadline: Deadline) -> ReadoutState:
    """Try new initial bigrams, follow them and the old ones, and keep what has weight."""
    before, problem = sorted(state.records), state.problem
    if before and not state.placed:
        moved = surrogate(problem.observation, state.fit, state.records)
        state = start(problem, moved, before) if moved else replace(state, placed=True)
    state = replace(state, fit=(fit := copy(state.fit)))
    fine = state.unexplained < presets.NEARLY_DONE
    proposed = state.bigrams.propose(fit, first=not state.passes, widely=fine)
    bigrams, weight = state.bigrams.rank_by_lookahead(fit, proposed, deadline)
    if not fit.unit_weight:
        if weight <= 0:
            return replace(state, exhausted=True)
        fit = ClosedFormFit(fit.cache, problem.bag, [], state.gradient, state.measure, weight)
        state = replace(state, fit=fit)

    late = fine or (state.stalls and state.passes > 1)
    thresholds = presets.SECOND_PASS if state.passes else presets.FIRST_PASS
    if late:
        thresholds = presets.FINE if fine else presets.STALLED
    grow(fit, state.bigrams.head, bigrams, thresholds, problem.longest, deadline)
    if late and deadline.left():
        _add_records(state, local_edits(fit, state.bigrams.certain))
    state = _pruned(state)
    return replace(state, exhausted=bool(state.stalls) and sorted(state.records) == before)


def finish(state: ReadoutState, deadline: Deadline) -> ReadoutState:
    """Drop every edge that is in no record, carry on from the records' ends, and count repeats."""
    if not state.paths:
        return state
    for _ in range(2):
        state = _pruned(state)
        grow(state.fit, state.bigrams.head, [], presets.FIRST_PASS, state.problem.longest, deadline)
    _add_records(state, with_usual_ending(state.records))
    state = _pruned(state)
    fit, paths = state.fit, list(state.paths)
    # Where most records are repeated, the median edge is not one record's.
    weights, most = fit.by_edge(fit.weights), most_records(state.problem.observation)
    taken = [weights[edge] for edge in {edge for path in paths for edge in path}]
    if state.explained and (unit := common_unit(taken, distinct=len(paths), most=most)):
        fit.unit_weight = unit
        paths = choose_paths(fit)
    return _with_paths(state, drop_duplicate_paths(paths, fit.counts()))


def clear_records(state: ReadoutState) -> list[TokenIds]:
    """Return the records whose edges stand out from the noise."""
    z_scores = state.fit.by_edge(state.fit.weights / state.fit.errors)
    medians = (median(z_scores[edge] for edge in path) for path in state.paths)
    return [ids for ids, z in zip(state.records, medians, strict=True) if z > presets.CLEAR_Z]


def on_remainder(state: ReadoutState) -> ReadoutState:
    """Return the first state of a new search, in what the records leave and at any weight."""
    fit = state.fit
    rest = state.gradient - fit.raw.rank_one().total(fit.weights)
    empty = ClosedFormFit(fit.cache, state.problem.bag, [], rest, state.measure, unit_weight=0)
    return replace(state.restarted(), gradient=rest, fit=empty, paths=())


def _add_records(state: ReadoutState, records: Iterable[TokenIds]) -> None:
    fit = state.fit
    edges = fit.cache.edges_of([ids for ids in records if len(ids) <= state.problem.longest])
    fit.add_new(sorted(set(edges) - set(fit.edges)))


def _with_paths(state: ReadoutState, paths: list[EdgePath]) -> ReadoutState:
    return replace(state, paths=paths, records=[state.fit.cache.record(p[-1]) for p in paths])


def _pruned(state: ReadoutState) -> ReadoutState:
    """Decode the records, forget the other edges, and whiten for what is left."""
    fit, cache, gradient = state.fit, state.fit.cache, state.gradient
    if signs := looks_like_signs(state.problem.update):
        gradient = _from_signs(state)
    left = state.measure.matrix(gradient - fit.raw.rank_one().total(fit.weights)).square().mean()
    # The share of wrong signs grows as the root of what is missing.
    unexplained = float(left) ** 2 if signs else float(left)
    state = replace(_with_paths(state, choose_paths(fit)), unexplained=unexplained).counted()

    # An edge after a wrong prefix cancels most of the true one, which helps to find the rest.
    # Once progress stalls, it is in the way.
    approximate = [] if state.stalls else fit.strong_edges()
    edges = sorted({*approximate, *(edge for path in state.paths for edge in path)})
    terms, axes, weights = cache.terms(edges), state.axes, fit.by_edge(fit.weights)
    if state.passes <= presets.ADAPTING_PASSES and unexplained > presets.NEARLY_DONE:
        axes = Whitening.like(RankOneTerms(*map(torch.cat, zip(terms, state.sample, strict=True))))
    rest = gradient - terms.total(torch.tensor([weights.get(edge, 0.0) for edge in edges]))
    whitening = axes.scaled_to_unit_variance(rest + presets.FIT_PRECISION * gradient)
    firsts = (node for node, (parent, _) in cache.edges.items() if parent == ROOT)
    cache.keep_only([*firsts, *cache.known(fit.edges), *(node for node, _ in edges)])
    fit = ClosedFormFit(cache, state.problem.bag, edges, gradient, whitening, fit.unit_weight)
    return replace(state, gradient=gradient, axes=axes, fit=fit)


def _from_signs(state: ReadoutState) -> Tensor:
    """Estimate the gradient anew from Adam's signs and the edges so far, and fit them to it."""
    fit = state.fit
    terms, before = fit.raw.rank_one(), fit.weights
    if not (strong := before > presets.STRONG_COUNT * fit.unit_weight).any():
        return state.gradient
    sizes = _sizes(state.sample).hypot(_sizes(RankOneTerms(*(part[strong] for part in terms))))
    for _ in range(presets.SCORING_STEPS):
        gradient = working_response(state.problem.update, terms.total(fit.weights), sizes)
        fit.refit(fit.whitening.matrices([gradient]))
    gradient /= (fit.weights / before)[strong].median()  # signs have no scale, so it would drift
    fit.refit(fit.whitening.matrices([gradient]))
    return gradient


def _sizes(terms: RankOneTerms) -> Tensor:
    """Return the root mean square of each entry over the terms."""
    return terms.entry_sizes() / len(terms.activations) ** 0.5


def _sample(cache: PrefixCache, bag: Tensor, length: int) -> tuple[RankOneTerms, Tensor]:
    """Return the terms of text that the model writes with the bag, and its later states."""
    generator = torch.Generator(bag.device).manual_seed(0)
    tokens = bag[torch.randint(len(bag), (presets.SAMPLED_RECORDS,), generator=generator)]
    edges, terms, states = [(ROOT, token) for token in tokens.tolist()], [], []
    with ExitStack() as stack:
        for _ in range(length):
            rows = torch.tensor(nodes := stack.enter_context(cache.approximate(edges)))
            chances = cache.log_probabilities(rows, bag).softmax(1)
            tokens = bag[chances.multinomial(1, generator=generator)[:, 0]]
            edges = list(zip(nodes, tokens.tolist(), strict=True))
            terms.append(cache.terms(edges))
            states.append(cache.norm(cache.hidden[rows]))
    return RankOneTerms(*map(torch.cat, zip(*terms, strict=True))), torch.cat(states[1:])
