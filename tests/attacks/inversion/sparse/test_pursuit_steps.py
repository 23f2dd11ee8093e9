"""Each step of a pass on its own, on one update."""

from copy import copy

import pytest
import torch

from fedsim import load_model
from fedsim.attacks.inversion.sparse.pursuit import search
from fedsim.attacks.inversion.sparse.pursuit.growth import Growth
from fedsim.attacks.inversion.sparse.pursuit.selection import select_records
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit import Deadline

pytestmark = pytest.mark.slow

SHORT = "I hid the will."


@pytest.fixture(scope="module")
def seen(observe, texts):
    return observe(load_model(lora={"rank": 32}), [*texts[:3], SHORT])


@pytest.fixture(scope="module")
def records(seen, texts):
    return sorted(map(seen.model.encode, [*texts[:3], SHORT]))


@pytest.fixture(scope="module")
def empty(seen):
    with torch.no_grad():
        torch.manual_seed(0)
        return search.start(Target.of(seen), [], longest=32)


def test_true_records_leave_nothing_unexplained(empty, records):
    assert search._with_records(empty, records).counted().explained


def test_false_records_from_another_method_are_not_built_on(seen):
    state = search.start(Target.of(seen), [seen.model.encode("zebra quay")], longest=32)
    assert (state.records, state.unexplained) == ((), 1)


def test_growth_follows_records_from_their_starts_and_leaves_the_state_alone(empty, records):
    tree, fit = empty.problem.tree, copy(empty.fit)
    records = sorted(records, key=len)[1:]  # so short a record takes a second pass
    starts = tree.nodes_of([record[:2] for record in records])
    Growth(tree, fit, one_weight=True, longest=32).run(starts, [], Deadline("", 60))
    assert set(map(tree.record, fit.edges)) >= set(records)
    assert not empty.fit.edges


def test_selection_takes_whole_records_and_no_false_branch(empty, records):
    tree, fit = empty.problem.tree, copy(empty.fit)
    false = [(*records[0][:3], 77, 78), (*records[1], 79), (80, 81, 82)]
    edges = sorted(set(tree.edges_of([*records, *false])))
    fit.add_edges(edges, tree.edge_terms(edges))
    fit.unit_weight = float(fit.weights.median())
    assert sorted(select_records(tree, fit, one_weight=True)) == records


def test_wrong_first_token_is_repaired(seen, empty, records):
    true, false = map(seen.model.encode, (SHORT, SHORT.replace("I", "We")))
    wrong = [false if record == true else record for record in records]
    state = search._with_records(search._with_records(empty, records), wrong)
    assert search._repaired(state, Deadline("", 60)).records == records
