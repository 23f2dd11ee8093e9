"""Making any trained linear layer look like a LoRA matrix.

A layer's update is Σ g xᵀ. Times a random matrix Aᵀ it is Σ g (A x)ᵀ, which is the update that B
would have had in a new adapter with that A. So the server can add such an adapter afterwards.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fedsim.attacks.base import Observation
from fedsim.attacks.toolkit.layers import by_block, linear_updates
from fedsim.models.load import clone
from fedsim.models.model import Model

_LEAST_RANK, _MOST_RANK = 8, 32
_WIDEST = 3  # outputs, in widths. Whitening costs their cube, and joined attention has this many


class _Sketched(nn.Module):
    """Computes what its base layer does, since B is zero. The names are peft's."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.ModuleDict({"default": nn.Linear(inputs, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, outputs, bias=False)})
        nn.init.zeros_(self.lora_B.get_parameter("default.weight"))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base_layer(inputs) + self.lora_B["default"](self.lora_A["default"](inputs))


def as_lora(observation: Observation) -> Observation:
    """Return the same update as a new adapter would show it. The two models share their weights."""
    model, update = observation.model, {}
    shapes = {layer.layers[0]: layer.update.shape for layer in linear_updates(observation)}
    rank = _rank_for(next(linear_updates(observation)).update) if shapes else 0
    names = {module: name for name, module in model.network.named_modules()}
    network = clone(model, device=model.network.device, share=True).network
    widest = _WIDEST * model.parameter(model.adapter.embedding).shape[1]
    for layers in by_block(model, shapes).values():
        for layer in [layer for layer in layers if shapes[layer][1] <= widest] or layers:
            name = names[layer]
            sketched = _Sketched(
                network.get_submodule(name), shapes[layer][0], shapes[layer][1], rank
            )
            network.set_submodule(name, sketched)
            change = observation.update[f"{name}.weight"]
            change = change if isinstance(layer, nn.Linear) else change.T
            update[f"{name}.lora_B.default.weight"] = sketched.lora_A["default"](change).detach()
    sketch = Model(network, model.tokenizer, type(model.adapter))
    sketch.template = model.template
    return replace(observation, model=sketch, update=update)


def _rank_for(update: Tensor) -> int:
    """Return half the tokens that a small batch holds, as whitening needs more than the rank."""
    sketch = torch.randn(2 * _MOST_RANK, len(update)) @ update
    return max(int(torch.linalg.matrix_rank(sketch, rtol=1e-3)) // 2, _LEAST_RANK)
