"""Runs a Flower app on Flower's simulation runtime, as `flwr run` would, in the app's own Python.

`flwr run` itself would leave a server that takes code from anyone, install packages, and leave the
app's data files out of its bundle.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any


class _Configured:
    """Stands in for an app, and gives it the run config. Each process imports the app itself."""

    def __init__(self, name: str, run_config: dict[str, Any]) -> None:
        self._name, self._run_config = name, run_config

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = kwargs.get("context") or args[-1]
        empty, context.run_config = context.run_config, dict(self._run_config)
        try:
            return resolve_name(self._name)(*args, **kwargs)
        finally:
            context.run_config = empty  # the runtime checks that it is as it gave it


def main(server: str, client: str, clients: str, run_config: str) -> None:
    """Run the app in the working folder."""
    sys.path.insert(0, str(Path.cwd()))
    from flwr.simulation import run_simulation

    for name in (server, client):  # so that a failed import is the app's own error
        resolve_name(name)
    import torch

    resources: Any = {
        "num_cpus": min(2, os.cpu_count() or 1),
        "num_gpus": int(torch.cuda.is_available()),
    }
    apps: list[Any] = [_Configured(name, json.loads(run_config)) for name in (server, client)]
    run_simulation(apps[0], apps[1], int(clients), backend_config={"client_resources": resources})


if __name__ == "__main__":
    main(*sys.argv[1:])
