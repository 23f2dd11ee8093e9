"""Which parameter each array of a message is, and a copy of the model that can be rebuilt."""

from __future__ import annotations

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from . import journal

OWN = "own."
"""Before the number of a parameter that lies outside the Hugging Face model."""
_SAMPLED = 64  # values of a tensor that stand for it
_ADDED_BY_PEFT = ("base_layer", "default", "modules_to_save")


def parameters_of(model: Any, trained: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return a model's tensors by name, and then the trained ones that are not among them."""
    state = model.state_dict(keep_vars=True)
    inside = set(map(id, state.values()))
    own = [tensor for tensor in trained if id(tensor) not in inside]
    named = {
        name: tensor
        for name, tensor in state.items()
        # The second is peft's frozen twin of a head, and the third describes a 4-bit weight.
        if _is_weight(tensor) and ".original_module." not in name and ".weight." not in name
    }
    return named | {f"{OWN}{number}": tensor for number, tensor in enumerate(own)}


def name_arrays(sent: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the parameter that each array was loaded into, found by its values.

    That needs no knowledge of the app's own classes, and works for a list without names. Of several
    equal parameters, the one whose name ends most alike is taken, and then the next in order.
    """
    floats = {key: tensor for key, tensor in parameters.items() if tensor.is_floating_point()}
    dtype = max((t.dtype for t in floats.values()), key=lambda kind: torch.finfo(kind).eps)
    equal: dict[object, list[tuple[int, str]]] = defaultdict(list)
    for place, (name, tensor) in enumerate(floats.items()):
        equal[signature(tensor, dtype)].append((place, name))
    names, last = {}, -1
    for key, array in sent.items():
        if options := equal[signature(array, dtype)]:
            _, _, last, names[key] = min(
                (-_shared_end(key, n), at < last, at, n) for at, n in options
            )
            options.remove((last, names[key]))
    return names


def signature(tensor: Tensor, dtype: torch.dtype = torch.float32) -> tuple[object, ...]:
    """Return a tensor's shape and a few of its values."""
    values = tensor.detach().reshape(-1)
    return tuple(tensor.shape), *values[:: 1 + len(values) // _SAMPLED].to(dtype).tolist()


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Return a hash of all values, so that clients who were sent the same share one file."""
    digest = hashlib.sha1(usedforsecurity=False)
    for tensor in tensors.values():
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def size_of(tensors: Iterable[Tensor]) -> int:
    """Return the bytes that they take on disk, where a 4-bit weight is stored in 16."""
    return sum(t.nbytes * (4 if hasattr(t, "quant_state") else 1) for t in tensors)


def copy_of(tensor: Tensor) -> Tensor:
    """Return a parameter's values on the CPU."""
    if state := getattr(tensor, "quant_state", None):
        return sys.modules["bitsandbytes"].functional.dequantize_4bit(tensor.data, state).cpu()
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def save_model(
    model: Any, frozen: Mapping[str, Tensor], tokenizers: Sequence[Any], *, spare: int
) -> None:
    """Store the config, the tokenizer and the weights that are never sent. Only one process does.

    The weights are left out if they would not leave `spare` bytes for an update.
    """
    try:
        (folder := journal.folder() / "model").mkdir()
    except FileExistsError:
        return
    model.config.to_json_file(folder / "config.json", use_diff=False)
    rows = model.get_input_embeddings().num_embeddings
    fitting = [each for each in reversed(tokenizers) if each.vocab_size <= rows]
    if fitting:
        own = (each for each in fitting if each.name_or_path == model.name_or_path)
        next(own, fitting[0]).save_pretrained(folder)
    if fits := size_of(frozen.values()) + spare <= journal.room_for_arrays():
        journal.save("base", {name: copy_of(tensor) for name, tensor in frozen.items()})
    packages = "flwr", "torch", "transformers", "peft", "trl", "opacus"
    versions = {name: sys.modules[name].__version__ for name in packages if name in sys.modules}
    name = model.name_or_path
    journal.write(
        "model",
        name=os.path.abspath(name) if name and os.path.isdir(name) else name,  # noqa: PTH100, PTH112
        classes=[kind.__name__ for kind in type(model).__mro__],
        lora=_lora_layers(model),
        bytes_needed=0 if fits else size_of(frozen.values()) + spare,
        versions={"python": sys.version.split()[0]} | versions,
    )


def _lora_layers(model: Any) -> dict[str, tuple[int, float, float]]:
    """Return the rank, α and dropout of each adapted layer."""
    return {
        name: (rank, layer.scaling[adapter] * rank, getattr(layer.lora_dropout[adapter], "p", 0.0))
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A")
        for adapter, rank in layer.r.items()
    }


def _is_weight(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and (
        tensor.is_floating_point() or hasattr(tensor, "quant_state")
    )


def _shared_end(*names: str) -> int:
    parts = [[p for p in reversed(name.split(".")) if p not in _ADDED_BY_PEFT] for name in names]
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*parts, strict=False))))
