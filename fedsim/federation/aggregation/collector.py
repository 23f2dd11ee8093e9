"""The server's side of aggregation: send a round's train messages, and yield what comes of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.core.update import Arrays, Layout, Upload, all_finite
from fedsim.federation.flower_internals import ErrorCode
from fedsim.federation.serde import arrays_in, count_bytes

T = TypeVar("T")
_UNREACHABLE = (
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
)


class Unusable(Exception):
    """A client's reply cannot be used, for the reason given."""


class _Absent(Unusable):
    """A client could not be reached, which is no fault of the experiment."""


class RoundAborted(Exception):
    """Too few clients are left to finish the round safely. The model stays as it was."""


@dataclass(frozen=True)
class Member:
    """A client's number, and its public weight in the mean."""

    client: int
    weight: int


@dataclass(frozen=True)
class RoundContext:
    """One round's setting.

    Attributes:
        round: The round, from 1.
        cohort: This round's clients, by node id.
        layout: The parameters in an update.
        seed: The server's.
        timeout: Seconds to wait for the replies to one stage.
        attacked: The clients whose masked uploads anyone will look at. None means all.
        state: What the protocol keeps on the server from round to round, also over a resume.
    """

    round: int
    cohort: Mapping[int, Member]
    layout: Layout
    seed: int = 0
    timeout: float | None = None
    attacked: Container[int] | None = None
    state: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of values in an update."""
        return sum(map(math.prod, self.layout.values()))

    def by_client(self, messages: Iterable[Message]) -> dict[int, Message]:
        """Return messages by the client that each is for."""
        return {self.cohort[m.metadata.dst_node_id].client: m for m in messages}


@dataclass(frozen=True)
class Contribution:
    """What the strategy is to get: a client's Δθ, or the cohort's mean under one client's name."""

    client: int
    update: Arrays
    weight: int


@dataclass
class RoundStats:
    """How a collection went.

    Attributes:
        contributors: The clients whose updates count.
        dropped: Why each of the others is missing.
        failures: How many of those sent an error or a bad reply, and were not merely absent.
        passed_over: Clients that a protocol with its own sampling did not ask.
        received_bytes: The size of all replies.
        aborted: Why the round was given up, if it was.
        clip: The norm that the server clipped the updates to, if it did.
    """

    contributors: tuple[int, ...] = ()
    dropped: dict[int, str] = field(default_factory=dict)
    failures: int = 0
    passed_over: frozenset[int] = frozenset()
    received_bytes: int = 0
    aborted: str = ""
    clip: float | None = None


class Collector(ABC):
    """Wraps the grid for one round. A subclass plays its protocol in `_play`."""

    def __init__(self, grid: Grid, context: RoundContext) -> None:
        self._grid, self._context = grid, context
        self._weights = {member.client: member.weight for member in context.cohort.values()}
        self._stats = RoundStats()

    def collect(self, messages: Iterable[Message]) -> Iterator[Upload | Contribution | RoundStats]:
        """Yield each upload that the server sees and each contribution, and last the statistics.

        They come one at a time, so that a round need not hold all its updates.
        """
        try:
            yield from self._play(self._context.by_client(messages))
        except RoundAborted as reason:
            self._stats.aborted = str(reason)
        yield self._stats

    @abstractmethod
    def _play(self, train_messages: dict[int, Message]) -> Iterator[Upload | Contribution]:
        """Have these clients train, or raise `RoundAborted`."""

    def _exchange(
        self, messages: Mapping[int, Message], read: Callable[[int, Message], T]
    ) -> Iterator[tuple[int, T]]:
        """Send each client its message, and yield it with what `read` makes of its reply.

        Clients come in order, because a sum of floats depends on it. Those that fail, stay
        silent or send something unreadable are noted as dropped instead.
        """
        asked = dict(sorted(messages.items()))
        arriving = iter(self._grid.send_and_receive(asked.values(), timeout=self._context.timeout))
        early: dict[int, Message] = {}
        for client, message in asked.items():
            node = message.metadata.dst_node_id
            while node not in early and (reply := next(arriving, None)) is not None:
                early[reply.metadata.src_node_id] = reply
            try:
                content = read(client, self._accept(early.pop(node, None)))
            except Unusable as reason:
                self._stats.dropped[client] = str(reason)
                if not isinstance(reason, _Absent):
                    self._stats.failures += 1
            except (LookupError, ValueError, TypeError, EOFError):
                self._stats.dropped[client] = "its reply is malformed"
                self._stats.failures += 1
            else:
                yield client, content

    def _accept(self, reply: Message | None) -> Message:
        if reply is None:
            raise _Absent("it did not answer in time")
        if reply.has_error():
            kind = _Absent if reply.error.code in _UNREACHABLE else Unusable
            raise kind(reply.error.reason or f"error {reply.error.code}")
        self._stats.received_bytes += count_bytes(reply.content)
        return reply


class PlainCollector(Collector):
    """Collects each client's Δθ in the clear, and drops any that would corrupt the model."""

    def _play(self, train_messages: dict[int, Message]) -> Iterator[Upload | Contribution]:
        for client, update in self._exchange(train_messages, self._read_update):
            self._stats.contributors += (client,)
            yield Upload(client, (client,), update)
            # The weight that it announced, whatever it claims now.
            yield Contribution(client, update, self._weights[client])

    def _read_update(self, client: int, reply: Message) -> Arrays:
        update = arrays_in(reply)
        if {name: array.shape for name, array in update.items()} != self._context.layout:
            raise Unusable("its update has the wrong parameters or shapes")
        if not all_finite(update):
            raise Unusable("its update holds NaN or infinity; lower clients.lr")
        return update
