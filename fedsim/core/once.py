"""Doing some work once for all the clients in a process, who are sent the very same weights."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """Remembers one result. It holds on to its inputs, so that no others can take their place."""

    def __init__(self) -> None:
        self._last: tuple[Sequence[object], T] | None = None

    def __call__(self, inputs: Sequence[object], compute: Callable[[], T]) -> T:
        """Return `compute()`, unless the last call had these very `inputs`, which cannot change."""
        last = self._last
        if not (last and len(inputs) == len(last[0]) and all(map(is_, inputs, last[0]))):
            self._last = last = None  # so that two models are never held at once
            self._last = last = inputs, compute()
        return last[1]
