"""Between named arrays and Flower's `ArrayRecord`."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message

from fedsim.update import Arrays


def to_record(arrays: Arrays) -> ArrayRecord:
    """Pack arrays for a message."""
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """Unpack a record's floating-point arrays as float32. FedAdam, for one, returns float64."""
    arrays = ((name, array.numpy()) for name, array in record.items())
    return {k: a.astype(np.float32, copy=False) for k, a in arrays if a.dtype.kind == "f"}


def arrays_in(message: Message) -> Arrays:
    """Unpack a message's first `ArrayRecord`, whatever key it is under."""
    return from_record(next(iter(message.content.array_records.values()), ArrayRecord()))
