"""A pass where no records can reproduce the update: after steps of Adam, or with prompts unknown.

Even the true records then leave most of it, so their exact gradients settle nothing, and a record
that is subtracted still shows after another prefix. Readings are therefore judged by their own
log-odds, and of those that share their words only the best is kept.
"""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.beam import Grower
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem
from fedsim.attacks.inversion.sparse.pursuit.reading import Reading
from fedsim.attacks.inversion.sparse.pursuit.starts import starts_to_try
from fedsim.attacks.inversion.sparse.pursuit.state import PursuitState
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds


@dataclass(frozen=True, kw_only=True)
class RoughState(PursuitState):
    """Its `grower` reads the whole update."""

    grower: Grower


def start(problem: Problem) -> RoughState:
    """Return the state before the first pass."""
    grower = problem.grower(problem.target.gradient, (), unit_weight=0)
    return RoughState(stopping=presets.LOW_SNR_PURSUIT, problem=problem, grower=grower)


def one_pass(state: RoughState, deadline: Deadline) -> RoughState:
    """Look for new records, or now and then read the known ones again in wider beams."""
    problem, grower, prompt = state.problem, state.grower, state.problem.target.prompt
    stems: list[TokenIds] = []
    if state.records and not (state.passes + 1) % presets.REREAD_EVERY:
        starts = _other_starts(state)
        readings = grower.read(starts, deadline, width=presets.REREAD_WIDTH)
    else:
        rest = grower.without(state.records)
        stems, starts = starts_to_try(
            problem, rest, problem.target.gradient, state.records, state.tried
        )
        if not grower.unit_weight:
            usual = presets.USUAL_OF_CLEAREST * grower.clear_weight(starts)
            grower = rest = replace(grower, unit_weight=usual)
        readings = rest.read(starts, deadline)
    readings = [*state.readings, *readings]
    chosen = _distinct(piece for reading in readings for piece in reading.pieces(prompt))
    return replace(
        state,
        grower=grower,
        readings=readings,
        records=[piece.ids for piece in chosen],
        unexplained=grower.share_left(piece.log_odds for piece in chosen),
        exhausted=not chosen and state.passes >= presets.PURSUIT.patience,
        tried=state.tried + Counter([*stems, *starts]),
    ).counted()


def _other_starts(state: RoughState) -> list[TokenIds]:
    """Return for each record the start that has been tried least, of its own and a few like it."""
    prompt, starts = state.problem.target.prompt, []
    stems = [ids for ids in state.tried if len(ids) == len(prompt) + 1]
    for ids in state.records:
        body = ids[len(prompt) :]
        like = [
            prompt + body[:2],
            prompt + body[1:3],
            *((*random.choice(stems), t) for t in body[:3]),
        ]
        starts += [prompt + body[:2], min(like[1:], key=state.tried.__getitem__)]
    return list(dict.fromkeys(starts))


def _distinct(pieces: Iterable[Reading]) -> list[Reading]:
    """Return the best pieces, but none whose evidence is mostly for a better one's tokens."""
    chosen: list[Reading] = []
    for piece in sorted(pieces, key=lambda piece: -piece.log_odds):
        read = zip(piece.ids[-len(piece.gains) :], piece.gains, strict=True)
        support = [(token, gain) for token, gain in read if gain > 0]
        shared = (sum(gain for token, gain in support if token in other.ids) for other in chosen)
        if max(shared, default=0) < sum(gain for _, gain in support) / 2:
            chosen.append(piece)
    return chosen
