"""One round of aggregation: masking beside Flower's SecAgg+ and CKKS, and a client's cost at scale.

All parties run in this process, so CPU time is the whole protocol's, with no network.
"""

import argparse
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from secure_mean import FixedClient

from fedsim import load_config
from fedsim.core.client_log import ClientLog
from fedsim.federation.aggregation.base import AggregationProtocol
from fedsim.federation.aggregation.ckks.plugin import Homomorphic
from fedsim.federation.aggregation.collector import Member, RoundContext
from fedsim.federation.aggregation.secagg.plugin import Bounds, SecureAggregation
from fedsim.federation.client.app import make_client_app
from fedsim.federation.engines.local_grid import LocalGrid
from fedsim.federation.serde import count_bytes, to_record

WEIGHT = 1000  # records a client, at which Flower's defaults are at their most precise


@dataclass
class Cost:
    seconds: float
    client_seconds: float
    bytes_a_value: float
    error: float


class Meter:
    """A mod that counts each client's time and bytes, and loses the last one's upload if asked."""

    def __init__(self, updates: list[np.ndarray], *, dropout: bool) -> None:
        self.lost = len(updates) - 1 if dropout else None
        self.counted = updates[: self.lost]
        self.seconds, self.bytes = Counter[int](), 0

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        client = context.node_config["partition-id"]
        if client == self.lost and message.content.array_records:
            raise ConnectionError
        start = time.process_time()
        reply = call_next(message, context)
        self.seconds[client] += time.process_time() - start
        self.bytes += count_bytes(reply.content)
        return reply

    def run(self, play: Callable[[], np.ndarray]) -> Cost:
        start = time.process_time()
        mean = play()
        seconds, plain = time.process_time() - start, np.mean(self.counted, axis=0)
        error = float(np.linalg.norm(mean - plain) / np.linalg.norm(plain))
        size = self.bytes / len(self.counted) / len(plain)
        return Cost(seconds, median(self.seconds.values()), size, error)


class ListingGrid(LocalGrid):
    """Flower's workflow goes through the replies twice."""

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(super().send_and_receive(messages))


def ours(protocol: AggregationProtocol, updates: list[np.ndarray], *, dropout: bool) -> Cost:
    config, meter = (
        load_config({"clients": {"count": len(updates)}}),
        Meter(updates, dropout=dropout),
    )
    with TemporaryDirectory() as disk:
        mod = protocol.client_mod(config, lambda client: ClientLog(Path(disk, str(client))))
        app = make_client_app(lambda client: FixedClient(WEIGHT, updates[client]), [meter, mod])
        grid = LocalGrid(app, clients=len(updates))
        cohort = {node: Member(n, WEIGHT) for n, node in enumerate(grid.get_node_ids())}
        context = RoundContext(1, cohort, {"w": updates[0].shape}, attacked=())
        weights = to_record({"w": np.ones_like(updates[0])})
        order = RecordDict({"arrays": weights, "config": ConfigRecord({"server-round": 1})})

        def play() -> np.ndarray:
            orders = [Message(order, node, "train") for node in cohort]
            *_, mean, _ = protocol.collector(grid, context, config).collect(orders)
            return mean.update["w"]

        return meter.run(play)


def flowers(updates: list[np.ndarray], *, dropout: bool) -> Cost:
    class Fixed(NumPyClient):
        def __init__(self, context: Context) -> None:
            self.update = updates[context.node_config["partition-id"]]

        def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list, int, dict]:
            return [self.update], WEIGHT, {}

    def client_fn(context: Context) -> Client:
        return Fixed(context).to_client()

    count, meter = len(updates), Meter(updates, dropout=dropout)
    grid = ListingGrid(ClientApp(client_fn, mods=[meter, secaggplus_mod]), clients=count)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), strategy=FedAvg())
    for node in grid.get_node_ids():
        context.client_manager.register(GridClientProxy(node, grid, 1))
    weights = ndarrays_to_parameters([np.ones_like(updates[0])])
    context.state[MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(weights, True)
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})

    def play() -> np.ndarray:
        SecAggPlusWorkflow(num_shares=count, reconstruction_threshold=count // 2 + 1)(grid, context)
        return context.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()[0]

    return meter.run(play)


def random_updates(clients: int, values: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [1e-4 * generator.standard_normal(values, dtype=np.float32) for _ in range(clients)]


def typical(play: Callable[[], Cost], repeats: int) -> Cost:
    return sorted((play() for _ in range(repeats)), key=lambda cost: cost.seconds)[repeats // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=10_000_000)
    parser.add_argument("--scale-values", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-ckks", action="store_true", help="leave out the slowest row")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.CRITICAL)

    updates, costs = random_updates(5, args.values), {}
    for lost in (False, True):
        costs["masking", lost] = typical(
            lambda lost=lost: ours(SecureAggregation(), updates, dropout=lost), args.repeats
        )
        costs["SecAgg+", lost] = typical(
            lambda lost=lost: flowers(updates, dropout=lost), args.repeats
        )
    if find_spec("tenseal") and not args.no_ckks:
        costs["CKKS", False] = ours(Homomorphic(), updates, dropout=False)
    plain, lossy = (
        costs["SecAgg+", k].seconds / costs["masking", k].seconds for k in (False, True)
    )

    sparse, scale = SecureAggregation(sparse=Bounds()), {}
    for clients in (20, 200):
        degree = sparse.parameters(load_config({"clients": {"count": clients}})).degree
        cost = ours(sparse, random_updates(clients, args.scale_values), dropout=True)
        scale[clients] = degree, cost.client_seconds
    neighbors, work = (large / small for small, large in zip(*scale.values(), strict=True))

    if args.json:
        figures = {"speedup_over_flower": plain, "speedup_with_dropout": lossy}
        print(json.dumps(figures | {"neighbor_growth": neighbors, "client_cost_growth": work}))
        return
    print("| Protocol | Dropouts | CPU s | Bytes a value | Relative error |\n" + "|---" * 5 + "|")
    for (name, lost), c in costs.items():
        print(f"| {name} | {lost:d} | {c.seconds:.2f} | {c.bytes_a_value:.1f} | {c.error:.1e} |")
    print(f"\nMasking is {plain:.1f} times as fast as SecAgg+, and {lossy:.1f} with a dropout.\n")
    print("| Clients | Neighbors | One client's CPU ms |\n|---|---|---|")
    for clients, (degree, seconds) in scale.items():
        print(f"| {clients} | {degree} | {1000 * seconds:.1f} |")
    print(f"\nNeighbors grow {neighbors:.2f} times, and a client's cost {work:.2f} times.")


if __name__ == "__main__":
    main()
