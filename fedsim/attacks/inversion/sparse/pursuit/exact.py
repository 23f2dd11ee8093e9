"""A pass where records can reproduce the update: cut back, read what is left, and choose.

The guesses' exact gradients are subtracted, so each one that is right makes the rest easier.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem
from fedsim.attacks.inversion.sparse.pursuit.repair import better_beginnings, joined
from fedsim.attacks.inversion.sparse.pursuit.selection import select_records
from fedsim.attacks.inversion.sparse.pursuit.starts import starts_to_try
from fedsim.attacks.inversion.sparse.pursuit.state import PursuitState
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds


@dataclass(frozen=True, kw_only=True)
class ExactState(PursuitState):
    """The search between two passes.

    Attributes:
        weights: Each record's in the update.
        clear_weight: That of the clearest tokens, before any record was known.
    """

    weights: Sequence[float] = ()
    clear_weight: float = 0

    @property
    def weighted(self) -> list[tuple[TokenIds, float]]:
        return list(zip(self.records, self.weights, strict=True))

    @property
    def unit_weight(self) -> float:
        """That of a usual record, or 0. Wrong tokens lower a weight, so it is above the median."""
        if not self.weights:
            return 0
        fitted = float(torch.tensor(self.weights).quantile(0.6))
        # At too low a weight any text fits, and so would lower it further.
        floored = self.problem.target.one_weight and self.unexplained > presets.MOSTLY_READ
        return max(fitted, presets.LEAST_OF_CLEAREST * self.clear_weight) if floored else fitted


def start(problem: Problem, known: Sequence[TokenIds]) -> ExactState:
    """Return the state before the first pass, with the `known` records if they explain much."""
    empty = ExactState(
        stopping=presets.LOW_SNR_PURSUIT if problem.target.low_snr else presets.PURSUIT,
        problem=problem,
    )
    state = _choosing(empty, [ids for ids in known if len(ids) > 1], unit_weight=0)
    if state.unexplained > presets.USELESS:
        return empty
    return replace(state, best=state.records, least=state.unexplained)


def one_pass(state: ExactState, deadline: Deadline) -> ExactState:
    """Look for new records, for the ends of the old ones, and where they seem to go wrong."""
    problem, prefixes = state.problem, _cut_back(state)
    kept = [(ids, w) for ids, w in zip(prefixes, state.weights, strict=True) if len(ids) > 2]
    residual = problem.residual(kept)
    grower = problem.grower(residual, state.records, unit_weight=state.unit_weight)
    stems, new = starts_to_try(problem, grower, residual, state.records, state.tried)
    if not grower.unit_weight:  # and if that was too high to read anything, a lower one
        grower = replace(grower, unit_weight=grower.clear_weight(new) / 2**state.stalls)
        state = replace(state, clear_weight=grower.unit_weight)
    starts, continued = list(dict.fromkeys([*prefixes, *new])), [ids for ids, _ in kept]
    readings = grower.read(starts, deadline, keep=problem.tree.nodes_of(continued))
    found = [
        reading.ids
        for reading, start in zip(readings, starts, strict=True)
        if reading.score > (0 if start in continued else presets.RECORD_SCORE)
    ]

    state = _choosing(state, [*state.records, *continued, *found], grower.unit_weight)
    repaired = [
        *joined([*state.records, *found], state.records),
        *better_beginnings(problem, state.weighted, deadline),
    ]
    state = _choosing(state, [*state.records, *repaired], state.unit_weight)
    problem.forget_all_but(state.records)
    cuts = [ids for ids in prefixes if ids not in state.records]
    tried = state.tried + Counter([*stems, *new, *cuts])
    state = replace(state, tried=tried, readings=[*state.readings, *readings]).counted()
    return replace(state, exhausted=state.stalls > 1 and state.least < presets.ROUNDING)


def _cut_back(state: ExactState) -> list[TokenIds]:
    """Return the prefix of each record that stays subtracted. The rest of it is read again.

    A record is cut a little before its first doubtful token. Each cut adds noise for the others,
    so the most doubtful come first, and half of all tokens stay.
    """
    cuts = []
    for row, doubts in enumerate(state.problem.doubts(state.weighted, state.unit_weight)):
        prefixes = [state.records[row][: max(n - presets.MARGIN, 2)] for n in range(len(doubts))]
        doubts = doubts / torch.tensor([1.0 + state.tried[prefix] for prefix in prefixes]).sqrt()
        if (most := float(doubts.max())) > presets.DOUBT or state.stalls:
            first = int((doubts >= min(most, max(presets.DOUBT, most / 2))).nonzero()[0])
            cuts.append((most, row, prefixes[first]))
    kept, tokens, freed = list(state.records), sum(map(len, state.records)), 0
    # While little is explained, the time is better spent on new records than on long old ones.
    allowed = tokens * (2 * (1 - state.unexplained) + state.stalls / 4)
    for _, row, prefix in sorted(cuts, reverse=True):
        if freed < tokens / 2 and (more := freed + len(kept[row]) - len(prefix)) <= allowed:
            kept[row], freed = prefix, more
    return kept


def _choosing(state: ExactState, candidates: Sequence[TokenIds], unit_weight: float) -> ExactState:
    """Return the state whose records are those candidates that best explain the update."""
    if not (candidates := list(dict.fromkeys(candidates))):
        return state
    white, update = state.problem.measured(candidates), state.problem.update
    least = presets.LEAST_RECORD_WEIGHT * unit_weight
    chosen = select_records((white @ white.T).double(), (white @ update).double(), least)
    left = update - torch.tensor(list(chosen.values())) @ white[list(chosen)]
    return replace(
        state,
        records=[candidates[row] for row in chosen],
        weights=list(chosen.values()),
        unexplained=float(left.square().sum() / update.square().sum()),
    )
