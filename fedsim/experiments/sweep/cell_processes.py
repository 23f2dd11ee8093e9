"""Where the processes of cells come from. This module needs no torch."""

import multiprocessing
from typing import Any

_IMPORTS = ["fedsim.experiments.sweep.attempt", "transformers.modeling_utils"]


def warm_context() -> Any:
    """Return a `multiprocessing` context whose processes fork from one that has imported torch.

    The first call starts that one, and does not wait for it. On Windows, each process starts anew.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(_IMPORTS)
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")
