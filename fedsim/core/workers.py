"""Calling functions in processes of their own, which end with this one however it ends."""

import _thread
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

from fedsim.core.errors import RunError

T = TypeVar("T")
_LAST_WORDS_SECONDS = 30  # for a run to note that it was interrupted


class Workers:
    """Unlike a pool, it starts a process for each call, so one that is killed fails no other.

    Leaving the block interrupts those that are still at work, as Ctrl-C would.
    """

    def __init__(self, context: Any) -> None:
        """`context` is one of `multiprocessing`'s."""
        self._context, self._started = context, list[BaseProcess]()

    def submit(self, function: Callable[[], T], *, threads: int) -> Future[T]:
        """Start a call, on so many of torch's threads."""
        ours, theirs = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_work, args=(function, threads, theirs))
        process.start()
        theirs.close()
        self._started = [*filter(BaseProcess.is_alive, self._started), process]
        future = Future[T]()
        threading.Thread(target=_receive, args=(ours, future), daemon=True).start()
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            process.terminate()
        for process in self._started:
            process.join(_LAST_WORDS_SECONDS)
            process.kill()


def _receive(pipe: Connection, future: Future[T]) -> None:
    with pipe:
        try:
            failed, value = pipe.recv()
        except (EOFError, OSError):
            failed, value = True, RunError("Its process died, perhaps for lack of memory.")
        except Exception as error:  # an answer that cannot be unpickled
            failed, value = True, error
    (future.set_exception if failed else future.set_result)(value)


def _work(function: Callable[[], object], threads: int, pipe: Connection) -> None:
    import torch

    # A fork inherits the parent's spinner, and with it a lock that nobody will release.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on, once
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    with suppress(KeyboardInterrupt, BrokenPipeError):
        answer: tuple[bool, object]
        try:
            answer = False, function()
        except Exception as error:
            answer = True, error
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # nothing is left to tidy up
        pipe.send(answer)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        _thread.interrupt_main(signal.SIGTERM)
