import runpy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedsim import load_config
from fedsim.core.client_log import ClientLog
from fedsim.core.update import Upload
from fedsim.federation.aggregation.collector import Contribution, Member, RoundAborted, RoundContext
from fedsim.federation.aggregation.secagg.messages import KEY
from fedsim.federation.aggregation.secagg.plugin import SecureAggregation
from fedsim.federation.client.app import make_client_app
from fedsim.federation.engines.local_grid import LocalGrid
from fedsim.federation.serde import to_record

SIZE = 5000
FixedClient = runpy.run_path(Path(__file__).parents[3] / "benchmarks/secure_mean.py")["FixedClient"]


class Federation:
    """Clients with fixed updates. `drops` says at which stage a client vanishes."""

    def __init__(self, drops=None, size=1e-4, garbled=None, protocol=None, rounds=3, **clients):
        self.config = load_config({"rounds": rounds, "clients": {"count": 5} | clients})
        self.protocol = protocol or SecureAggregation()
        generator, count = np.random.default_rng(0), self.config.clients.count
        self.clients = [
            FixedClient(10 + 30 * n, generator.normal(0, size, SIZE).astype(np.float32))
            for n in range(count)
        ]
        self.sent, self.heard, self.drops, self.state = [], [], drops or {}, {}
        self.disk = TemporaryDirectory()

        def fault(message, context, call_next):
            stage = message.content[KEY]["stage"] if KEY in message.content else None
            client = context.node_config["partition-id"]
            self.sent.append((client, stage, message))
            if stage and self.drops.get(client) == stage:
                raise ConnectionError("gone")
            reply = call_next(message, context)
            if garbled and garbled[:2] == (client, stage):
                reply.content = garbled[2]
            return reply

        mods = [fault, self.protocol.client_mod(self.config, self.client_log)]
        self.grid = LocalGrid(make_client_app(self.clients.__getitem__, mods), clients=count)

    def client_log(self, client):
        return ClientLog(Path(self.disk.name) / str(client))

    def orders(self):
        config, weights = ConfigRecord({"server-round": 1}), to_record({"w": np.ones(3)})
        content = {"arrays": weights, "config": config}
        return [Message(RecordDict(content), node, "train") for node in self.grid.get_node_ids()]

    def round(self, number=1):
        nodes = enumerate(self.grid.get_node_ids())
        cohort = {node: Member(n, self.clients[n].weight) for n, node in nodes}
        context = RoundContext(number, cohort, {"w": (SIZE,)}, state=self.state)
        collector = self.protocol.collector(self.grid, context, self.config)
        *items, self.stats = collector.collect(self.orders())
        self.heard += [item for item in items if isinstance(item, Upload)]
        if self.stats.aborted:
            raise RoundAborted(self.stats.aborted)
        (mean,) = (item for item in items if isinstance(item, Contribution))
        return mean.update["w"]

    def error(self, mean):
        """Its distance from the contributors' plain mean, relative to that."""
        clients = [self.clients[n] for n in self.stats.contributors]
        plain = np.average([c.values for c in clients], axis=0, weights=[c.weight for c in clients])
        return np.linalg.norm(mean - plain) / np.linalg.norm(plain)


@pytest.fixture(scope="session")
def federate():
    return Federation
