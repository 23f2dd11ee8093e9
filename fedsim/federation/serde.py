"""Between named arrays and Flower's `ArrayRecord`."""

import io
import math
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedsim.core.update import Arrays

_NPY = "numpy.ndarray"
FOR_MOD = "fedsim.for-mod"
"""A record by which a mod tells the app that its reply will not leave the process."""
IN_PROCESS = ContextVar("in_process", default=False)
"""Whether the reply that is being made goes to a server in this process."""


class _Held(Array):
    """Values that stay in this process. They become bytes only if someone asks for those."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.dtype, self.shape, self.stype = str(values.dtype), values.shape, _NPY
        self.values = values.view()
        self.values.flags.writeable = False

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return to_array(self.values).data


def to_array(values: NDArray[Any]) -> Array:
    """Return `Array(values)`, copying the values once where Flower copies them twice."""
    values = np.asarray(values, order="C")
    data = b"".join([_header(values), values.reshape(-1).view(np.uint8).data])
    return Array(dtype=str(values.dtype), shape=values.shape, stype=_NPY, data=data)


def _header(values: NDArray[Any]) -> bytes:
    npy.write_array_header_1_0(header := io.BytesIO(), npy.header_data_from_array_1_0(values))
    return header.getvalue()


def count_bytes(content: RecordDict) -> int:
    """Return a message's size as it is sent, or would be if it left the process."""

    def size(array: Array) -> int:
        held = isinstance(array, _Held) and len(_header(array.values)) + array.values.nbytes
        return held or len(array.data)

    others = (record for record in content.values() if not isinstance(record, ArrayRecord))
    arrays = (pair for record in content.array_records.values() for pair in record.items())
    return sum(r.count_bytes() for r in others) + sum(len(k) + size(a) for k, a in arrays)


def sent_bytes(message: Message) -> list[object]:
    """Return the names and the bytes of a message's arrays, which copies of it share."""
    records = message.content.array_records.values()
    return [part for record in records for name, a in record.items() for part in (name, a.data)]


def view(array: Array) -> NDArray[Any]:
    """Return `array.numpy()`, but read-only and with no copy."""
    if isinstance(array, _Held):
        return array.values
    stream = io.BytesIO(array.data)
    if array.stype != _NPY or npy.read_magic(stream) != (1, 0):
        return array.numpy()
    shape, fortran, dtype = npy.read_array_header_1_0(stream)
    values = np.frombuffer(array.data, dtype, math.prod(shape), stream.tell())
    return values.reshape(shape, order="F" if fortran else "C")


def to_record(arrays: Mapping[str, NDArray[Any]], *, held: bool = False) -> ArrayRecord:
    """Pack arrays for a message. One that will not leave the process is `held`, with no copy."""
    record, pack = ArrayRecord(), _Held if held else to_array
    for name, array in arrays.items():  # the constructor would make each a plain `Array`
        record[name] = pack(array)
    return record


def from_record(record: ArrayRecord) -> Arrays:
    """Unpack floating-point arrays as read-only float32. FedAdam, for one, returns float64."""
    arrays = ((name, view(array)) for name, array in record.items())
    return {k: a.astype(np.float32, copy=False) for k, a in arrays if a.dtype.kind == "f"}


def arrays_in(message: Message) -> Arrays:
    """Unpack a message's first `ArrayRecord`, whatever key it is under."""
    return from_record(next(iter(message.content.array_records.values()), ArrayRecord()))


def same_arrays(record: ArrayRecord, original: ArrayRecord) -> bool:
    """Whether a record holds all of the original's arrays, unchanged."""
    return all(name in record and record[name].data == a.data for name, a in original.items())
