"""A client's own record of what it trained on, and of the privacy that this cost."""

from pathlib import Path

from fedsim.files import write_text
from fedsim.guess import Frozen


class Charge(Frozen):
    """Steps of the Poisson-subsampled Gaussian mechanism."""

    sample_rate: float
    noise_multiplier: float
    steps: int


class Guarantee(Frozen):
    """An (ε, δ) bound, and the accountant that gave it: `PRV` or the looser `RDP`."""

    epsilon: float
    delta: float
    accountant: str


class Trained(Frozen):
    """What a trainer did.

    Attributes:
        used: Indices of the records that it trained on.
        charge: This round's privacy cost, if it has a guarantee.
        guarantee: The bound over this round and all earlier ones.
    """

    used: tuple[int, ...]
    charge: Charge | None = None
    guarantee: Guarantee | None = None


class Truth(Frozen):
    """A record as the model read it."""

    ids: tuple[int, ...]
    text: str


class Entry(Frozen):
    """One round of one client."""

    round: int
    records: tuple[Truth, ...]
    charge: Charge | None = None
    guarantee: Guarantee | None = None


class Ledger:
    """A client's entries, kept on its disk so that a new process cannot forget a charge."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def entries(self) -> list[Entry]:
        """Return every entry, oldest first."""
        return [Entry.model_validate_json(path.read_bytes()) for path in self._paths()]

    def add(self, entry: Entry) -> None:
        """Store an entry. A repeated round gets another, since it is another release."""
        write_text(self._folder / f"{len(self._paths()) + 1:06}.json", entry.model_dump_json())

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9]*.json"))
