from dataclasses import replace

import pytest

from fedsim import Guess
from fedsim.attacks.inversion.sparse.passes import State, run_passes
from fedsim.attacks.inversion.sparse.presets import Stopping
from fedsim.attacks.toolkit import Deadline


@pytest.mark.parametrize(
    ("shares", "passes", "best"),
    [
        ([0.5, 1e-5, 0.0], 2, 2),  # explained
        ([0.5, 0.49, 0.6, 0.1], 3, 2),  # two stalls in a row
        ([0.5, 0.6, 0.2, 0.3, 0.1, 0.05], 5, 5),  # the most passes
        ([0.99, 0.97, 0.93, 0.93, 0.93], 5, 3),  # progress beside the little that is explained
    ],
)
def test_search_stops_by_its_rules_and_keeps_its_best_pass(shares, passes, best):
    def one_pass(state, deadline):
        return replace(
            state, records=[(state.passes + 1,)], unexplained=shares[state.passes]
        ).counted()

    first = State(stopping=Stopping(explained=1e-4, progress=0.1, patience=2))
    last = run_passes(one_pass, first, most=5, deadline=Deadline("", 60), answer=lambda _: Guess())
    assert (last.passes, last.best) == (passes, [(best,)])
