"""Stopping an attack that does not watch the time itself."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CHECK_SECONDS = 0.1


class CpuLimitPassed(BaseException):
    """Not an `Exception`, so that an attack's own handlers let it through."""


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raise `CpuLimitPassed` in the block once it has used this much CPU time for each thread."""
    end = time.process_time() + seconds * torch.get_num_threads()
    attacker, over, lock = threading.get_ident(), threading.Event(), threading.Lock()

    def watch() -> None:
        while not over.wait(_CHECK_SECONDS):
            with lock:
                if time.process_time() > end and not over.is_set():
                    # A timer signal would work only on Unix, in the main thread.
                    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                    raise_in(ctypes.c_ulong(attacker), ctypes.py_object(CpuLimitPassed))
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            over.set()
