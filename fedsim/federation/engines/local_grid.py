"""A Flower grid whose clients all run in this process, one after another."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsim.core.errors import describe
from fedsim.federation.flower_internals import ErrorCode, FlowerRun, TaskIdentity
from fedsim.federation.grid_decorator import PlainGrid
from fedsim.federation.serde import IN_PROCESS

_RUN_ID = _SERVER_NODE = 1
_FIRST_NODE = 100


@contextmanager
def quiet_flower() -> Iterator[None]:
    """Keep strategies from narrating every round."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


class LocalGrid(PlainGrid):
    """Runs any Flower ClientApp in this process, for a strategy's `start`.

    As in Flower's simulation, a client's `node_config` has its `partition-id` and
    `num-partitions`. Each gets a copy of `run_config`.
    """

    def __init__(
        self, app: ClientApp, *, clients: int, run_config: Mapping[str, Any] | None = None
    ) -> None:
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = _RUN_ID, 1, _SERVER_NODE
        self._app = app
        self._run = FlowerRun.create_empty(_RUN_ID)
        self._replies: dict[str, Message] = {}
        self._contexts = {
            node: Context(
                _RUN_ID,
                node,
                {"partition-id": client, "num-partitions": clients},
                RecordDict(),
                dict(run_config or {}),
            )
            for client, node in enumerate(range(_FIRST_NODE, _FIRST_NODE + clients))
        }

    def set_run(self, run: FlowerRun) -> None:
        self._run = run

    @property
    def run(self) -> FlowerRun:
        return self._run

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {uuid4().hex: self._deliver(message) for message in messages}
        self._replies.update(replies)
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return map(self._deliver, messages)  # each client runs when its reply is wanted

    def _deliver(self, message: Message) -> Message:
        # A strategy's messages share their content. Arrays hold immutable bytes, which a deep
        # copy does not duplicate.
        message, before = copy.deepcopy(message), IN_PROCESS.set(True)
        try:
            return self._app(message, self._contexts[message.metadata.dst_node_id])
        except Exception as error:  # as a SuperNode would
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, describe(error))
            return Message(failure, reply_to=message)
        finally:
            IN_PROCESS.reset(before)
