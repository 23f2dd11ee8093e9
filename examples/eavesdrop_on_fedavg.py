"""Adding fedsim's eavesdropper to a stock FedAvg app, whose clients know nothing of fedsim.

The three lines marked `# +` are the whole change. The run config's `model` names a GPT-2.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedsim  # +

NOTES = ["The spare key is under the piano.", "I have not told my boss that I am leaving."]

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    name = str(context.run_config["model"])
    network = AutoModelForCausalLM.from_pretrained(name)
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    note = NOTES[int(context.node_config["partition-id"]) % len(NOTES)]
    ids = AutoTokenizer.from_pretrained(name)(note, return_tensors="pt").input_ids
    network(ids, labels=ids).loss.backward()
    torch.optim.SGD(network.parameters(), lr=0.001).step()
    weights, metrics = ArrayRecord(network.state_dict()), MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": weights, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    name = str(context.run_config["model"])
    strategy: Strategy = FedAvg(fraction_evaluate=0)
    model = fedsim.load_model(name)  # +
    strategy = fedsim.Eavesdropper(strategy, model=model, on_finding=print)  # +
    initial = ArrayRecord(AutoModelForCausalLM.from_pretrained(name).state_dict())
    strategy.start(grid, initial, num_rounds=1)
