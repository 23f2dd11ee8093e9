"""Weights as other programs save them: checkpoints, peft adapters and Flower's lists."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors.torch import load_file

from fedsim.core.errors import InputError, describe
from fedsim.core.update import Arrays
from fedsim.models.state_dict import in_order, is_list, unwrap
from fedsim.models.untrusted import ADAPTER_CONFIG
from fedsim.models.weight_files import require_small, too_large, weight_files

WeightsLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]
"""A file or folder, a state dict, or a list of arrays."""

_NESTED_UNDER = ("model", "state_dict", "model_state_dict")  # beside an optimizer's state


@dataclass(frozen=True)
class SavedWeights:
    """One set of weights.

    Attributes:
        source: What to call it in a message.
        arrays: By plain name, or for a list by number.
        dtype: The coarsest type that a matrix was stored in.
        adapter_config: peft's description of it, if that lies beside it.
    """

    source: str
    arrays: Arrays
    dtype: torch.dtype
    adapter_config: Path | None = None


def read_weights(
    given: WeightsLike, *, name: str, most_bytes: int, pickles: bool = True
) -> SavedWeights:
    """Read weights, running no code from their files. `name` stands for those with no path."""
    stored, config = given, None
    if isinstance(given, str | os.PathLike):
        path, name = Path(given), os.fspath(given)
        require_small(files := weight_files(path), most_bytes=most_bytes)
        stored = {key: value for file in files for key, value in _read(file, pickles).items()}
        config = (path if path.is_dir() else path.parent) / ADAPTER_CONFIG
    try:
        tensors = {k: t for k, t in _tensors(stored).items() if t.is_floating_point()}
    except InputError as error:
        raise error.within(name) from None
    except TypeError:
        raise InputError(f"{name}: is neither a state dict nor a list of arrays.") from None
    if (size := 4 * sum(t.numel() for t in tensors.values())) > most_bytes:  # a view can be vast
        raise too_large(name, size, most_bytes)
    if not tensors:
        raise InputError(f"{name}: holds no floating-point arrays. Save one for each parameter.")
    arrays = {k: t.detach().to("cpu", torch.float32, copy=True).numpy() for k, t in tensors.items()}
    for key, array in arrays.items():
        if not np.isfinite(array).all():
            raise InputError(f"{name}: '{key}' holds NaN or infinity. Did the training diverge?")
    dtype = max((t.dtype for t in tensors.values()), key=lambda kind: torch.finfo(kind).eps)
    arrays = in_order(arrays) if is_list(arrays) else unwrap(arrays)
    return SavedWeights(name, arrays, dtype, config if config and config.is_file() else None)


def _read(path: Path, pickles: bool) -> Mapping[str, Any]:
    """Read by content, since the suffixes .bin, .pt and .ckpt say nothing."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
        if start[8:9] == b"{":  # a length, and then a header in JSON
            return load_file(path)
        if start.startswith(b"PK") and b".npy" in start:
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive)
        if not pickles:
            raise ValueError("a pickle, as from torch.save, is not read here")
        return _numbered(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # zipfile, numpy, pickle and safetensors each have their own
        further = ", or a pickle of tensors alone" if pickles else ""
        raise InputError(
            f"{path}: not a readable safetensors or npz file{further}. Save the arrays with "
            f"safetensors or numpy.savez. ({describe(error)[:100]})"
        ) from None


def _numbered(stored: Any) -> Mapping[str, Any]:
    if not isinstance(stored, Mapping):
        return {str(place): array for place, array in enumerate(stored)}
    return next((stored[k] for k in _NESTED_UNDER if isinstance(stored.get(k), Mapping)), stored)


def _tensors(stored: Any) -> dict[str, torch.Tensor]:
    return {str(name): _tensor(name, value) for name, value in _numbered(stored).items()}


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.layout != torch.strided or value.is_nested:
            raise InputError(f"'{name}' is sparse, or has no values. Save plain tensors.")
        return value
    try:
        array = np.array(value.numpy() if hasattr(value, "numpy") else value)  # as Flower's Array
        if array.dtype.kind == "V" and array.itemsize == 2:  # how numpy stores ml_dtypes' bfloat16
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"its entry '{name}' is no array. Save the state dict itself, or under the key "
            "'state_dict'."
        ) from None
