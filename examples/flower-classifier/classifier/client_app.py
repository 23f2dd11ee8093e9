"""A client: one epoch of AdamW a round."""

from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from . import task

app = ClientApp()


def prepare(message: Message, context: Context) -> tuple[Any, Any, Any]:
    config, node = context.run_config, context.node_config
    model = task.get_model(config["model-name"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    place = node["partition-id"], node["num-partitions"]
    return model, *task.load_data(*place, config["model-name"], config["batch-size"])


@app.train()
def train(message: Message, context: Context) -> Message:
    config, (model, loader, _) = context.run_config, prepare(message, context)
    if config["seed"]:
        place = message.content["config"]["server-round"], context.node_config["partition-id"]
        torch.manual_seed(config["seed"] + 1000 * place[0] + place[1])
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=config["learning-rate"])
    if config["noise-multiplier"]:
        from opacus import PrivacyEngine

        model.base_model.embeddings.requires_grad_(False)  # too large to clip for each record
        engine = PrivacyEngine()
        private_model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=optimizer,
            data_loader=loader,
            noise_multiplier=config["noise-multiplier"],
            max_grad_norm=1.0,
        )
        task.train(private_model, optimizer, loader)
        print(f"Opacus's ε for this round: {engine.get_epsilon(1e-5):.4f}")
    else:
        task.train(model, optimizer, loader)
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, _, loader = prepare(message, context)
    metrics = {"accuracy": task.accuracy(model, loader), "num-examples": len(loader.dataset)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
