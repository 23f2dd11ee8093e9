"""The server: Flower's own FedAvg, on the adapter, with no evaluation."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import get_peft_model_state_dict

from .task import get_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    initial = ArrayRecord(get_peft_model_state_dict(get_model(context.run_config)))
    rounds = context.run_config["num-server-rounds"]
    FedAvg(fraction_evaluate=0).start(grid, initial, num_rounds=rounds)
