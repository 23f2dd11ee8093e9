"""The whole protocol, through Flower messages."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedsim import RunError, load_config
from fedsim.federation.client_app import make_client_app
from fedsim.federation.engines.local import LocalGrid
from fedsim.federation.protocol import Exchange, Member, RoundAborted
from fedsim.federation.secure.messages import KEY, MASKED, PAYLOAD, Stage
from fedsim.federation.secure.plugin import SecureAggregation
from fedsim.ledger import Ledger
from fedsim.wire import arrays_in, to_record

SIZE, CLIENTS = 5000, 5


@dataclass
class FixedClient:
    weight: int
    values: np.ndarray

    def update(self, server_round, weights):
        return {"w": self.values}


class Federation:
    """Five clients with a threshold of three. `drops` says at which stage a client vanishes."""

    def __init__(self, drops=None, size=1e-4, garbled=None):
        generator = np.random.default_rng(0)
        self.clients = [
            FixedClient(10 + 30 * n, generator.normal(0, size, SIZE).astype(np.float32))
            for n in range(CLIENTS)
        ]
        self.asked, self.heard, self.drops = [], [], drops or {}
        self.disk = TemporaryDirectory()
        self.config, self.protocol = (
            load_config({"clients": {"count": CLIENTS}}),
            SecureAggregation(),
        )

        def fault(message, context, call_next):
            stage = message.content[KEY]["stage"] if KEY in message.content else None
            self.asked.append(stage)
            if stage and self.drops.get(context.node_config["partition-id"]) == stage:
                raise ConnectionError("gone")
            reply = call_next(message, context)
            if garbled and garbled[:2] == (context.node_config["partition-id"], stage):
                reply.content = garbled[2]
            return reply

        mods = [fault, self.protocol.client_mod(self.config, self.ledger)]
        self.grid = LocalGrid(make_client_app(self.clients.__getitem__, mods), clients=CLIENTS)

    def ledger(self, client):
        return Ledger(Path(self.disk.name) / str(client))

    def orders(self):
        content = {"arrays": to_record({}), "config": ConfigRecord({"server-round": 1})}
        return [Message(RecordDict(content), node, "train") for node in self.grid.get_node_ids()]

    def round(self, number=1):
        nodes = enumerate(self.grid.get_node_ids())
        cohort = {node: Member(n, self.clients[n].weight) for n, node in nodes}
        self.exchange = Exchange(number, cohort, {"w": (SIZE,)}, self.heard.append)
        grid = self.protocol.wrap_grid(self.grid, self.exchange, self.config)
        (reply,) = grid.send_and_receive(self.orders())
        return arrays_in(reply)["w"]


@given(st.dictionaries(st.integers(0, CLIENTS - 1), st.sampled_from(Stage), max_size=2))
def test_masked_mean_equals_the_plain_one_with_dropouts_down_to_the_threshold(drops):
    federation = Federation(drops)
    mean = federation.round()
    uploaded = [n for n in range(CLIENTS) if drops.get(n) in (None, Stage.UNMASK)]
    clients = [federation.clients[n] for n in uploaded]
    plain = np.average([c.values for c in clients], axis=0, weights=[c.weight for c in clients])
    assert np.linalg.norm(mean - plain) < 1e-4 * np.linalg.norm(plain)
    assert federation.exchange.traffic.contributors == uploaded
    assert federation.exchange.traffic.dropped.keys() == drops.keys()


@pytest.mark.parametrize("stage", Stage)
def test_round_below_the_threshold_aborts_and_reveals_nothing(stage):
    federation = Federation(dict.fromkeys([0, 2, 4], stage))
    with pytest.raises(RoundAborted, match=f"2 clients finished the {stage} stage"):
        federation.round()
    assert federation.asked[-1] == stage
    assert all(upload.masked for upload in federation.heard)


def test_uploads_cost_four_bytes_a_value_look_random_and_change_every_round():
    federation = Federation()
    federation.round(1)
    assert federation.exchange.traffic.received_bytes < CLIENTS * (4 * SIZE + 1200)
    federation.round(2)
    first, second = (u.update["w"] for u in federation.heard if u.target == 0)
    assert abs(np.corrcoef(first, federation.clients[0].values)[0, 1]) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_overflow_is_reported_with_its_fix():
    with pytest.raises(RunError, match=r"outside ±1.*max_value"):
        Federation(size=1.0).round()


def test_a_round_is_repeated_only_for_the_same_survivors():
    federation = Federation()
    assert np.array_equal(federation.round(1), federation.round(1))
    federation.drops[4] = Stage.UPLOAD
    with pytest.raises(RoundAborted):
        federation.round(1)
    assert "other survivors" in federation.exchange.traffic.dropped[0]


@pytest.mark.parametrize("stage", Stage)
@pytest.mark.parametrize(
    "content", [{}, {PAYLOAD: ConfigRecord({"1": "x"}), MASKED: to_record({MASKED: np.ones(3)})}]
)
def test_malformed_reply_is_dropped_like_a_missing_one(stage, content):
    garbled = Federation(garbled=(1, stage, RecordDict(content)))
    assert np.array_equal(garbled.round(), Federation({1: stage}).round())
    assert list(garbled.exchange.traffic.dropped) == [1]


def test_client_refuses_a_server_that_skips_the_protocol():
    federation = Federation()
    replies = federation.grid.send_and_receive(federation.orders())
    assert [reply.has_error() for reply in replies] == [True] * CLIENTS
