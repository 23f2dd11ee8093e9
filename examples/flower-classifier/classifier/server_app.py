"""The server: Flower's own FedAvg."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import get_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(0)  # for the new head
    initial = ArrayRecord(get_model(config["model-name"]).state_dict())
    result = FedAvg().start(grid, initial, num_rounds=config["num-server-rounds"])
    if config["save-to"]:
        torch.save(result.arrays.to_torch_state_dict(), config["save-to"])
