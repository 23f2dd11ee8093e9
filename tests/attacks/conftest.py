import pytest
import torch

from fedsim import Observation


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["zeros", "gaussian", "uniform"])
def without_signal(request):
    """Make an update that holds nothing: as from an idle client, DP noise or a mask."""
    fill = {
        "zeros": torch.zeros_like,
        "gaussian": lambda weight: 1e-3 * torch.randn_like(weight),
        "uniform": lambda weight: 6 * torch.rand_like(weight) - 3,
    }[request.param]

    def make(model):
        torch.manual_seed(0)
        return Observation(model, {k: fill(p) for k, p in model.network.named_parameters()})

    return make
