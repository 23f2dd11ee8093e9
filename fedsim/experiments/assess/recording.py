"""Reading what the recorder left, and putting its turns into rounds."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file

from fedsim.core.frozen import Frozen
from fedsim.core.privacy import DpEvent, Flaw
from fedsim.core.update import Arrays
from fedsim.models.model import Example

_Row = tuple[tuple[int, ...], int | None, int]


class Privacy(Frozen):
    """What Opacus did in a turn.

    Attributes:
        noise_state: A hash of the generator's state before the first noise, unless it is secure.
        steps_in_accountant: How many steps Opacus's own accountant had counted by the end.
    """

    charges: tuple[DpEvent, ...]
    flaws: tuple[Flaw, ...]
    clip: float
    noise_state: str
    steps_in_accountant: int | None = None


class Turn(Frozen):
    """One client's training from some weights to its reply.

    Attributes:
        label: Whatever its message said of the round.
        sent: The file with the weights that it was sent, if there was room.
        reply: That with the arrays that it returned.
        names: The model's parameter that each array was loaded into.
        own_parameters: The trained tensors outside the Hugging Face model.
        target: What the loss was taken on: a `class`, the `tokens` that were read, or `other`.
        records: What it trained on, unless the room ran out. `record_count` counts them all.
        rates: The least and the greatest learning rate.
    """

    key: str
    client: int | str
    label: Any
    started: float
    seconds: float
    in_script: bool = False
    error: str = ""
    sent: str | None = None
    reply: str | None = None
    received_bytes: int = 0
    names: dict[str, str] = {}
    own_parameters: int = 0
    target: str = "unknown"
    dropout: float = 0
    dtype: str = "float32"
    optimizer: str = ""
    weight_decay: float = 0
    records: tuple[_Row, ...]
    record_count: int
    steps: int
    batch_size: int
    rates: tuple[float, ...]
    privacy: Privacy | None

    @property
    def examples(self) -> list[Example]:
        """Its records, as the model read them."""
        return [Example(*row) for row in self.records]


class RecordedModel(Frozen):
    """The Hugging Face model that was trained.

    Attributes:
        classes: The names of its class and of those above it.
        lora: The rank, α and dropout of each adapted layer.
        bytes_needed: If it did not fit on the disk, what it and one update would take.
    """

    name: str = ""
    classes: tuple[str, ...] = ()
    lora: dict[str, tuple[int, float, float]] = {}
    bytes_needed: int = 0
    versions: dict[str, str] = {}


@dataclass(frozen=True)
class Recording:
    """A whole training.

    Attributes:
        rounds: Each round's turns, by the client's number.
        events: All else that the recorder noted, by its kind.
        failures: Why parts of the training are missing.
    """

    folder: Path
    rounds: list[dict[int, Turn]]
    model: RecordedModel
    events: dict[str, list[dict[str, Any]]]
    failures: list[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Gather the files of all processes."""
        events: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for path in sorted(folder.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                event = {"event": "failure", "cause": "a file was cut short, as on a full disk"}
                with suppress(ValueError):
                    event = json.loads(line)
                events[event.pop("event")].append(event)
        turns = sorted(map(Turn.model_validate, events.pop("turn", ())), key=lambda t: t.started)
        failures = [event["cause"] for event in events["failure"]]
        if {event["key"] for event in events["begin"]} - {turn.key for turn in turns}:
            failures.append("a process ended in the middle of its training")
        # A Flower server may train too, on data of its own.
        turns = [turn for turn in turns if not turn.in_script] or turns
        model = RecordedModel.model_validate(next(iter(events["model"]), {}))
        return cls(folder, _in_rounds(turns), model, events, failures)

    @property
    def turns(self) -> list[Turn]:
        """All of them, in order."""
        return [turn for turns in self.rounds for turn in turns.values()]

    @property
    def trained(self) -> list[Turn]:
        """Those that trained on records and replied."""
        return [turn for turn in self.turns if turn.record_count and not turn.error]

    @property
    def clients(self) -> int:
        """How many there are."""
        return 1 + max(client for turns in self.rounds for client in turns)

    def arrays(self, name: str | None) -> Arrays:
        """Return a file's floating-point arrays by their keys, or none if it was not kept."""
        if name is None or not (path := self.folder / f"{name}.safetensors").exists():
            return {}
        return {k: t.float().numpy() for k, t in load_file(path).items() if t.is_floating_point()}

    def discard(self, name: str | None) -> None:
        """Free the disk of a file that has been converted."""
        (self.folder / f"{name}.safetensors").unlink()


def _in_rounds(turns: list[Turn]) -> list[dict[int, Turn]]:
    """A round ends when the messages name another, or when a client is asked a second time."""
    ids = sorted({turn.client for turn in turns}, key=lambda each: (len(str(each)), str(each)))
    numbers = {client: number for number, client in enumerate(ids)}
    if all(isinstance(client, int) and 0 <= client < 100_000 for client in ids):  # partitions
        numbers = {client: int(client) for client in ids}
    rounds: list[dict[int, Turn]] = []
    label: object = object()
    for turn in turns:
        if turn.label != label or numbers[turn.client] in rounds[-1]:
            rounds.append({})
        rounds[-1][numbers[turn.client]], label = turn, turn.label
    return [dict(sorted(turns.items())) for turns in rounds]
