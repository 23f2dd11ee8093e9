"""What the experimenter leaves in each party's folder for as long as a run lasts."""

from pathlib import Path
from typing import TypeAlias

from fedsim.config import FaultsConfig, PublicConfig
from fedsim.guess import Frozen

Row: TypeAlias = tuple[tuple[int, ...], int | None]
"""An example's token ids and label."""

FOLDER = "handover"
SETUP, ARCHITECTURE, WEIGHTS = "setup.json", "architecture", "weights.safetensors"
OUTCOME = "outcome.txt"
"""Written by the server at its end: empty, or why the run failed."""


class ServerSetup(Frozen):
    """The server's share. `threads` is handed on because sums of floats depend on it."""

    seed: int
    held_out: tuple[Row, ...]
    threads: int


class ClientSetup(Frozen):
    """One client's share."""

    config: PublicConfig
    examples: tuple[Row, ...]
    planted: int
    weight: int
    seed: int
    protocol: str | None
    faults: FaultsConfig
    fault_seed: int
    threads: int


def server_handover(run: Path) -> Path:
    """Return where the server's share lies."""
    return run / "server" / FOLDER
