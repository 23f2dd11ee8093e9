"""Bases for Flower grids, such as one that changes one thing about another."""

from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsim.federation.flower_internals import FlowerRun


class PlainGrid(Grid):
    """A grid with the factory of messages that Flower has deprecated, but still requires."""

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)


class GridDecorator(PlainGrid):
    """Passes everything on to another grid but `send_and_receive`, which a subclass defines."""

    def __init__(self, inner: Grid) -> None:
        self.inner = inner

    def set_run(self, run: FlowerRun) -> None:
        self.inner.set_run(run)

    @property
    def run(self) -> FlowerRun:
        return self.inner.run

    def get_node_ids(self) -> Iterable[int]:
        return self.inner.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.inner.pull_messages(message_ids)
