"""Carrying a record's arrays between processes as one.

Flower takes two HTTP requests for each array, on each of a message's three hops. With a small
model or an adapter, those cost several times as much as the training. Strategies, mods and apps
see only the message as it was.
"""

import copy
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate, pairwise

from flwr.app import Array, ArrayRecord, Message, RecordDict

_BUNDLE = "fedsim.bundle"
_LARGEST = 64 << 20  # bytes. Beyond it the requests hardly count, and one more copy does


def bundled(messages: Iterable[Message]) -> list[Message]:
    """Return copies for the wire. Messages that share a record share its bundle."""
    done: dict[int, ArrayRecord] = {}

    def once(record: ArrayRecord) -> ArrayRecord:
        if id(record) not in done:
            done[id(record)] = _bundle(record)
        return done[id(record)]

    return [_with_records(message, once) for message in list(messages)]


def unbundled(message: Message) -> Message:
    """Undo `bundled`. A damaged bundle stays as it is, and whoever reads it refuses that."""
    return _with_records(message, _unbundle)


def has_bundle(message: Message) -> bool:
    """Whether it came bundled, so that its reply may be too."""
    return any(_BUNDLE in record for record in message.content.array_records.values())


def _with_records(message: Message, change: Callable[[ArrayRecord], ArrayRecord]) -> Message:
    if not message.has_content():
        return message
    records = {
        k: change(r) if isinstance(r, ArrayRecord) else r for k, r in message.content.items()
    }
    (message := copy.copy(message)).content = RecordDict(records)
    return message


def _bundle(record: ArrayRecord) -> ArrayRecord:
    if len(record) < 2 or record.count_bytes() > _LARGEST:
        return record
    index = json.dumps([(k, a.dtype, a.shape, a.stype, len(a.data)) for k, a in record.items()])
    data = b"".join([index.encode(), b"\n", *(array.data for array in record.values())])
    return ArrayRecord({_BUNDLE: Array("uint8", (len(data),), _BUNDLE, data)})


def _unbundle(record: ArrayRecord) -> ArrayRecord:
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        data = record[_BUNDLE].data
        index = json.loads(data[: (start := data.index(b"\n") + 1)])
        sizes = [abs(size) for *_, size in index]  # so that no byte is copied twice
        places = pairwise(accumulate(sizes, initial=start))
        return ArrayRecord(
            {
                name: Array(dtype, tuple(shape), stype, data[slice(*place)])
                for (name, dtype, shape, stype, _), place in zip(index, places, strict=True)
            }
        )
    return record
