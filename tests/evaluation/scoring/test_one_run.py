import numpy as np
import pytest

from fedsim.evaluation.scoring.one_run import (
    epsilon_from_guesses,
    gaussian_epsilon_from_guesses,
    one_run_epsilon,
)
from fedsim.evaluation.scoring.roc import Roc


# From `auditing._epsilon_one_run` of jax-privacy 2.0.
@pytest.mark.parametrize(
    ("candidates", "guesses", "right", "delta", "reference"),
    [
        (100, 100, 75, 0, 0.7022),
        (1000, 100, 95, 1e-5, 2.1652),
        (10_000, 1500, 1429, 1e-5, 2.7914),
        (600, 200, 200, 1e-4, 4.0263),
    ],
)
def test_bound_is_that_of_an_independent_library(candidates, guesses, right, delta, reference):
    found = epsilon_from_guesses(candidates, guesses, right, delta, 0.05)
    assert found == pytest.approx(reference, abs=1e-3)


def test_gaussian_bound_is_that_of_the_same_library():
    found = gaussian_epsilon_from_guesses(600, 150, 140, 1e-5, 0.05)
    assert found == pytest.approx(3.5424, abs=1e-3)


def test_bound_keeps_below_the_laplace_mechanisms_epsilon_and_passes_it_with_less_noise():
    def measured(scale, seed):
        members, others = np.random.default_rng(seed).laplace([[1], [0]], scale, (2, 500))
        return one_run_epsilon(Roc.of(members, others), delta=0)

    bounds = np.array([measured(1, seed) for seed in range(60)])
    assert np.median(bounds) > 0.5
    assert np.mean(bounds > 1) <= 0.05
    assert measured(0.4, 0) > 1


def test_equal_scores_show_nothing():
    assert one_run_epsilon(Roc.of(np.zeros(200), np.zeros(200)), delta=1e-5) == 0
