"""One client on Flower's deployment runtime: a SuperNode, and an executor for its messages.

The engines run this module in a process of its own, by `SuperLink.start_node`.
"""

import logging
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path

from flwr.clientapp.typing import ClientAppCallable

from fedsim.federation.engines.flower.client_app import app
from fedsim.federation.engines.flower.executor import Executor
from fedsim.federation.engines.flower.keys import Keys
from fedsim.federation.engines.flower.preload import preload
from fedsim.federation.engines.flower.processes import LOOPBACK, free_port, launching
from fedsim.federation.engines.flower.superlink import SuperLink
from fedsim.federation.flower_internals import shorten_waits

_RETRY_SECONDS = 60
_SUPERNODE = "from fedsim.federation.flower_internals import run_supernode; run_supernode()"


def run_node(
    link: SuperLink,
    client: int,
    *,
    logs: Path,
    app: ClientAppCallable = app,
    over: Callable[[], bool] = lambda: False,
) -> bool:
    """Answer messages until `over` returns True. Return False if the SuperNode gave up first.

    Args:
        link: The SuperLink to join.
        client: This client's number.
        logs: The folder for `client-N.log`.
        app: Turns a message into its reply.
        over: Asked between messages.
    """
    port, secret = free_port(), secrets.token_bytes()
    with launching(logs) as launcher:
        (secret_file := launcher.scratch / "executor.secret").write_bytes(secret)
        bell = launcher.scratch / "bell"
        supernode = launcher.start(
            f"client-{client}",
            *(sys.executable, "-c", _SUPERNODE, bell, "--superlink", link.address),
            *("--root-certificates", link.keys.certificate),
            *("--auth-supernode-private-key", link.keys.node_key(client)),
            *("--superexec-auth-secret-file", secret_file),
            *("--host", LOOPBACK, "--port", str(port), "--isolation", "process"),
            *("--node-config", f"partition-id={client}", "--max-wait-time", str(_RETRY_SECONDS)),
            grace=3,  # to sign off, or the SuperLink counts it as connected for another minute
        )
        shorten_waits()
        # While the others start, and so not within the first round's time limit.
        preload("fedsim.federation.client.client")
        executor = Executor(app, f"{LOOPBACK}:{port}", secret)
        while not over():
            if supernode.poll() is not None:
                return False
            if bell.exists():
                bell.unlink()
                if not executor.step():
                    time.sleep(0.2)  # the SuperNode may not listen yet
                    bell.touch()
            time.sleep(0.02)
    return True


if __name__ == "__main__":
    tracebacks = logging.getLogger("fedsim.client")  # which go to the client's own log file
    tracebacks.setLevel(logging.DEBUG)
    tracebacks.addHandler(logging.StreamHandler())
    host, port, keys, number, folder = sys.argv[1:]
    run_node(SuperLink(host, int(port), Keys(Path(keys))), int(number), logs=Path(folder))
