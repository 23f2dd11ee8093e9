"""Time limits for an attack that can stop early and still answer.

The runner gives each attempt a `Budget`. An attack's own `Deadline` ends no later than that, and
tells it when it has cut the attack short.
"""

import logging
import math
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fedsim.core.results import Guess

_log = logging.getLogger("fedsim")
_QUIET_SECONDS = 20
_SHOWN = 3  # new sentences under a line of progress
_running: "weakref.WeakSet[Deadline]" = weakref.WeakSet()
_interrupted = threading.Event()
_unwanted: ContextVar[Callable[[], bool]] = ContextVar("unwanted", default=bool)


@dataclass
class Budget:
    """What the runner allows one attempt, and learns of it.

    Attributes:
        end: The `time.thread_time` at which every deadline ends.
        cut_short: Whether the attack asked for time, and had none left.
        so_far: The last answer that it offered, in case it has to be stopped.
    """

    end: float = math.inf
    cut_short: bool = False
    so_far: Guess | None = None


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def within(budget: Budget) -> Iterator[None]:
    """Put the block's deadlines under a budget."""
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)


def time_left(own_end: float = math.inf) -> bool:
    """Whether the attack may go on. If not, its attempt counts as out of time."""
    budget = _budget.get() or Budget()
    left = time.thread_time() < min(own_end, budget.end) and not interrupted()
    budget.cut_short |= not left
    return left


def offer(guess: Guess) -> None:
    """Leave an answer that stands if the attack is stopped before it has a better one."""
    if budget := _budget.get():
        budget.so_far = guess


class Deadline:
    """Counts the CPU seconds of the thread that made it.

    That is the wall time on an idle machine. On a busy one the attack takes longer and gets as
    far, so the load cannot make a defense look better.
    """

    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._end = name, time.thread_time() + seconds
        self._start = self._last_word = time.monotonic()
        self._shown: set[str] = set()
        _running.add(self)

    def left(self) -> bool:
        """Whether there is time left. If not, the attempt counts as out of time."""
        return time_left(self._end)

    def report(self, progress: str, sentences: Iterable[str] = ()) -> None:
        """Log progress and some new sentences, if the user has waited a while since the last."""
        if (now := time.monotonic()) - self._last_word > _QUIET_SECONDS:
            self._last_word = now
            _log.info(" %s, after %.0f s: %s", self._name, now - self._start, progress)
            for text in islice((text for text in sentences if text not in self._shown), _SHOWN):
                self._shown.add(text)
                _log.info("   so far: %r", text)


def interrupted() -> bool:
    """Whether the user has asked for the answer so far."""
    return _interrupted.is_set() or _unwanted.get()()


@contextmanager
def stopping_when(unwanted: Callable[[], bool]) -> Iterator[None]:
    """End the deadlines of this thread's attacks as soon as `unwanted()` is true."""
    token = _unwanted.set(unwanted)
    try:
        yield
    finally:
        _unwanted.reset(token)


@contextmanager
def answering_on_interrupt() -> Iterator[None]:
    """Let a first Ctrl-C end the deadline of the attack that is running, so that it answers."""

    def end_deadlines(*_: Any) -> None:
        if interrupted() or not _running:
            raise KeyboardInterrupt
        _interrupted.set()
        _log.warning("Stopping with the best so far. Press Ctrl-C again to give that up.")

    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    _running.clear()  # a traceback may have kept an earlier attack's alive
    usual = signal.signal(signal.SIGINT, end_deadlines)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        _interrupted.clear()
