"""The ClientApp."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedsim.core.once import Once
from fedsim.core.update import Arrays
from fedsim.federation.serde import FOR_MOD, IN_PROCESS, arrays_in, sent_bytes, to_record


class Learner(Protocol):
    """What the app needs of a client."""

    @property
    def weight(self) -> int:
        """Its public weight in the mean."""

    def update(self, server_round: int, weights: Arrays, strategy: Mapping[str, Any]) -> Arrays:
        """Return Δθ. `strategy` has the settings that came with the weights."""


def make_client_app(open_client: Callable[[int], Learner], mods: Sequence[Mod] = ()) -> ClientApp:
    """Return an app that says who it is when queried, and answers θ with Δθ.

    It sends no loss and evaluates nothing, because such figures would escape ε.

    Args:
        open_client: Returns the client with a node's `partition-id`.
        mods: Flower mods, such as an aggregation protocol's.
    """
    app, unpack = ClientApp(mods=list(mods)), Once[Arrays]()

    @app.query()
    def introduce(message: Message, context: Context) -> Message:
        number = int(context.node_config["partition-id"])
        facts = MetricRecord({"client": number, "num-examples": open_client(number).weight})
        return Message(RecordDict({"metrics": facts}), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        client = open_client(int(context.node_config["partition-id"]))
        strategy = dict(message.content.config_records["config"])
        weights = dict(unpack(sent_bytes(message), lambda: arrays_in(message)))
        update = client.update(cast(int, strategy["server-round"]), weights, strategy)
        metrics = MetricRecord({"num-examples": client.weight})
        arrays = to_record(update, held=IN_PROCESS.get() or FOR_MOD in message.content)
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app
