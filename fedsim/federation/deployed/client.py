"""The ClientApp. The run config's `clients` names the folder that holds `client-N`.

Flower's deployment runtime starts a process for every message, so torch is imported only to train.
"""

from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedsim import plugins
from fedsim.federation.client_app import make_client_app
from fedsim.federation.deployed import handover
from fedsim.federation.faults import DropoutMod
from fedsim.federation.protocol import AggregationProtocol
from fedsim.ledger import Ledger
from fedsim.update import Arrays

app = ClientApp()


@app.train()
@app.query()
def handle(message: Message, context: Context) -> Message:
    number = context.node_config["partition-id"]
    folder = Path(str(context.run_config["clients"]), f"client-{number}")
    stored = (folder / handover.FOLDER / handover.SETUP).read_bytes()
    setup = handover.ClientSetup.model_validate_json(stored)
    mods: list[Mod] = [DropoutMod(setup.faults, setup.fault_seed)]
    if setup.protocol:
        options = setup.config.defenses[setup.protocol]
        protocol = plugins.create("defenses", setup.protocol, options, AggregationProtocol)
        mods.append(protocol.client_mod(setup.config, lambda _: Ledger(folder)))
    return make_client_app(lambda _: _StoredClient(folder, setup), mods)(message, context)


@dataclass(frozen=True)
class _StoredClient:
    folder: Path
    setup: handover.ClientSetup

    @property
    def weight(self) -> int:
        return self.setup.weight

    def update(self, server_round: int, weights: Arrays) -> Arrays:
        import torch

        from fedsim.data.dataset import Shard
        from fedsim.federation.client import Client
        from fedsim.federation.defenses import choose_defenses
        from fedsim.models.loading import pick_device, restore_model
        from fedsim.models.model import Example

        setup, config = self.setup, self.setup.config
        torch.set_num_threads(setup.threads)
        architecture = self.folder / handover.FOLDER / handover.ARCHITECTURE
        model = restore_model(architecture, task=config.model.task, weights={})
        model.network.to(pick_device(config.device))
        shard = Shard(tuple(Example(*row) for row in setup.examples), setup.planted)
        defenses, ledger = choose_defenses(config), Ledger(self.folder)
        client = Client(config, defenses, model, shard, setup.seed, ledger, setup.weight)
        return client.update(server_round, weights)
