"""A base model's weights as bitsandbytes stores them in four bits, for QLoRA.

Each block of 64 weights is divided by its largest size, and rounded to one of 16 values. Double
quantization rounds those sizes too, to 8 bits. Clients compute with the values that result, so we
keep just those, and need neither the library nor its kernels.

Dettmers, Pagnoni, Holtzman and Zettlemoyer, "QLoRA: Efficient Finetuning of Quantized LLMs",
NeurIPS 2023, https://arxiv.org/abs/2305.14314.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.special import ndtri
from transformers.pytorch_utils import Conv1D

from fedsim.core.config.schema import FourBit

_BLOCK, _BLOCK_OF_SIZES = 64, 256
_OUTERMOST = 0.9677083  # the quantile of the normal distribution that NF4 puts at 1
_STATE = ".quant_state.bitsandbytes__"


def kind_of(settings: Mapping[str, Any] | None) -> FourBit | None:
    """Return the rounding that a `quantization_config` describes, if it is one of these."""
    if not (settings and (settings.get("load_in_4bit") or settings.get("_load_in_4bit"))):
        return None
    double = settings.get("bnb_4bit_use_double_quant")
    if settings.get("bnb_4bit_quant_type") == "nf4":
        return "nf4_double" if double else "nf4"
    return "fp4_double" if double else "fp4"


def round_base(network: Any, kind: FourBit) -> None:
    """Round the linear layers in place, but for the head and any adapter."""
    head, body = network.get_output_embeddings(), f"{network.base_model_prefix}."
    for name, layer in network.named_modules():
        frozen = name.startswith(body) and layer is not head and ".lora_" not in name
        if frozen and isinstance(layer, nn.Linear | Conv1D):
            weight = layer.weight.data
            rows = weight.T if isinstance(layer, Conv1D) else weight
            rounded = _rounded(rows.float().flatten(), kind).view(rows.shape).to(weight.dtype)
            layer.weight.data = rounded.T.contiguous() if isinstance(layer, Conv1D) else rounded


def _rounded(values: Tensor, kind: FourBit) -> Tensor:
    if kind.startswith("nf4"):
        above, below = (ndtri(torch.linspace(_OUTERMOST, 0.5, n)) for n in (9, 8))
        levels = torch.cat([-below, above[:-1]]) / above[0]
    else:
        levels = torch.tensor([0.0625, 2, 3, 4, 6, 8, 12]) / 12
        levels = torch.cat([-levels, torch.zeros(1), levels])
    units, sizes = _in_blocks(values, _BLOCK, levels)
    if kind.endswith("double"):
        fine, largest = _in_blocks(sizes - sizes.mean(), _BLOCK_OF_SIZES, _eight_bit_levels())
        sizes = _scaled(fine, largest, _BLOCK_OF_SIZES) + sizes.mean()
    return _scaled(units, sizes, _BLOCK)


def _in_blocks(values: Tensor, block: int, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each value's nearest level, and each block's largest size."""
    blocks = nn.functional.pad(values, (0, -len(values) % block)).view(-1, block)
    sizes, levels = blocks.abs().amax(1), levels.sort().values
    places = torch.bucketize(
        blocks / sizes.clamp(min=1e-38)[:, None], (levels[1:] + levels[:-1]) / 2
    )
    return levels[places].flatten()[: len(values)], sizes


def _scaled(units: Tensor, sizes: Tensor, block: int) -> Tensor:
    return units * sizes.repeat_interleave(block)[: len(units)]


def _eight_bit_levels() -> Tensor:
    """Each power of ten has twice the levels of the one below it."""
    edges = (torch.linspace(0.1, 1, 2**power + 1) * 10.0 ** (power - 6) for power in range(7))
    levels = torch.cat([(edge[1:] + edge[:-1]) / 2 for edge in edges])
    return torch.cat([-levels, levels, torch.tensor([0.0, 1.0])])


def is_packed(stored: Mapping[str, Tensor]) -> bool:
    """Whether a checkpoint holds four-bit codes."""
    return any(_STATE in name for name in stored)


def unpacked(stored: Mapping[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Return a checkpoint with the values of its codes, each matrix as `network` has it."""
    weights = {name: tensor for name, tensor in stored.items() if ".weight." not in name}
    for key in (key for key in stored if _STATE in key):
        name, state = key.partition(_STATE)[0], json.loads(stored[key].numpy().tobytes())
        sizes = stored[f"{name}.absmax"]
        if "nested_offset" in state:
            fine = stored[f"{name}.nested_quant_map"][sizes.long()]
            sizes = _scaled(fine, stored[f"{name}.nested_absmax"], state["nested_blocksize"])
            sizes += state["nested_offset"]
        pairs = stored[name].view(torch.uint8).flatten()
        codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(state["shape"])]
        units = stored[f"{name}.quant_map"][codes.long()]
        weights[name] = _scaled(units, sizes, state["blocksize"]).view(state["shape"])
    turned = {f"{k}.weight" for k, layer in network.named_modules() if isinstance(layer, Conv1D)}
    return {name: t.T.contiguous() if name in turned else t for name, t in weights.items()}
