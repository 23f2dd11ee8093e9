"""Which of a folder's files hold its weights, and how much a file may unpack to."""

import json
import zipfile
from pathlib import Path

from fedsim.core.errors import InputError

# In the order in which peft and transformers look for them. An index lists a large model's shards.
_NAMES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "pytorch_model.bin",
)


def weight_files(path: Path) -> list[Path]:
    """Return a file itself, or those that transformers would load from a folder."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or folder. Correct the path.")
    for name in _NAMES:
        if (path / name).is_file():
            return [path / name]
        if (index := path / f"{name}.index.json").is_file():
            return _shards(index)
    raise InputError(
        f"{path}: holds no adapter_model.safetensors, model.safetensors or index of shards. "
        "Give a folder that save_pretrained wrote, or the file of weights itself."
    )


def _shards(index: Path) -> list[Path]:
    require_small([index], most_bytes=2**26)
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        shards = sorted(index.with_name(name) for name in names)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{index}: is not an index of shards. Save the model again.") from None
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise InputError(f"{index}: lists {missing[0]}, which is missing. Copy every shard.")
    return shards


def require_small(files: list[Path], *, most_bytes: int) -> None:
    """Refuse files that would unpack to more than this, without unpacking them."""
    if (size := sum(map(_unpacked_size, files))) > most_bytes:
        raise too_large(files[0], size, most_bytes)


def too_large(source: object, size: int, most_bytes: int) -> InputError:
    """Return the error for weights that are far larger than their model."""
    return InputError(
        f"{source}: unpacks to {size / 1e6:,.0f} MB, and the limit for this model is "
        f"{most_bytes / 1e6:,.0f} MB. Is it the model that was trained?"
    )


def _unpacked_size(file: Path) -> int:
    try:
        with zipfile.ZipFile(file) as archive:
            return max(file.stat().st_size, sum(member.file_size for member in archive.infolist()))
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return file.stat().st_size if file.is_file() else 0
