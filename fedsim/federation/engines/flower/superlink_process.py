"""Flower's SuperLink, with a login on every route.

Flower serves three APIs on one port. Nodes sign their calls to the fleet API, and a ServerApp shows
its task's token to the runtime API. The control API, which takes apps, has no login, and Flower's
executor puts each task's token on a command line, where any user of the machine can read it. So
this program guards the first, and replaces the second.
"""

import json
import os
import secrets
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedsim.core.io import write_text
from fedsim.federation import flower_internals as flower
from fedsim.federation.engines.flower.keys import Keys
from fedsim.federation.engines.flower.long_polling import LongPolling
from fedsim.federation.engines.flower.processes import listen
from fedsim.federation.engines.flower.superlink import SuperLink

_LARGEST_BODY = 64 << 20  # Flower sends arrays in pieces of 5 MiB, and reads one before its login
_HOST = "fedsim.federation.engines.flower.server_host"


def guard(app: ASGIApp, token: str, *, own: tuple[str, int]) -> ASGIApp:
    """Ask for the token where Flower asks for nothing. Off the `own` address, serve only nodes."""

    def refusal(scope: Scope) -> int | None:
        headers, path = Headers(scope=scope), scope["path"]
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _LARGEST_BODY:
            return 413
        if path.startswith("/v1/fleet/"):
            return None
        if tuple(scope["server"]) != own:
            return 404
        given, wanted = headers.get("authorization", "").encode(), f"Bearer {token}".encode()
        return (
            None
            if path.startswith("/v1/runtime/") or secrets.compare_digest(given, wanted)
            else 401
        )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        status = refusal(scope) if scope["type"] == "http" else None
        await (Response(status_code=status) if status else app)(scope, receive, send)

    return guarded


def make_app(keys: Keys, *options: str) -> Any:
    """Return Flower's app, which knows these nodes and hands its tasks to nobody."""
    app = flower.superlink_app(
        *("--ssl-ca-certfile", str(keys.certificate), "--ssl-certfile", str(keys.certificate)),
        *("--ssl-keyfile", str(keys.server_key), "--isolation", "process"),
        *("--disable-runtime-dependency-installation", *options),
    )
    app.state.enable_supernode_auth, app.state.superexec_auth_secret = True, secrets.token_bytes()
    state, owner = (
        app.state.linkstate_factory.state(),
        (flower.NOOP_FLWR_AID, flower.NOOP_ACCOUNT_NAME),
    )
    nodes = {
        state.create_node(*owner, key, flower.HEARTBEAT_DEFAULT_INTERVAL): client
        for client, key in keys.public_keys().items()
    }
    write_text(keys.nodes, json.dumps(nodes))
    return app


def _start_tasks(app: Any, link: SuperLink, *, simulation: bool) -> None:
    """Give each run to Flower's simulation, or else to a host that has imported torch already."""
    options = ["--runtime-api-address", link.address, "--parent-pid", str(os.getpid())]
    options += ["--root-certificates", str(link.keys.certificate)]
    # Their output reaches the experimenter through the SuperLink.
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    kind = flower.TaskType.SIMULATION if simulation else flower.TaskType.SERVER_APP
    request, host = flower.AcquireTaskRequest(supported_task_types=[kind]), None
    while True:
        if not simulation and (host is None or host.poll() is not None):
            host = start([sys.executable, "-m", _HOST, *options])
        taken = app.state.runtime_handlers.acquire_task(
            request, app.state.linkstate_factory.state()
        )
        if taken.token:
            write_text(token := Path.home() / f"task-{taken.task.task_id}.token", taken.token)
            if host:
                # If the host has died, Flower fails the run for lack of a heartbeat.
                with suppress(BrokenPipeError):
                    print(token, file=host.stdin, flush=True)
            else:
                start(["flwr-simulation", "--token-file", str(token), *options])
        time.sleep(0.1)


def main(folder: str, addresses: str, *options: str) -> None:
    """Serve on each of a JSON list of hosts and ports, of which the first is the machine's own."""
    keys, places = Keys(Path(folder)), json.loads(addresses)
    # The own address opens last, so that whoever waits for it finds all of them open.
    app, sockets = make_app(keys, *options), [listen(*place) for place in reversed(places)]
    link = SuperLink(places[0][0], places[0][1], keys)
    tasks = partial(_start_tasks, app, link, simulation="--simulation" in options)
    threading.Thread(target=tasks, daemon=True).start()
    token = keys.control_token.read_text("ascii")
    config = uvicorn.Config(
        guard(LongPolling(app), token, own=sockets[-1].getsockname()[:2]),
        ssl_certfile=keys.certificate,
        ssl_keyfile=keys.server_key,
        ws="none",
        proxy_headers=False,
        access_log=False,
    )
    uvicorn.Server(config).run(sockets)


if __name__ == "__main__":
    main(*sys.argv[1:])
