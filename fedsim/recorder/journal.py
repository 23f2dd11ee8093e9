"""The folder that all of an app's processes write to, within one limit on its size.

Each process appends events to a JSON Lines file of its own. Arrays are safetensors files.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

FOLDER, LIMIT = "FEDSIM_RECORDING", "FEDSIM_RECORDING_BYTES"
"""The environment variables that name the folder and its limit."""
FOR_ARRAYS = 0.9  # of the limit. The rest is for the records
_MOST_FOR_RECORDS = 200e6  # bytes, or some 30 million tokens, since they are read into memory
_writing = threading.RLock()


def folder() -> Path:
    """Return the folder."""
    return Path(os.environ[FOLDER])


def write(event: str, **fields: Any) -> None:
    """Append an event."""
    line = json.dumps({"event": event, **fields}, default=str)
    with _writing, (folder() / f"{os.getpid()}.jsonl").open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def save(name: str, tensors: Mapping[str, Any]) -> str:
    """Store tensors, unless that name is taken, and return it."""
    from safetensors.torch import save_file

    if not (path := folder() / f"{name}.safetensors").exists():
        scratch = path.with_suffix(f".{os.getpid()}.safetensors")
        try:
            save_file(dict(tensors), scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    return name


def room_for_arrays() -> float:
    """Return the bytes that are left for weights."""
    return FOR_ARRAYS * float(os.environ[LIMIT]) - _used("*.safetensors")


def room_for_records() -> float:
    """Return the bytes that are left for the records' tokens."""
    return min((1 - FOR_ARRAYS) * float(os.environ[LIMIT]), _MOST_FOR_RECORDS) - _used("*.jsonl")


def _used(pattern: str) -> int:
    total = 0
    for path in folder().glob(pattern):
        with suppress(FileNotFoundError):  # another process has just renamed it
            total += path.stat().st_size
    return total
