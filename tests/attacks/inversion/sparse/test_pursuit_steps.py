"""Each step of a pass on its own, on one update."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from fedsim import load_model
from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit import exact
from fedsim.attacks.inversion.sparse.pursuit.beam import _Phrases
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem
from fedsim.attacks.inversion.sparse.pursuit.reading import Reading
from fedsim.attacks.inversion.sparse.pursuit.repair import (
    better_beginnings,
    joined,
    without_rereadings,
)
from fedsim.attacks.inversion.sparse.pursuit.selection import select_records
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.inversion.sparse.pursuit.whitening import HeadWhitening
from fedsim.attacks.toolkit import Deadline, Terms

SHORT = "I hid the will."


@pytest.fixture(autouse=True)
def _as_attacks_run():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def seen(observe, texts):
    return observe(load_model(lora={"rank": 32}), [*texts[:3], SHORT])


@pytest.fixture(scope="module")
def records(seen, texts):
    return list(map(seen.model.encode, [*texts[:3], SHORT]))


@pytest.fixture(scope="module")
def problem(seen):
    with torch.no_grad():
        torch.manual_seed(0)
        return Problem.of(Target.of(seen), longest=32)


@pytest.fixture
def grower(problem, records):
    weight = exact.start(problem, records).unit_weight
    return problem.grower(problem.target.gradient, (), unit_weight=weight)


def test_true_records_are_chosen_among_false_ones_and_leave_nothing(problem, records):
    false = [(*records[0][:3], 77, 78), (*records[1], 79), records[2][:-1], (80, 81, 82)]
    state = exact.start(problem, [*false, *records])
    assert sorted(state.records) == sorted(records)
    assert state.explained


def test_false_records_from_another_method_are_not_built_on(seen, problem):
    state = exact.start(problem, [seen.model.encode("zebra quay")])
    assert (state.records, state.unexplained) == ((), 1)


def test_beam_follows_records_from_their_starts_and_stops_at_their_ends(grower, records):
    readings = grower.read([ids[:2] for ids in records], Deadline("", 60))
    assert [reading.ids for reading in readings] == records


@pytest.mark.download
def test_beam_recovers_from_a_stray_word(observe, texts):
    model = load_model("HuggingFaceTB/SmolLM2-135M", lora={"rank": 32})
    note = "The spare key to the garden shed is under the old piano in the hall."
    with torch.enable_grad():
        seen = observe(model, [note, *texts[:7]])
    target = Target.of(seen, early_layers=False)
    problem = Problem.of(target, longest=32, stems=[model.encode("The")])
    grower = problem.grower(problem.target.gradient, (), unit_weight=0)
    grower = replace(grower, unit_weight=grower.clear_weight([model.encode("The spare")]))
    (reading,) = grower.read([model.encode("The spare key to the old")], Deadline("", 600))
    assert "shed is under the old piano in the hall" in model.decode(reading.ids)


def test_reading_goes_on_as_a_longer_one_that_it_runs_beside():
    short, long = (*range(1, 30), 77, 78), (90, 91, *range(4, 60))
    assert list(joined([short, long], [short, long])) == [tuple(range(1, 60))]


def test_of_two_readings_of_one_record_the_longer_stays():
    short, long, other = (*range(1, 30), 77), (90, *range(4, 60)), (*range(1, 9), *range(70, 90))
    assert without_rereadings([short, other, long]) == [long, other]


def test_records_that_share_a_long_prompt_all_stay():
    records = [(*range(40), *range(start, start + 9)) for start in (100, 200, 300)]
    assert without_rereadings(records) == records


def test_beginning_is_joined_to_a_record_that_starts_wrongly():
    beginning, late, other = (1, 2, 3, 4, 5, 90), (70, 71, 4, 5, 6, 7), (8, 9, 10)
    assert list(joined([beginning], [late, other])) == [(1, 2, 3, 4, 5, 6, 7)]


def test_record_that_is_subtracted_is_not_read_again(grower, records):
    starts = [ids[:2] for ids in records[:2]]
    gone, other = grower.without(records[:1]).read(starts, Deadline("", 60))
    assert (gone.score < presets.RECORD_SCORE, other.ids) == (True, records[1])


def test_record_with_a_skipped_token_is_cut_before_it_and_repaired(problem, records):
    state = exact.start(problem, [records[0][:7] + records[0][8:], *records[1:]])
    cut = [ids for ids in exact._cut_back(state) if ids not in state.records]
    assert any(ids == records[0][: len(ids)] for ids in cut)
    assert exact.one_pass(state, Deadline("", 60)).explained


def test_wrong_first_token_is_repaired(seen, problem, records):
    weight = exact.start(problem, records).unit_weight
    problem.first_tokens.best(problem.target.gradient, Counter(), 1, low_snr=False)
    wrong = [*records[:3], seen.model.encode(SHORT.replace("I", "We"))]
    found = better_beginnings(problem, [(ids, weight) for ids in wrong], Deadline("", 60))
    assert records[3] in found


def test_two_records_win_over_one_reading_that_joins_them():
    first, second, other = torch.eye(3, dtype=torch.float64)
    candidates = torch.stack([first + 0.8 * second + 0.3 * other, first, second])
    chosen = select_records(candidates @ candidates.T, candidates @ (first + second), least=0.6)
    assert chosen == pytest.approx({1: 1, 2: 1})


def test_reading_is_split_where_it_was_lost():
    reading = Reading(tuple(range(100, 112)), gains=(10, 10, 10, -8, -8, -8, -8, 15, 15))
    pieces = [(piece.ids, piece.log_odds) for piece in reading.pieces((100,))]
    assert pieces == [((100, 101, 102, 103, 104, 105), 30), ((100, 108, 109, 110, 111), 30)]


@pytest.mark.parametrize("shape", [(8, 100), (100, 8)])
def test_push_gives_raw_terms_the_products_of_whitened_ones(shape):
    update, sample = torch.randn(shape), torch.randn(6, *shape)
    whitening = HeadWhitening([update], [sample], 32, presets.SEARCH_SHARES)
    inputs, grads = torch.randn(5, 3, shape[0]), torch.randn(5, 3, shape[1])
    residual = whitening.update([update])[None]
    products, _ = whitening.compare(whitening.terms(Terms([inputs], [grads])), residual)
    (move,) = whitening.push(residual)
    raw = (move(inputs) * grads).sum((1, 2))
    torch.testing.assert_close(products.sum(1), raw, atol=1e-3, rtol=0)


def test_beam_that_fits_a_shared_phrase_better_is_not_stopped_at_later_ones():
    def reading(beam, end, gain):
        return Reading(tuple(range(presets.PHRASE + end)), beam, gains=(gain,) * presets.PHRASE)

    phrases = _Phrases()
    assert all(phrases.admit(reading(0, end, 10)) for end in (6, 7))
    assert [phrases.admit(reading(1, 6, 12)), phrases.admit(reading(1, 7, 9))] == [True, True]
    assert not phrases.admit(reading(2, 6, 9))
