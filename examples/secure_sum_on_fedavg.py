"""Adding fedsim's secure aggregation to a stock FedAvg app that fits a line to private points.

The four lines marked `# +` are the whole change.
"""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedsim  # +

secure = fedsim.SecureSum(threshold=2, max_value=10)  # +
client = ClientApp(mods=[secure.mod])  # +
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    number = int(context.node_config["partition-id"])
    x = np.random.default_rng(number).normal(size=(50 * (number + 1), 2))
    y = x @ [3.0, -1.0]
    (slopes,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    slopes = slopes - 0.9 * x.T @ (x @ slopes - y) / len(x)
    weights, metrics = ArrayRecord([slopes]), MetricRecord({"num-examples": len(x)})
    return Message(RecordDict({"arrays": weights, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0, min_available_nodes=3)
    grid = secure.wrap(grid, strategy)  # +
    result = strategy.start(grid, ArrayRecord([np.zeros(2)]), num_rounds=4)
    print("Slopes:", result.arrays.to_numpy_ndarrays()[0].round(2))
