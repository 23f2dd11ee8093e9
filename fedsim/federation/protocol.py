"""What an aggregation protocol is: a decorator for the server's grid, and a mod for clients."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict
from flwr.clientapp.typing import Mod
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedsim.config import PublicConfig
from fedsim.defenses.base import Defense
from fedsim.update import Layout, Upload


class RoundAborted(Exception):
    """Too few clients are left to finish the round safely. The model stays as it was."""


@dataclass(frozen=True)
class Member:
    """A client's number, and its public weight in the mean."""

    client: int
    weight: int


@dataclass
class Traffic:
    """What the server notes during one round.

    Attributes:
        contributors: The clients whose updates count.
        dropped: Why each of the others is missing.
        received_bytes: The size of all replies.
    """

    contributors: list[int] = field(default_factory=list)
    dropped: dict[int, str] = field(default_factory=dict)
    received_bytes: int = 0


@dataclass(frozen=True)
class Exchange:
    """One round's setting, as the server's grids see it.

    Attributes:
        round: The round, from 1.
        cohort: This round's clients, by node id.
        layout: The parameters in an update.
        overhear: Takes everything that arrives, for the eavesdropper.
        traffic: Where to note what happened.
    """

    round: int
    cohort: Mapping[int, Member]
    layout: Layout
    overhear: Callable[[Upload], None]
    traffic: Traffic = field(default_factory=Traffic)

    def collect(
        self, grid: Grid, messages: list[Message], *, timeout: float | None
    ) -> dict[int, Message]:
        """Send messages, note who fails, and return the other replies by node, in client order."""
        replies = {
            r.metadata.src_node_id: r for r in grid.send_and_receive(messages, timeout=timeout)
        }
        answered = {}
        asked = (message.metadata.dst_node_id for message in messages)
        for node in sorted(asked, key=lambda node: self.cohort[node].client):
            reply = replies.get(node)
            if reply is None or reply.has_error():
                reason = reply.error.reason if reply else None
                self.traffic.dropped[self.cohort[node].client] = reason or "it did not answer"
            else:
                answered[node] = reply
                self.traffic.received_bytes += sum(r.count_bytes() for r in reply.content.values())
        return answered


class AggregationProtocol(Defense):
    """A defense that lets the server learn only the mean of a round's updates."""

    @abstractmethod
    def wrap_grid(self, grid: Grid, exchange: Exchange, config: PublicConfig) -> Grid:
        """Return a grid that answers a round's train messages with one reply: the mean Δθ."""

    @abstractmethod
    def client_mod(self, config: PublicConfig) -> Mod:
        """Return the clients' side."""


class GridDecorator(Grid):
    """Passes everything on to another grid. A subclass overrides `send_and_receive`."""

    def __init__(self, inner: Grid) -> None:
        self.inner = inner

    def set_run(self, run: Run) -> None:
        self.inner.set_run(run)

    @property
    def run(self) -> Run:
        return self.inner.run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self.inner.create_message(content, message_type, dst_node_id, group_id, ttl)

    def get_node_ids(self) -> Iterable[int]:
        return self.inner.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.inner.pull_messages(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.inner.send_and_receive(messages, timeout=timeout)
