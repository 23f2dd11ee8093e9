import pytest
import torch

from fedsim import Hints
from fedsim.attacks.toolkit import undo_adam_step, undo_rescaling
from fedsim.attacks.toolkit.optimizers import looks_like_signs, working_response


@pytest.mark.parametrize(("rate", "hints"), [(5e-5, Hints()), (4.3217e-5, Hints(lr=4.3217e-5))])
def test_first_step_of_adam_gives_back_its_gradient(rate, hints):
    weight = torch.nn.Parameter(torch.zeros(200, 200))
    weight.grad = 1e-4 * torch.randn_like(weight)
    torch.optim.AdamW([weight], lr=rate).step()
    (found,) = undo_adam_step([weight.data], [0 * weight.data], hints)
    assert (found + weight.grad).norm() < 0.02 * weight.grad.norm()
    assert undo_adam_step([weight.grad], [0 * weight.data], hints) is None


def test_sizes_are_restored_after_adam_and_not_after_sgd():
    sizes = torch.randn(40).exp().expand(30, -1)
    gradient = sizes * torch.randn(30, 40)
    assert undo_rescaling([gradient], [sizes], Hints()) is None
    (found,) = undo_rescaling([gradient.sign()], [sizes], Hints())
    assert torch.cosine_similarity(found.flatten(), gradient.flatten(), dim=0) > 0.7
    assert undo_rescaling([gradient.sign()], [sizes], Hints(optimizer="sgd")) is None


def test_only_steps_of_one_size_look_like_signs():
    noise = torch.randn(20, 300)
    assert looks_like_signs(5e-5 * noise.sign())
    assert not looks_like_signs(noise)
    assert not looks_like_signs(0 * noise)


def test_signs_give_the_size_of_what_an_estimate_lacks():
    known, missing = torch.randn(2, 300, 300)
    signs = 5e-5 * (known + 0.2 * missing).sign()
    left = working_response(signs, known, torch.ones_like(known)) - known
    assert abs((left * missing).mean() - 0.2) < 0.02
