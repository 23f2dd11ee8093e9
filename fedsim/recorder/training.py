"""Following forward passes, backward passes and steps, and giving each to its turn.

In a Flower app, a turn is a message. Outside one, it lasts while one optimizer goes on from the
weights that it left.
"""

from __future__ import annotations

import inspect
import io
import threading
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from . import journal, weights
from .batches import Batch, cross_entropy_of, trained_parameters, weighs_rows_by_length
from .patching import Listener
from .privacy import Noise
from .turn import Turn

_MOST_PENDING = 16  # forward passes that one backward pass may still reach
_MOST_EVALUATED = 2048  # different records for each process

tokenizers: list[Any] = []
"""The last few that the app made."""
_evaluated: set[int] = set()


class Arrays:
    """A message's arrays. Flower's older API empties a message as it reads it."""

    def __init__(self, records: Mapping[str, Any]) -> None:
        by_size = sorted(records.items(), key=lambda item: -item[1].count_bytes())
        self._bytes = {
            key if place == 0 else f"{name}/{key}": array.data
            for place, (name, record) in enumerate(by_size)
            for key, array in record.items()
            if array.stype == "numpy.ndarray"
        }

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By key. Those beside the largest record, which holds the weights, are `record/key`."""
        return {key: decode(data) for key, data in self._bytes.items()}


def decode(data: bytes) -> Tensor:
    """Return an array that Flower has serialized."""
    return torch.from_numpy(np.load(io.BytesIO(data))).contiguous()


class _Script:
    """The turn of a training without messages."""

    def __init__(self) -> None:
        self.turn, self.optimizers = Turn(), WeakSet[Any]()
        self.before: dict[str, Tensor] = {}
        self.after: dict[str, Tensor] = {}
        self.left_at: object = None

    def begin(self, batch: Batch, trained: list[Tensor]) -> None:
        parameters = weights.parameters_of(batch.model, trained)
        self.before = {k: weights.copy_of(t) for k, t in parameters.items() if t.requires_grad}
        self.turn.begin(batch, parameters, self.before, tokenizers)

    def state(self) -> object:
        return [weights.signature(self.turn.parameters[name]) for name in list(self.before)[-2:]]

    def stepped(self) -> None:
        """Any step may be the last, and the script may then load other weights."""
        self.left_at = self.state()
        if self.turn.keeps:
            self.after = {k: weights.copy_of(self.turn.parameters[k]) for k in self.before}


class _Thread(threading.local):
    """What one thread is in the middle of.

    Attributes:
        pending: Forward passes that no backward pass has followed yet.
        unclaimed: Batches that have given gradients outside a message, until an optimizer steps.
    """

    def __init__(self) -> None:
        self.depth, self.token_mean = 0, False
        self.message: tuple[Turn, Arrays] | None = None
        self.pending: list[Batch] = []
        self.unclaimed: list[Batch] = []
        self.trained: list[Tensor] = []
        self.noisy: Noise | None = None


_thread = _Thread()
_script: _Script | None = None


def on_message(_: Any, message: Any, context: Any) -> Listener:
    """Listen to `ClientApp.__call__`, which is outside all of the app's mods."""
    content, kind = message.content, message.metadata.message_type.partition(".")[0]
    rounds = [config.get("server-round") for config in content.config_records.values()]
    client = context.node_config.get("partition-id", context.node_id)
    turn = Turn(client, next(filter(None, rounds), message.metadata.group_id))
    _thread.message = turn, (sent := Arrays(content.array_records))
    reply = yield
    _thread.message = None
    flush_evaluated()
    if isinstance(reply, BaseException) or reply.has_error():
        error = repr(reply) if isinstance(reply, BaseException) else reply.error.reason
        if kind == "train" or turn.parameters:
            turn.end({}, {}, error=error or "it gave no reason")
        return
    numbers = *reply.content.metric_records.values(), *reply.content.config_records.values()
    journal.write("released", names=[name for record in numbers for name in record])
    if kind == "train" or turn.parameters:
        size = sum(record.count_bytes() for record in reply.content.values())
        turn.end(sent.tensors, Arrays(reply.content.array_records).tensors, received_bytes=size)


def on_forward(model: Any, /, *args: Any, **kwargs: Any) -> Listener:
    """Listen to a Hugging Face model. Of nested ones, only the outermost counts."""
    _thread.depth += 1
    try:
        output = yield
    finally:
        _thread.depth -= 1
    arguments = dict(zip(_argument_names(type(model).forward), args, strict=False)) | kwargs
    generating = arguments.get("past_key_values") is not None and not torch.is_grad_enabled()
    if not (_thread.depth or generating or isinstance(output, BaseException)):
        _thread.pending.append(batch := Batch.of(model, arguments))
        batch.watch(output)
        if len(_thread.pending) > _MOST_PENDING:
            _note_evaluated(_thread.pending.pop(0))


@cache
def _argument_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def on_backward(tensors: Any, *_: Any, **__: Any) -> Listener:
    """Listen to `torch.autograd.backward`, which `Tensor.backward` calls."""
    pending, _thread.pending = _thread.pending, []  # checkpointing calls it again from inside
    if not pending:
        return
    loss = tensors if torch.is_tensor(tensors) else tensors[0]
    known = _thread.message[0].parameters if _thread.message else None
    trained, entropy = [] if known else trained_parameters(loss), cross_entropy_of(loss)
    yield
    # No gradient reaches a frozen backbone, and then its last batch is the one that counts.
    learned = [batch for batch in pending if batch.learned] or pending[-1:]
    if entropy and len(learned) == 1:
        learned[0].take_labels(entropy[0])
        _thread.token_mean |= entropy[1] and weighs_rows_by_length(entropy[0], learned[0].size)
    for batch in pending:
        if not any(batch is each for each in learned):
            _note_evaluated(batch)
    if _thread.message:
        turn, sent = _thread.message
        if not turn.parameters:
            parameters = weights.parameters_of(learned[0].model, trained)
            turn.begin(learned[0], parameters, sent.tensors, tokenizers)
        for batch in learned:
            turn.add(batch)
    else:
        _thread.unclaimed += learned
        _thread.trained = trained


def on_noise(optimizer: Any) -> Listener:
    """Listen to the `add_noise` of Opacus's optimizer."""
    _thread.noisy = Noise.of(optimizer)
    yield


def before_step(optimizer: Any) -> None:
    """Give a step to its turn. Outside a message, it may begin a new one."""
    turn = _thread.message[0] if _thread.message else _script_turn(optimizer)
    noisy, _thread.noisy = _thread.noisy, None
    token_mean, _thread.token_mean = _thread.token_mean, False
    if turn:
        turn.step(optimizer)
        turn.ledger.charge(optimizer, noisy, token_mean=token_mean)


def after_step() -> None:
    """Keep a script's weights."""
    if _script and not _thread.message:
        _script.stepped()


def _script_turn(optimizer: Any) -> Turn | None:
    global _script
    batches, _thread.unclaimed = _thread.unclaimed, []
    goes_on = _script and optimizer in _script.optimizers and _script.state() == _script.left_at
    if batches and not goes_on:
        end_script()
        _script = _Script()
        _script.begin(batches[0], _thread.trained)
    if _script:
        _script.optimizers.add(optimizer)
        for batch in batches:
            _script.turn.add(batch)
    return _script.turn if _script else None


def end_script() -> None:
    """Write the turn of a training without messages, if there is one."""
    global _script
    script, _script = _script, None
    if script:
        script.turn.end(script.before, script.after, in_script=True)


def flush_evaluated() -> None:
    """Write the batches that no backward pass has followed."""
    while _thread.pending:
        _note_evaluated(_thread.pending.pop(0))


def _note_evaluated(batch: Batch) -> None:
    """Records that the app only evaluates are the best baseline that there is."""
    if len(_evaluated) >= _MOST_EVALUATED or journal.room_for_records() <= 0:
        return
    if new := [row for row in batch.rows() if hash(tuple(row[0])) not in _evaluated]:
        _evaluated.update(hash(tuple(row[0])) for row in new)
        journal.write("evaluated", model_type=batch.model.config.model_type, records=new)
