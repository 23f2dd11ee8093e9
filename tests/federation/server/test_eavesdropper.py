"""The eavesdropper inside an app that knows nothing of fedsim."""

import runpy
import sys

import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedMedian
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from fedsim import Attack, Eavesdropper, load_model
from fedsim.federation.engines.local_grid import LocalGrid
from fedsim.models.load import clone


@pytest.mark.parametrize("kind", [FedAvg, FedMedian])
def test_it_reads_whole_weights_and_changes_no_result(kind, tiny, texts):
    app = ClientApp()

    @app.train()
    def train(message, context):
        network = clone(tiny).network
        network.load_state_dict(message.content["arrays"].to_torch_state_dict())
        ids = torch.tensor([tiny.encode(texts[context.node_config["partition-id"]])])
        network(ids, labels=ids).loss.backward()
        torch.optim.SGD(network.parameters(), lr=0.01).step()
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    def final_weights(strategy):
        initial = ArrayRecord(tiny.network.state_dict())
        result = strategy.start(LocalGrid(app, clients=2), initial, num_rounds=2)
        return result.arrays.to_torch_state_dict()

    spy = Eavesdropper(kind(fraction_evaluate=0), model=tiny, attacks=["sequences"], rounds=[2])
    watched, plain = final_weights(spy), final_weights(kind(fraction_evaluate=0))
    torch.testing.assert_close(watched, plain, atol=0, rtol=0)
    read = sorted((f.round, s.text) for f in spy.findings for s in f.guess.sequences)
    assert read == sorted((2, text) for text in texts[:2])


def test_example_app_prints_its_clients_notes(tiny, root, tmp_path, capsys):
    tiny.save(tmp_path)
    example = runpy.run_path(str(root / "examples/eavesdrop_on_fedavg.py"))
    settings = {"model": str(tmp_path)}
    grid = LocalGrid(example["client"], clients=2, run_config=settings)
    example["server"](grid, Context(1, 0, {}, RecordDict(), settings))
    printed = capsys.readouterr().out
    assert [note in printed for note in example["NOTES"]] == [True, True]


LORA = LoraConfig(r=32, lora_alpha=64, fan_in_fan_out=True)


@pytest.fixture
def tune(tiny, texts):
    """Run a peft app for two rounds, and return its last adapter."""

    def tune(strategy, *, as_list=False):
        torch.manual_seed(0)
        network, app = get_peft_model(clone(tiny).network, LORA), ClientApp()

        def packed():
            state = get_peft_model_state_dict(network)
            return ArrayRecord([t.numpy() for t in state.values()] if as_list else state)

        @app.train()
        def train(message, context):
            sent = message.content["arrays"].to_torch_state_dict().values()
            names = get_peft_model_state_dict(network)
            set_peft_model_state_dict(network, dict(zip(names, sent, strict=True)))
            ids = torch.tensor([tiny.encode(texts[context.node_config["partition-id"]])])
            network.zero_grad()
            network(ids, labels=ids).loss.backward()
            torch.optim.SGD(network.parameters(), lr=0.1).step()
            content = {"arrays": packed(), "metrics": MetricRecord({"num-examples": 1})}
            return Message(RecordDict(content), reply_to=message)

        result = strategy.start(LocalGrid(app, clients=2), packed(), num_rounds=2)
        return result.arrays.to_torch_state_dict()

    return tune


@pytest.mark.slow
@pytest.mark.parametrize("as_list", [False, True])
def test_it_reads_adapters_by_name_or_in_order(as_list, tune, texts):
    spy = Eavesdropper(FedAvg(fraction_evaluate=0), model=load_model(lora=LORA))
    tune(spy, as_list=as_list)
    assert sorted(s.text for f in spy.findings for s in f.guess.sequences) == sorted(texts[:2] * 2)


class Broken(Attack):
    def run(self, observation):
        sys.exit("no luck")


def refuse(*arguments):
    raise OSError("the disk is full")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "options", "cause", "statuses"),
    [
        (None, {}, "the clients' LoraConfig, as lora=", {"not_covered"}),
        ({"rank": 4}, {}, "has shape", {"not_covered"}),
        (LORA, {"attacks": [Broken(), "sequences"]}, "no luck", {"not_covered", "finished"}),
        (LORA, {"on_finding": refuse}, "the disk is full", {"finished"}),
    ],
)
def test_its_failure_is_logged_and_changes_no_result(lora, options, cause, statuses, tune, caplog):
    spy = Eavesdropper(FedAvg(fraction_evaluate=0), model=load_model(lora=lora), **options)
    torch.testing.assert_close(tune(spy), tune(FedAvg(fraction_evaluate=0)), atol=0, rtol=0)
    assert cause in caplog.text
    assert {finding.status for finding in spy.findings} == statuses


@pytest.mark.slow
def test_strategys_own_loop_is_the_one_that_runs(tune):
    class OneRound(FedAvg):
        def start(self, grid, arrays, num_rounds):
            return super().start(grid, arrays, num_rounds=1)

    tune(spy := Eavesdropper(OneRound(fraction_evaluate=0), model=load_model(lora=LORA)))
    assert [finding.round for finding in spy.findings] == [1, 1]
    assert "aggregate_train" not in vars(spy.strategy)
