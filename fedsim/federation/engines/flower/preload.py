"""Importing torch and transformers in a party's process."""

import gc
from functools import cache
from importlib import import_module


@cache
def preload() -> None:
    """Import them, and hide their objects from the garbage collector.

    They last as long as the process. Passes over them would take a quarter of the import's time,
    and nearly half a second after each message.
    """
    gc.disable()
    try:
        from fedsim.models.load import quiet

        with quiet():
            import_module("transformers.modeling_utils")
        gc.freeze()
    finally:
        gc.enable()
