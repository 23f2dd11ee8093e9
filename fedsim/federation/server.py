"""The server: sample, train, eavesdrop and evaluate, round after round."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsim.config import PublicConfig
from fedsim.errors import RunError
from fedsim.federation.grids import PlainGrid, StrategyGrid
from fedsim.federation.protocol import AggregationProtocol, Exchange, Member, RoundAborted
from fedsim.runs.server_files import RoundLog
from fedsim.seeds import derive_seed
from fedsim.strategies.eavesdropper import Eavesdropper
from fedsim.update import Arrays, Layout
from fedsim.wire import from_record, to_record

_JOIN_SECONDS = 300


@dataclass
class Server:
    """All that the server holds. Nothing here leads to a client's data.

    Attributes:
        config: The public settings.
        seed: A one-way derivative of the experiment's seed, for sampling clients.
        weights: The global θ, replaced after each round.
        layout: The parameters that clients train.
        strategy: The chosen strategy, wrapped.
        protocol: How updates are collected, if not in the clear.
        evaluate: Measures weights on held-out records.
        on_round: Called with the weights when a round ends, and with round 0 before the first.
        history: The rounds that are finished. A resumed run goes on after them.
    """

    config: PublicConfig
    seed: int
    weights: Arrays
    layout: Layout
    strategy: Eavesdropper
    protocol: AggregationProtocol | None
    evaluate: Callable[[Arrays], dict[str, float]]
    on_round: Callable[[RoundLog, Arrays], None]
    history: list[RoundLog]

    def run(self, grid: Grid) -> None:
        """Play the rounds that are left. This is the body of the ServerApp."""
        members = _introductions(grid, self.config)
        if not self.history:
            self._finish(RoundLog(round=0, utility=self.evaluate(self.weights)))
        for server_round in range(len(self.history), self.config.rounds + 1):
            cohort = self._sample(members, server_round)
            exchange = Exchange(server_round, cohort, self.layout, self.strategy.overhear)
            self._finish(self._round(grid, exchange))
        if not any(log.contributors for log in self.history):
            last = self.history[-1]
            raise RunError(f"No round was finished: {last.aborted}. {_first_reason(last.dropped)}")

    def _finish(self, log: RoundLog) -> None:
        self.history.append(log)
        self.on_round(log, self.weights)

    def _sample(self, members: dict[int, Member], server_round: int) -> dict[int, Member]:
        # By client number, because node ids differ from one engine and run to the next.
        generator = np.random.default_rng(derive_seed(self.seed, "cohort", server_round))
        clients = self.config.clients
        chosen = generator.choice(clients.count, clients.cohort_size, replace=False)
        return {node: member for node, member in members.items() if member.client in chosen}

    def _round(self, grid: Grid, exchange: Exchange) -> RoundLog:
        start, aborted = time.perf_counter(), ""
        if self.protocol:
            grid = self.protocol.wrap_grid(grid, exchange, self.config)
        else:
            grid = PlainGrid(grid, exchange)
        try:
            self._train(StrategyGrid(grid, exchange, self.weights), exchange.round)
        except RoundAborted as reason:
            aborted = str(reason)
        if exchange.traffic.failures == len(exchange.cohort) > 0:
            cause = _first_reason(exchange.traffic.dropped)
            raise RunError(f"Every client failed in round {exchange.round}. {cause}")
        if not (aborted or exchange.traffic.contributors):
            aborted = "no client sent a usable update"

        utility = self.evaluate(self.weights)
        if not all(map(math.isfinite, utility.values())):
            raise RunError(f"The model diverged in round {exchange.round}. Lower clients.lr.")
        return RoundLog(
            round=exchange.round,
            cohort=tuple(sorted(member.client for member in exchange.cohort.values())),
            contributors=tuple(exchange.traffic.contributors),
            dropped=exchange.traffic.dropped,
            aborted=aborted,
            utility=utility,
            received_bytes=exchange.traffic.received_bytes,
            seconds=time.perf_counter() - start,
        )

    def _train(self, grid: Grid, server_round: int) -> None:
        settings = ConfigRecord({"server-round": server_round})
        orders = self.strategy.configure_train(
            server_round, to_record(self.weights), settings, grid
        )
        replies = iter(grid.send_and_receive(orders, timeout=self.config.round_timeout))
        if (first := next(replies, None)) is None:
            return
        result, _ = self.strategy.aggregate_train(server_round, chain([first], replies))
        if result is not None:
            # Only what was trained: averaging a frozen parameter can change its last bit.
            averaged = from_record(result)
            self.weights = self.weights | {name: averaged[name] for name in self.layout}


def _introductions(grid: Grid, config: PublicConfig) -> dict[int, Member]:
    """Wait for every node, and ask each for its client number and weight."""
    expected, deadline = config.clients.count, time.monotonic() + _JOIN_SECONDS
    while len(nodes := list(grid.get_node_ids())) < expected and time.monotonic() < deadline:
        time.sleep(0.5)
    queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
    members = {}
    for reply in grid.send_and_receive(queries, timeout=_JOIN_SECONDS):
        if reply.has_error():
            raise RunError(f"A client could not start. {reply.error.reason}")
        facts = cast(dict[str, int], reply.content.metric_records["metrics"])
        members[reply.metadata.src_node_id] = Member(facts["client"], facts["num-examples"])
    if sorted(member.client for member in members.values()) != list(range(expected)):
        raise RunError(
            f"{len(members)} nodes joined, but the run needs clients 0 to {expected - 1}."
        )
    return members


def _first_reason(dropped: dict[int, str]) -> str:
    return next((f"Client {client}: {reason}" for client, reason in dropped.items()), "")
