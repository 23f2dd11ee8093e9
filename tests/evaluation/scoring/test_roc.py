import math

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from fedsim.evaluation.scoring.roc import DpBound, Roc


def gaussians(gap, size, seed):
    generator = np.random.default_rng(seed)
    return Roc.of(generator.normal(gap, 1, size), generator.normal(0, 1, size))


def test_auc_counts_ties_as_half():
    members, others = np.random.default_rng(0).integers(0, 5, (2, 50)) + np.array([[1], [0]])
    expected = roc_auc_score([1] * 50 + [0] * 50, [*members, *others])
    assert Roc.of(members, others).auc().value == pytest.approx(expected)


@pytest.mark.parametrize("gap", [0, 1, 3])
def test_intervals_cover_the_true_rates(gap):
    curves = [gaussians(gap, 500, seed) for seed in range(40)]
    auc, tpr = norm.cdf(gap / math.sqrt(2)), norm.sf(norm.isf(0.01) - gap)
    assert sum(low <= auc <= high for _, low, high in (roc.auc() for roc in curves)) >= 36
    assert sum(low <= tpr <= high for _, low, high in (roc.tpr_at() for roc in curves)) >= 38


def test_a_perfect_attack_still_has_an_interval():
    roc = Roc.of(np.ones(500), np.zeros(500))
    for value, low, high in (roc.auc(), roc.tpr_at()):
        assert 0.98 < low < value == high == 1


def test_equal_scores_find_nobody():
    roc = Roc.of(np.zeros(200), np.zeros(200))
    assert (roc.auc().value, roc.tpr_at().value) == (0.5, 0)


def test_too_few_non_members_give_no_rate():
    assert gaussians(1, 99, 0).tpr_at() is None


def test_group_bound():
    assert DpBound(0.5, 1e-5).group(3) == pytest.approx((1.5, 1e-5 * (1 + math.e**0.5 + math.e)))
    assert DpBound(8, 1e-5).group(1000).max_tpr(1e-6) == 1
