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
from .batches import Batch, CrossEntropy, trained_parameters
from .patching import Listener, contained
from .privacy import Noise
from .turn import Turn

_MOST_PENDING = 4096  # forward passes that a later backward pass may still turn out to use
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
        every = (array for record in records.values() for array in record.values())
        self.unreadable = any(array.data and array.stype != "numpy.ndarray" for array in every)

    def beyond(self, other: Arrays) -> bool:
        """Whether it holds an array that `other` does not."""
        return bool(self._bytes) and not {*self._bytes.values()} <= {*other._bytes.values()}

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
        pending: Forward passes since the last backward pass.
        unused: Earlier ones that gave no gradient: evaluations, or features to train on later.
        unclaimed: Batches that have given gradients outside a message, until an optimizer steps.
        rows: Those in the gradients since the last step.
        frozen: Whether the last gradient stopped short of the Hugging Face model.
        clipped: Whether Opacus's ghost clipping made every one of those gradients.
    """

    def __init__(self) -> None:
        self.depth = self.rows = 0
        self.mixed = self.frozen = self.in_backward = False
        self.clipped = True
        self.ghost_passes: int | None = None  # so far, while its loss runs them
        self.message: tuple[Turn, Arrays] | None = None
        self.pending: list[Batch] = []
        self.unused: list[Batch] = []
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
    _thread.message, turn.ledger.rows, _thread.rows = None, _thread.rows, 0
    flush_evaluated()
    if isinstance(reply, BaseException) or reply.has_error():
        error = repr(reply) if isinstance(reply, BaseException) else reply.error.reason
        if kind == "train" or turn.parameters:
            turn.end({}, {}, error=error or "it gave no reason")
        return
    numbers = *reply.content.metric_records.values(), *reply.content.config_records.values()
    arrays, trained = Arrays(reply.content.array_records), kind == "train" or turn.parameters
    # The older API asks a client for its first weights, before any training.
    unchecked = arrays.unreadable or (
        not trained and kind != "get_parameters" and arrays.beyond(sent)
    )
    journal.write(
        "released", names=[n for record in numbers for n in record], arrays=bool(unchecked)
    )
    if trained:
        size = sum(record.count_bytes() for record in reply.content.values())
        turn.end(sent.tensors, arrays.tensors, received_bytes=size)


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
    if _thread.ghost_passes is not None:
        _thread.ghost_passes += 1
    # Checkpointing calls it again from inside, and ghost clipping twice for each batch.
    if _thread.in_backward or _thread.ghost_passes == 2 or not (_thread.pending or _thread.frozen):
        return
    pending, _thread.pending = _thread.pending, []
    loss = tensors if torch.is_tensor(tensors) else tensors[0]
    known = _thread.message[0].parameters if _thread.message else None
    trained, entropy = [] if known else trained_parameters(loss), CrossEntropy.of(loss)
    _thread.in_backward = True
    yield
    _thread.in_backward, _thread.frozen = False, not any(batch.learned for batch in pending)
    if pending:  # no gradient reaches a frozen backbone, and then its last batch counts
        learned = [batch for batch in pending if batch.learned] or pending[-1:]
        _thread.unused += [batch for batch in pending if not any(batch is b for b in learned)]
    else:  # a head is trained on features that were computed before
        learned, _thread.unused = _thread.unused, []
    rows = sum(batch.size for batch in learned)
    if entropy and pending and len(learned) == 1:
        learned[0].take_labels(entropy.targets)
    if entropy and _thread.frozen and not (pending and learned[0].target in ("tokens", "other")):
        rows = entropy.targets.numel()
    _thread.rows += rows
    _thread.clipped &= _thread.ghost_passes is not None
    _thread.mixed |= bool(entropy and entropy.mixes(rows)) or any(
        b.predicts_padding for b in learned
    )
    while len(_thread.unused) > _MOST_PENDING:
        _note_evaluated(_thread.unused.pop(0))
    if not _thread.message:
        _thread.unclaimed += learned
        _thread.trained = trained
        return
    turn, sent = _thread.message
    if learned and not turn.parameters:
        parameters = weights.parameters_of(learned[0].model, trained)
        turn.begin(learned[0], parameters, sent.tensors, tokenizers)
    for batch in learned:
        turn.add(batch)


def on_ghost_backward(_: Any) -> Listener:
    """Listen to the loss that Opacus returns for ghost clipping. No other loss clips anything."""
    _thread.ghost_passes = 0
    yield
    _thread.ghost_passes = None


def on_noise(optimizer: Any) -> Listener:
    """Listen to the `add_noise` of Opacus's optimizer."""
    _thread.noisy = Noise.of(optimizer)
    yield


def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Note a step now, or if it has a closure that still computes the gradient, after that."""
    if not callable(closure := kwargs.get("closure") or (args[1] if len(args) > 1 else None)):
        return _note_step(optimizer)

    def noting() -> Any:
        loss = closure()
        with contained():
            _note_step(optimizer)
        return loss

    return args[:1], kwargs | {"closure": noting}


def _note_step(optimizer: Any) -> None:
    """Give a step to its turn. Outside a message, it may begin a new one."""
    if turn := _thread.message[0] if _thread.message else _script_turn(optimizer):
        turn.step(optimizer, _thread.rows)
        turn.ledger.rows = _thread.rows
        turn.ledger.charge(optimizer, _thread.noisy, mixed=_thread.mixed, ghost=_thread.clipped)
    _thread.noisy, _thread.rows, _thread.mixed, _thread.clipped = None, 0, False, True


def after_step() -> None:
    """Keep a script's weights."""
    if _script and not _thread.message:
        _script.stepped()


def _script_turn(optimizer: Any) -> Turn | None:
    global _script
    batches, _thread.unclaimed = _thread.unclaimed, []
    goes_on = _script and optimizer in _script.optimizers and _script.state() == _script.left_at
    if batches and not goes_on:
        end_script(last=False)
        _script = _Script()
        _script.begin(batches[0], _thread.trained)
    if _script:
        _script.optimizers.add(optimizer)
        for batch in batches:
            _script.turn.add(batch)
    return _script.turn if _script else None


def end_script(*, last: bool = True) -> None:
    """Write the turn of a training without messages, if there is one."""
    global _script
    script, _script = _script, None
    if script:
        script.turn.ledger.rows = _thread.rows if last else 0
        script.turn.end(script.before, script.after, in_script=True)


def flush_evaluated() -> None:
    """Write the batches that no backward pass has followed."""
    batches, _thread.unused, _thread.pending = _thread.unused + _thread.pending, [], []
    _thread.frozen = False
    for batch in batches:
        _note_evaluated(batch)


def _note_evaluated(batch: Batch) -> None:
    """Records that the app only evaluates are the best baseline that there is."""
    if len(_evaluated) >= _MOST_EVALUATED or journal.room_for_records() <= 0:
        return
    if new := [row for row in batch.rows() if hash(tuple(row[0])) not in _evaluated]:
        _evaluated.update(hash(tuple(row[0])) for row in new)
        journal.write("evaluated", model_type=batch.model.config.model_type, records=new)
