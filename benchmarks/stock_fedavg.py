"""The training of `rounds.py` as a plain Flower app, on Flower's simulation. That script starts it.

Each of Ray's actors has one core, and keeps its model from one client to the next.
"""

import sys
import time
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from rounds import CLIENTS, ROUNDS, config

import fedsim
from fedsim.experiments.prepare import prepare
from fedsim.federation.engines.plan import Plan

client, server = ClientApp(), ServerApp()


@cache
def plan() -> Plan:
    return prepare(fedsim.load_config(config(CLIENTS, CLIENTS)))


@client.train()
def train(message: Message, context: Context) -> Message:
    model, shard = plan().model, plan().dataset.shards[context.node_config["partition-id"]]
    network = model.network.train().requires_grad_()
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(network.parameters(), lr=plan().config.clients.lr)
    losses, counts = model.losses(shard.examples)
    (losses.sum() / counts.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    metrics = MetricRecord({"num-examples": len(shard.examples)})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def serve(grid: Grid, context: Context) -> None:
    marks, arrays = [], ArrayRecord(plan().model.network.state_dict())
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    result = strategy.start(
        grid, arrays, ROUNDS, evaluate_fn=lambda *_: marks.append(time.perf_counter())
    )
    if len(result.train_metrics_clientapp) < ROUNDS:  # Flower goes on when every client fails
        raise RuntimeError("a round had no replies")
    Path(sys.argv[1]).write_text(" ".join(str(end - start) for start, end in pairwise(marks)))


if __name__ == "__main__":
    import stock_fedavg  # by its name, or Ray would pickle the cached plan's function anew

    run_simulation(
        stock_fedavg.server,
        stock_fedavg.client,
        CLIENTS,
        backend_config={"client_resources": {"num_cpus": 1}},
    )
