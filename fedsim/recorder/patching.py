"""Listening to a library's functions, from the moment that the app imports it."""

from __future__ import annotations

import functools
import importlib.util
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import journal

Listener = Generator[None, Any, None]
"""It runs up to its `yield` before a call, and is then sent the result or the exception."""
_failures: set[str] = set()


@contextmanager
def contained() -> Iterator[None]:
    """Note an error of the recorder's, and let the training go on."""
    try:
        yield
    except StopIteration:
        pass
    except Exception as error:
        if (cause := f"{type(error).__name__}: {error}") not in _failures:
            _failures.add(cause)
            with suppress(Exception):
                print(f"fedsim's recorder failed. {traceback.format_exc()}", file=sys.stderr)
                journal.write("failure", cause=cause)


def listen(
    owner: Any,
    name: str,
    listener: Callable[..., Listener],
    unless: Callable[[], bool] | None = None,
) -> None:
    """Run `listener` around each call of a function or a method, with the same arguments."""
    original = getattr(owner, name)
    if getattr(original, "fedsim_listens", False):
        return

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if unless is not None and unless():
            return original(*args, **kwargs)
        running = outcome = None
        with contained():
            next(started := listener(*args, **kwargs))
            running = started
        try:
            outcome = original(*args, **kwargs)
            return outcome
        except BaseException as error:
            outcome = error
            raise
        finally:
            if running:
                with contained():
                    running.send(outcome)
            del outcome  # or its traceback would keep the app's tensors alive

    call.fedsim_listens = True  # type: ignore[attr-defined]
    setattr(owner, name, call)


class AfterImport:
    """A finder for `sys.meta_path` that calls a hook on a module as soon as that has loaded."""

    def __init__(self, hooks: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._hooks, self._finding = hooks, set[str]()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        """Return what the other finders find, with a loader that also calls the hook."""
        if name not in self._hooks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)

        def loading(module: ModuleType) -> Listener:
            if not isinstance((yield), BaseException) and module.__name__ == name:
                self._hooks[name](module)

        if spec and spec.loader:
            listen(spec.loader, "exec_module", loading)
        return spec
