"""Secure aggregation inside an app that is not fedsim's."""

import copy
import runpy

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedMedian

from fedsim import Eavesdropper, InputError, SecureSum
from fedsim.federation.engines.local_grid import LocalGrid

SECURE = SecureSum(threshold=2)
START = {"w": np.zeros(50), "steps": np.array([7])}


def stock_grid(mods=(), broken=()):
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        if client in broken:
            raise OSError("disk full")
        arrays = ArrayRecord(dict(message.content["arrays"]))
        step = np.random.default_rng(client).normal(size=50) / 10
        arrays["w"] = Array(arrays["w"].numpy() + step)
        metrics = MetricRecord({"num-examples": 10**client, "loss": 0.5})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return LocalGrid(app, clients=3)


def train(grid, *, secure):
    strategy = FedAvg(fraction_evaluate=0)
    grid = SECURE.wrap(grid, strategy) if secure else grid
    return strategy.start(grid, ArrayRecord({k: Array(a) for k, a in START.items()}), 2).arrays


@pytest.mark.parametrize("broken", [(), (1,)])
def test_it_gives_fedavgs_weighted_mean_and_no_plain_reply(broken):
    grid, replies = stock_grid([SECURE.mod], broken), []
    deliver = grid._deliver
    grid._deliver = lambda message: replies.append(deliver(message)) or replies[-1]
    masked, plain = train(grid, secure=True), train(stock_grid(broken=broken), secure=False)
    np.testing.assert_allclose(masked["w"].numpy(), plain["w"].numpy(), atol=1e-6)
    assert (masked["w"].dtype, masked["steps"].numpy().tolist()) == ("float64", [7])
    sent = [reply.content for reply in replies if reply.has_content()]
    assert {a.dtype for c in sent for r in c.array_records.values() for a in r.values()} == {
        "uint32"
    }
    assert not any("loss" in r for content in sent for r in content.metric_records.values())


def test_too_few_clients_or_a_plain_server_get_nothing(caplog):
    assert not train(stock_grid([SECURE.mod], broken=(0, 1)), secure=True)
    assert "fewer than the threshold" in caplog.text
    assert not train(stock_grid([SECURE.mod]), secure=False)


def tampered(change):
    """Train while `change` edits the first message of each round to the last client."""
    grid = stock_grid([SECURE.mod])
    deliver = grid._deliver

    def forge(message):
        message = copy.deepcopy(message)
        if message.metadata.dst_node_id == 102 and "secure-sum.hold" in message.content:
            change(message.content)
        return deliver(message)

    grid._deliver = forge
    return train(grid, secure=True)["w"].numpy()


def test_masks_are_bound_to_the_weights_that_each_client_was_sent():
    def other_weights(content):
        content["arrays"]["w"] = Array(content["arrays"]["w"].numpy() + 1)

    honest = tampered(lambda content: None)
    assert np.abs(tampered(other_weights) - honest).mean() > 0.2


def test_server_can_neither_coarsen_a_clients_scale_nor_ask_for_its_loss(caplog):
    tampered(lambda content: content["secure-sum.hold"].update({"cohort": 2**31 - 600}))
    assert "Node 102 dropped out: Refused" in caplog.text
    with pytest.raises(InputError, match="weighted_by_key='loss'"):
        SECURE.wrap(stock_grid(), FedAvg(weighted_by_key="loss"))


def test_masks_of_a_client_that_drops_out_before_its_upload_are_removed():
    def gone(message, context, call_next):
        stage = message.content.get("secure-aggregation", {}).get("stage")
        if (stage, context.node_config["partition-id"]) == ("upload", 1):
            raise ConnectionError
        return call_next(message, context)

    masked = train(stock_grid([gone, SECURE.mod]), secure=True)
    plain = train(stock_grid(broken=(1,)), secure=False)
    np.testing.assert_allclose(masked["w"].numpy(), plain["w"].numpy(), atol=1e-6)


def test_settings_that_would_mislead_are_refused():
    with pytest.raises(InputError, match="FedMedian needs each"):
        SECURE.wrap(stock_grid(), FedMedian())
    with pytest.raises(InputError, match="at least 2"):
        SecureSum(threshold=1)
    with pytest.raises(InputError, match="more than half"):
        train(LocalGrid(ClientApp(), clients=4), secure=True)


def test_eavesdropper_reads_the_sum_and_not_the_masked_uploads(tiny, root, tmp_path):
    tiny.save(tmp_path)
    example = runpy.run_path(str(root / "examples/eavesdrop_on_fedavg.py"))
    app, settings = lambda m, c: SECURE.mod(m, c, example["client"]), {"model": str(tmp_path)}
    grid = LocalGrid(app, clients=2, run_config=settings)
    spy = Eavesdropper(FedAvg(fraction_evaluate=0), model=tiny)
    spy.start(SECURE.wrap(grid, spy), ArrayRecord(tiny.network.state_dict()), 1)
    read = {f.target: {s.text for s in f.guess.sequences} for f in spy.findings}
    assert read == {100: set(), 101: set(), "sum": set(example["NOTES"])}


def test_example_app_fits_its_line(root, capsys):
    example = runpy.run_path(str(root / "examples/secure_sum_on_fedavg.py"))
    grid = LocalGrid(example["client"], clients=3)
    example["server"](grid, grid._contexts[100])
    assert "Slopes: [ 3. -1.]" in capsys.readouterr().out
