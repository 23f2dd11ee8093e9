import itertools

import numpy as np
import pytest
from scipy.linalg import toeplitz

from fedsim import RunError
from fedsim.defenses.dp.correlated import Toeplitz, fitted
from fedsim.federation.aggregation.dp_fedavg import DpFedAvg
from fedsim.federation.aggregation.dp_ftrl import DpFtrl

MATRIX = Toeplitz(decays=(0.9, 0.4), scales=(0.2, 0.3))


def dense(matrix, rounds):
    return np.tril(toeplitz(matrix.column(rounds)))


@pytest.mark.parametrize("separation", [1, 2, 4, 9])
def test_sensitivity_is_the_worst_of_every_way_to_take_part(separation):
    ways = (np.flatnonzero(way) for way in itertools.product((0, 1), repeat=9))
    allowed = (way for way in ways if (np.diff(way) >= separation).all())
    worst = max(np.linalg.norm(dense(MATRIX, 9)[:, way].sum(1)) for way in allowed)
    assert MATRIX.sensitivity(9, separation) == pytest.approx(worst)


def test_buffers_give_the_inverse_matrix_times_the_noise():
    fresh, buffers = np.random.default_rng(0).normal(size=(12, 5)), np.zeros((2, 5), np.float32)
    noise = [MATRIX.next_noise(row, buffers) for row in fresh]
    inverse = np.linalg.inv(dense(MATRIX, 12))
    np.testing.assert_allclose(noise, inverse @ fresh, atol=1e-5)
    assert MATRIX.error(12) == pytest.approx(np.linalg.norm(inverse.sum(0)))


def test_fitted_noise_leaves_less_in_the_model_than_independent_noise():
    ours, plain = (m.sensitivity(100, 25) * m.error(100) for m in (fitted(100, 25, 3), Toeplitz()))
    assert ours < plain / 2


def test_clients_take_turns_and_the_model_gets_the_noise_that_is_charged(federate):
    protocol = DpFtrl(epsilon=2, clip=0.5)
    federation = federate(size=0, protocol=protocol, rounds=12, count=8, fraction=0.25)
    total, turns = 0, []
    for number in (1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12):  # nobody is there for the sixth
        total += federation.round(number)
        turns += [number] * (0 in federation.stats.contributors)
    assert turns == [1, 5, 9]
    assert total.std() == pytest.approx(0.5 * protocol.drift(federation.config), rel=0.04)
    spent = [protocol.spent(federation.config, rounds).epsilon for rounds in (1, 6, 12)]
    assert spent[0] < spent[1] < spent[2] == pytest.approx(1.99, abs=0.01)


def test_resumed_run_goes_on_with_the_same_buffers_and_clip(run_small, tmp_path):
    settings = "rounds=3", "defenses.dp_ftrl={epsilon: 4, noise: seeded, adaptive_clip: {}}"
    settings += "clients.count=4", "clients.fraction=0.5"

    def interrupt(run, number):
        if number == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_small(*settings, out=tmp_path / "run", on_round=interrupt)
    resumed, whole = run_small(*settings, out=tmp_path / "run", resume=True), run_small(*settings)
    assert resumed.scores == whole.scores


@pytest.mark.parametrize("defense", [DpFtrl, DpFedAvg])
def test_second_sum_in_a_round_is_refused(defense, federate):
    (federation := federate(protocol=defense(epsilon=1))).round(1)
    with pytest.raises(RunError, match="one sum a round"):
        federation.round(1)
