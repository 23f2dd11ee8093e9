"""The ServerApp: sample, train, eavesdrop and evaluate, round after round."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedsim.config import PublicConfig
from fedsim.errors import RunError
from fedsim.federation.grids import PlainGrid, StrategyGrid
from fedsim.federation.protocol import AggregationProtocol, Exchange, Member, RoundAborted
from fedsim.runs.server_files import RoundLog
from fedsim.seeds import derive_seed
from fedsim.strategies.eavesdropper import Eavesdropper
from fedsim.update import Arrays, Layout
from fedsim.wire import from_record, to_record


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
        on_round: Called when a round ends, and with round 0 before the first.
    """

    config: PublicConfig
    seed: int
    weights: Arrays
    layout: Layout
    strategy: Eavesdropper
    protocol: AggregationProtocol | None
    evaluate: Callable[[Arrays], dict[str, float]]
    on_round: Callable[[RoundLog], None]

    def app(self) -> ServerApp:
        """Return the Flower app."""
        app = ServerApp()

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            self._run(grid)

        return app

    def _run(self, grid: Grid) -> None:
        members = _introductions(grid)
        self.on_round(RoundLog(round=0, utility=self.evaluate(self.weights)))
        trained = False
        for server_round in range(1, self.config.rounds + 1):
            cohort = self._sample(members, server_round)
            log = self._round(
                grid, Exchange(server_round, cohort, self.layout, self.strategy.overhear)
            )
            self.on_round(log)
            if not log.contributors and not log.aborted:
                raise RunError(f"No client finished round {server_round}. {_reasons(log)}")
            trained |= bool(log.contributors)
        if not trained:
            raise RunError(f"Every round was aborted: {log.aborted}. {_reasons(log)}")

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
        if not (replies := list(grid.send_and_receive(orders))):
            return
        result, _ = self.strategy.aggregate_train(server_round, replies)
        if result is not None:
            # Only what was trained: averaging a frozen parameter can change its last bit.
            averaged = from_record(result)
            self.weights = self.weights | {name: averaged[name] for name in self.layout}


def _introductions(grid: Grid) -> dict[int, Member]:
    """Ask each node for its client number and weight."""
    queries = [Message(RecordDict(), node, MessageType.QUERY) for node in grid.get_node_ids()]
    members = {}
    for reply in grid.send_and_receive(queries):
        if reply.has_error():
            raise RunError(f"A client could not start. {reply.error.reason}")
        facts = cast(dict[str, int], reply.content.metric_records["metrics"])
        members[reply.metadata.src_node_id] = Member(facts["client"], facts["num-examples"])
    return members


def _reasons(log: RoundLog) -> str:
    if not log.dropped:
        return "The strategy chose none."
    client, reason = next(iter(log.dropped.items()))
    return f"Client {client}: {reason}"
