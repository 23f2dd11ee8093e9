"""Importing torch and transformers in a party's process."""

import gc
from functools import cache
from importlib import import_module


@cache
def preload(*more: str) -> None:
    """Import them and `more`, and hide their objects from the garbage collector.

    They last as long as the process. Passes over them would take a quarter of the import's time,
    and nearly half a second after each message.
    """
    gc.disable()
    try:
        from fedsim.models.load import quiet

        with quiet():
            for module in ("transformers.modeling_utils", *more):
                import_module(module)
        gc.freeze()
    finally:
        gc.enable()
