"""The `processes` and `ray` engines: Flower's own runtimes, on loopback, for one run."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fedsim.errors import RunError

_HOST = "127.0.0.1"
_START_SECONDS = 120

# Only a pointer to the installed package: a bundle of a user's folder could ship private files.
_BUNDLE = """\
[project]
name = "fedsim-run"
version = "1.0.0"
description = "One fedsim run"

[tool.flwr.app]
publisher = "fedsim"

[tool.flwr.app.components]
serverapp = "fedsim.federation.deployed.server:app"
clientapp = "fedsim.federation.deployed.client:app"

[tool.flwr.app.config]
run = {run}
clients = {clients}
"""


def run_on_flower(
    run: Path, clients_folder: Path, *, clients: int, ray: bool, poll: Callable[[], None]
) -> None:
    """Start a SuperLink and its clients, submit the run, and return when it ends.

    Args:
        run: The run folder, with its handover in place.
        clients_folder: The folder that holds each `client-N`.
        clients: The number of clients.
        ray: Whether Ray simulates the clients. Otherwise each gets a SuperNode.
        poll: Called about once a second.
    """
    with TemporaryDirectory(prefix="fedsim-") as scratch, ExitStack() as stack:
        launcher = _Launcher(Path(scratch), run / "logs", stack)
        port, *node_ports = _free_ports(1 if ray else 1 + clients)
        link = launcher.start(
            "superlink",
            *("flower-superlink", "--insecure", "--host", _HOST, "--port", str(port)),
            "--disable-runtime-dependency-installation",
            *["--simulation"] * ray,
        )
        _wait_until_listening(port, link, launcher.logs / "superlink.log")
        for client, node_port in enumerate(node_ports):
            launcher.start(
                f"client-{client}",
                *("flower-supernode", "--insecure", "--superlink", f"{_HOST}:{port}"),
                *("--host", _HOST, "--port", str(node_port)),
                *("--node-config", f"partition-id={client}"),
            )

        bundle = _write_bundle(launcher.home("submit"), port, run, clients_folder)
        size = ["--federation-config", f"num-supernodes={clients} client-resources-num-cpus=1"]
        submit = launcher.start(
            "submit", "flwr", "run", str(bundle), "here", "--stream", *size * ray
        )
        while submit.poll() is None and link.poll() is None:
            poll()
            time.sleep(1)


@dataclass(frozen=True)
class _Launcher:
    scratch: Path
    logs: Path
    stack: ExitStack

    def home(self, name: str) -> Path:
        """Return a process's own Flower home, so that the user's is never read or changed."""
        (home := self.scratch / name).mkdir(exist_ok=True)
        return home

    def start(self, name: str, *command: str) -> subprocess.Popen[bytes]:
        home = self.home(name)
        # With this file in its home, Ray does not probe cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONSAFEPATH": "1",
            "HOME": str(home),
            "FLWR_HOME": str(home),
            "NO_PROXY": _HOST,
            "no_proxy": _HOST,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps its listeners on loopback
            "RAY_TMPDIR": str(self.scratch),
        }
        self.logs.mkdir(exist_ok=True)
        return self.stack.enter_context(_kept(command, environment, self.logs / f"{name}.log"))


@contextmanager
def _kept(
    command: tuple[str, ...], environment: dict[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command under the keeper. Leaving the block closes its input, and waits."""
    keeper = [sys.executable, str(Path(__file__).with_name("keeper.py")), *command]
    with log.open("ab") as output:
        process = subprocess.Popen(
            keeper,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
    try:
        yield process
    finally:
        process.communicate()


def _write_bundle(home: Path, port: int, run: Path, clients_folder: Path) -> Path:
    connection = f'[superlink.here]\naddress = "{_HOST}:{port}"\ninsecure = true\n'
    (home / "config.toml").write_text(f'[superlink]\ndefault = "here"\n{connection}')
    # A JSON string is also a TOML string.
    paths = (json.dumps(str(path.resolve()), ensure_ascii=False) for path in (run, clients_folder))
    (bundle := home / "fedsim-run").mkdir()
    text = _BUNDLE.format(run=next(paths), clients=next(paths))
    (bundle / "pyproject.toml").write_text(text, encoding="utf-8")
    return bundle


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _wait_until_listening(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, port)) == 0:
                return
        time.sleep(0.2)
    raise RunError(f"Flower's SuperLink did not start. See {log}.")
