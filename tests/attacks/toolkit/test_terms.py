"""Terms, their fit and their whitening, against the same sums with whole matrices."""

from copy import copy

import pytest
import torch

from fedsim.attacks.toolkit import LeastSquares, Terms, record_terms


@pytest.fixture
def terms():
    """Nine terms, with one part in the first layer and three in the second."""
    return Terms(
        [torch.randn(9, 1, 7), torch.randn(9, 3, 4)], [torch.randn(9, 1, 5), torch.randn(9, 3, 6)]
    )


def as_rows(terms):
    return torch.cat([(x.mT @ g).flatten(1) for x, g in terms], dim=1)


def new_target():
    target = [torch.randn(7, 5), torch.randn(4, 6)]
    return target, torch.cat([matrix.flatten() for matrix in target])


def test_inner_products_are_those_of_the_matrices(terms):
    rows, (target, flat) = as_rows(terms), new_target()
    torch.testing.assert_close(terms.gram(terms[:4]), rows @ rows[:4].T)
    torch.testing.assert_close(terms[:4].dot(terms[5:]), (rows[:4] * rows[5:]).sum(1))
    torch.testing.assert_close(terms.products(target), rows @ flat)
    mixed = Terms.join([terms[:2] + terms[2:4], terms[4:]])
    torch.testing.assert_close(as_rows(mixed), torch.cat([rows[:2] + rows[2:4], rows[4:]]))


def test_fit_that_grows_or_gets_a_new_target_equals_ridge_regression(terms):
    rows, (first, _), (target, flat) = as_rows(terms), new_target(), new_target()
    inverse = torch.linalg.inv(rows @ rows.T + 0.5 * torch.eye(9))
    grown = LeastSquares(terms[:4], target, ridge=0.5)
    earlier = copy(grown)
    for more in terms[4:4], terms[4:6], terms[6:]:
        grown.add(more)
    refitted = LeastSquares(terms, first, ridge=0.5)
    refitted.refit(target)
    for fit in grown, refitted:
        torch.testing.assert_close(fit.weights, inverse @ rows @ flat)
        torch.testing.assert_close(fit.variances, inverse.diagonal())
    torch.testing.assert_close(earlier.weights, LeastSquares(terms[:4], target, ridge=0.5).weights)


def test_wrong_term_loses_its_weight_once_the_right_one_is_in(terms):
    right = terms[:1]
    similar = right + Terms([0.3 * x[1:2] for x in terms.inputs], [g[1:2] for g in terms.grads])
    fit = LeastSquares(similar, right.total(torch.ones(1)))
    assert fit.weights > 0.5
    fit.add(right)
    assert fit.weights.tolist() == pytest.approx([0, 1], abs=0.01)


def test_records_terms_add_up_to_the_update(tiny, observe, texts):
    name, examples = "transformer.h.0.mlp.c_fc", tiny.examples(texts[:3])
    terms = record_terms(tiny, [tiny.network.get_submodule(name)], examples)
    (ours,) = terms.total(torch.ones(3) / sum(len(e.ids) - 1 for e in examples))
    update = observe(tiny, texts[:3], lr=1.0).update[f"{name}.weight"]
    torch.testing.assert_close(ours, update, atol=1e-6, rtol=1e-3)
