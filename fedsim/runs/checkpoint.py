"""The server's state after its last finished round, kept until the run completes."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import load_file

from fedsim.core.io import write_text
from fedsim.core.update import Arrays, read_arrays, write_arrays


@dataclass(frozen=True)
class Checkpoint:
    """The global weights, the strategy's state as JSON with its arrays, and the protocol's."""

    weights: Arrays
    strategy: str
    strategy_arrays: dict[str, NDArray[Any]]
    protocol: dict[str, NDArray[Any]] = field(default_factory=dict)


class Checkpoints:
    """One is written before its round is logged, so a logged round's is always whole."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "server" / "checkpoint"

    def write(self, server_round: int, checkpoint: Checkpoint) -> None:
        """Store the state after a round."""
        folder = self._folder / str(server_round)
        write_arrays(folder / "weights.safetensors", checkpoint.weights)
        write_arrays(folder / "strategy.safetensors", checkpoint.strategy_arrays)
        if checkpoint.protocol:
            write_arrays(folder / "protocol.safetensors", checkpoint.protocol)
        write_text(folder / "strategy.json", checkpoint.strategy)

    def read(self, server_round: int) -> Checkpoint:
        """Return the state after a round."""
        folder = self._folder / str(server_round)
        protocol = folder / "protocol.safetensors"
        return Checkpoint(
            protocol=load_file(protocol) if protocol.exists() else {},
            weights=read_arrays(folder / "weights.safetensors"),
            strategy=(folder / "strategy.json").read_text(encoding="utf-8"),
            strategy_arrays=load_file(folder / "strategy.safetensors"),
        )

    def clear(self, *, but: int | None = None) -> None:
        """Delete the checkpoints, except perhaps one round's."""
        for folder in [self._folder] if but is None else list(self._folder.glob("*")):
            if folder.exists() and folder.name != str(but):
                shutil.rmtree(folder)
