"""Secure aggregation for a Flower app that is not fedsim's, whose clients send whole weights.

One exchange goes before the protocol's four: each client trains, keeps its Δθ, and tells only its
weight in the mean, which the encoding needs in advance.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsim.core.errors import InputError
from fedsim.core.update import Upload
from fedsim.defenses.secagg.client import Refused
from fedsim.defenses.secagg.fixed_point import FixedPoint
from fedsim.defenses.secagg.parameters import SecAggParameters
from fedsim.federation.aggregation.collector import (
    Contribution,
    Member,
    RoundContext,
    RoundStats,
    Unusable,
)
from fedsim.federation.aggregation.secagg.collector import MaskingCollector
from fedsim.federation.aggregation.secagg.messages import is_training, model_hash
from fedsim.federation.aggregation.secagg.mod import MaskingMod
from fedsim.federation.grid_decorator import GridDecorator
from fedsim.federation.serde import arrays_in, to_record
from fedsim.federation.server.strategy_factory import works_on_sum

_HOLD, _HELD = "secure-sum.hold", "secure-sum.held"
_log = logging.getLogger("fedsim")


@dataclass(frozen=True, kw_only=True)
class SecureSum:
    """Both ends of secure aggregation: `mod` for the ClientApp, and `wrap` for the server's grid.

    Attributes:
        threshold: The fewest clients that can finish a round; more than half of those sampled.
        max_value: The largest change to one parameter in a round.
        bind_to_model: Whether masks cancel only among clients that were sent the same weights.
        weighted_by_key: The one metric that a client tells: the strategy's key of that name.
    """

    threshold: int
    max_value: float = 1.0
    bind_to_model: bool = True
    weighted_by_key: str = "num-examples"

    def __post_init__(self) -> None:
        if self.threshold < 2 or not 0 < self.max_value < float("inf"):
            raise InputError("SecureSum: threshold must be at least 2, and max_value above 0.")

    def wrap(self, grid: Grid, strategy: Strategy) -> Grid:
        """Return a grid that gives `strategy` one reply a round: the clients' weighted mean."""
        return _SumGrid(grid, self, strategy)

    def mod(self, message: Message, context: Context, train: ClientAppCallable) -> Message:
        """Let trained weights leave only under masks. Other kinds of message pass."""
        if not is_training(message):
            return train(message, context)
        if _HOLD in message.content:
            return _train_and_hold(message, context, train, self.weighted_by_key)

        place = cast(dict[str, Any], context.state.get(_HOLD, {}))
        # A huge cohort would coarsen its scale.
        if not 0 < place.get("cohort", 0) < 2 * self.threshold:
            raise Refused("this client has not trained in a cohort that fits its threshold")

        def release(request: Message, _: Context) -> Message:
            metrics = MetricRecord({"num-examples": place["weight"]})
            held = RecordDict({_HELD: context.state.pop(_HELD), "metrics": metrics})
            return Message(held, reply_to=request)

        numbered = replace(context, node_config={"partition-id": place["client"]})
        masking = MaskingMod(self._parameters(place["cohort"]), None, place["model"])
        return masking(message, numbered, release)

    def _parameters(self, cohort: int) -> SecAggParameters:
        encoding, quorum = FixedPoint(self.max_value, cohort), self.threshold
        return SecAggParameters(encoding, cohort, quorum, quorum, bind_to_model=self.bind_to_model)


def _train_and_hold(
    message: Message, context: Context, train: ClientAppCallable, key: str
) -> Message:
    place = cast(ConfigRecord, message.content.pop(_HOLD))
    before, place["model"] = arrays_in(message), model_hash(message.content)
    if (reply := train(message, context)).has_error():
        return reply
    after = arrays_in(reply)
    if {k: a.shape for k, a in after.items()} != {k: a.shape for k, a in before.items()}:
        raise ValueError("under SecureSum, a client must return the arrays that it was sent")
    context.state[_HELD] = to_record({name: after[name] - before[name] for name in before})
    weight = next(iter(reply.content.metric_records.values()))[key]
    place["weight"], context.state[_HOLD] = weight, place
    return Message(RecordDict({_HOLD: MetricRecord({"weight": weight})}), reply_to=message)


class _SumGrid(GridDecorator):
    def __init__(self, inner: Grid, options: SecureSum, strategy: Strategy) -> None:
        from fedsim.federation.server.eavesdropper import Eavesdropper  # clients need no torch

        super().__init__(inner)
        self._options, self._round = options, 0
        self._overhear = strategy.overhear if isinstance(strategy, Eavesdropper) else None
        strategy = strategy.strategy if isinstance(strategy, Eavesdropper) else strategy
        if not works_on_sum(type(strategy)):
            raise InputError(
                f"SecureSum: {type(strategy).__name__} needs each client's update, and would get "
                "only their mean. If the mean is enough, set works_on_sum = True on its class."
            )
        if (key := getattr(strategy, "weighted_by_key", "num-examples")) != options.weighted_by_key:
            raise InputError(
                f"SecureSum: the strategy weighs clients by '{key}', which they do not tell. "
                f"Give SecureSum weighted_by_key='{key}' on both ends."
            )

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        if not any(map(is_training, sent)):
            return self.inner.send_and_receive(sent, timeout=timeout)
        threshold = self._options.threshold
        if 2 * threshold <= len(sent):
            raise InputError(
                f"SecureSum: threshold is {threshold}, but must be more than half of a round's "
                f"{len(sent)} clients. Raise it, or sample fewer."
            )
        if self._options.bind_to_model and len({model_hash(m.content) for m in sent}) > 1:
            raise InputError(
                "SecureSum: the strategy sends clients different weights, so their masks would not "
                "cancel. If the clients accept that, set bind_to_model=False on both ends."
            )
        self._round += 1
        nodes = [message.metadata.dst_node_id for message in sent]
        layout = {name: array.shape for name, array in arrays_in(sent[0]).items()}
        cohort = {node: Member(client, 0) for client, node in enumerate(nodes)}
        context = RoundContext(self._round, cohort, layout, timeout=timeout)
        parameters, replies = self._options._parameters(len(nodes)), []
        collector = _HoldingCollector(self.inner, context, parameters)
        for item in collector.collect(sent):
            match item:
                case Upload() if self._overhear:  # which knows clients by their node ids
                    whose = tuple(nodes[client] for client in item.contributors)
                    target = whose[0] if item.masked else item.target
                    self._overhear(replace(item, target=target, contributors=whose))
                case Contribution():
                    replies.append(self._reply(item, to=sent[item.client]))
                case RoundStats():
                    if item.aborted:
                        _log.warning("The round is aborted: %s.", item.aborted)
                    for client, why in item.dropped.items():
                        _log.warning("Node %d dropped out: %s", nodes[client], why)
        return replies

    def _reply(self, mean: Contribution, *, to: Message) -> Message:
        """Return θ + mean Δθ under the strategy's own keys. Integer arrays stay as they were."""
        key, weights = next(iter(to.content.array_records.items()))
        arrays = ArrayRecord()
        for name, array in weights.items():
            before = array.numpy()
            after = before + mean.update[name] if name in mean.update else before
            arrays[name] = Array(np.asarray(after, before.dtype))
        metrics = MetricRecord({self._options.weighted_by_key: mean.weight})
        return Message(RecordDict({key: arrays, "metrics": metrics}), reply_to=to)


class _HoldingCollector(MaskingCollector):
    """Has the clients train and tell their weights, and then plays the protocol."""

    _sent: Message

    def _model_hash(self, sent: Message) -> str:
        return super()._model_hash(self._sent)  # the stages themselves carry no weights

    def _play(self, train_messages: dict[int, Message]) -> Iterator[Upload | Contribution]:
        holds, self._sent = {}, next(iter(train_messages.values()))
        for client, message in train_messages.items():
            hold = ConfigRecord({"client": client, "cohort": len(train_messages)})
            content = RecordDict({**message.content, _HOLD: hold})
            holds[client] = Message(content, self._nodes[client], message.metadata.message_type)
        self._weights = dict(self._exchange(holds, _read_weight))
        yield from super()._play(
            {c: Message(RecordDict(), self._nodes[c], MessageType.TRAIN) for c in self._weights}
        )


def _read_weight(client: int, reply: Message) -> int:
    weight = cast(int, reply.content.metric_records[_HOLD]["weight"])
    if not 0 < weight < float("inf"):
        raise Unusable("its weight is not a positive number")
    return weight
