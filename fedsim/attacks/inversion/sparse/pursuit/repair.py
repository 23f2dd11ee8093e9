"""Edits of whole records, which the beam cannot make as it reads from left to right."""

from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from itertools import product

import torch

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem, Weighted
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.terms import Terms

_FIRSTS = 2  # each costs two exact gradients
_END, _BEGINNING = 6, 16  # tokens. A reading finds its record within the second, and runs into it


def joined(beginnings: Sequence[TokenIds], records: Sequence[TokenIds]) -> Iterator[TokenIds]:
    """Yield beginnings that go on as a record does, from a place where the two agree.

    A reading stops where it meets a record that is subtracted, even if that one starts wrongly.
    Or the two run side by side for a while, and the record goes further.
    """
    for first, second in product(beginnings, records):
        if first[:2] == second[:2]:
            continue
        tail = first[-_END:]
        start, place, size = SequenceMatcher(None, tail, second[:_BEGINNING]).find_longest_match()
        if size >= 2:
            yield first[: len(first) - len(tail) + start] + second[place:]
        elif runs := _shared_runs(first, second):
            start, place, _ = runs[-1]
            if len(second) - place > len(first) - start + presets.PHRASE:
                yield first[:start] + second[place:]


def without_rereadings(records: Sequence[TokenIds]) -> list[TokenIds]:
    """Drop each record that mostly repeats a longer one. Neither is quite right, so both fit.

    A common start does not count, as a template or a system prompt gives one to all records.
    """
    kept: list[TokenIds] = []
    for ids in sorted(records, key=len, reverse=True):
        runs = (_shared_runs(ids, other) for other in kept)
        shared = (sum(run.size for run in each if run.a or run.b) for each in runs)
        if max(shared, default=0) < len(ids) / 2:
            kept.append(ids)
    return kept


def _shared_runs(first: TokenIds, second: TokenIds) -> list[Match]:
    runs = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return [run for run in runs if run.size >= presets.PHRASE]


def better_beginnings(
    problem: Problem, weighted: Weighted, deadline: Deadline
) -> Iterator[TokenIds]:
    """Yield records with another first token, one more or one less, where another fits better.

    The last blocks accept the rest of a record after almost any start. The early ones do not. The
    gradient at the first position comes mostly from the later tokens, so it is kept, and only what
    the layers read there is changed.
    """
    if not (first_tokens := problem.first_tokens):
        return
    early, records = problem.target.early_layers, [ids for ids, _ in weighted]
    residual = problem.residual(weighted)
    for (ids, weight), terms in zip(weighted, problem.gradients(records), strict=True):
        if not deadline.left():
            return
        first = terms.layers(early)[:, :1]
        own = first.total(torch.tensor([weight]))
        left = [matrix + part for matrix, part in zip(residual[early], own, strict=True)]
        whitening = problem.whitening(left, (), early)
        pairs = zip(first.inputs, first_tokens.pool_inputs, strict=True)
        inputs = [torch.cat([x[0], pool])[:, None] for x, pool in pairs]
        swapped = Terms(inputs, [g.expand(len(inputs[0]), -1, -1) for g in first.grads])
        products, energies = whitening.compare(
            whitening.terms(swapped), whitening.update(left)[None]
        )
        fits = products.sum(1) / energies.sum(1).sqrt()
        best, places = fits[1:].topk(_FIRSTS)
        if firsts := set(first_tokens.pool[places[best > fits[0]]].tolist()) - {ids[0]}:
            edits = [ids[1:], *((token, *kept) for token in firsts for kept in (ids[1:], ids))]
            yield from (edit for edit in edits if len(edit) > 1 and edit[0] != edit[1])
