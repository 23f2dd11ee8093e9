"""Starting Flower's SuperLink, and submitting a run to it."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from fedsim.core.errors import RunError
from fedsim.core.io import write_text
from fedsim.federation.engines.flower.keys import Keys
from fedsim.federation.engines.flower.processes import LOOPBACK, Launcher, free_port, listening

_START_SECONDS = 120
_APPS = {
    "serverapp": "fedsim.federation.engines.flower.server_app:app",
    "clientapp": "fedsim.federation.engines.flower.client_app:app",
}


@dataclass(frozen=True)
class SuperLink:
    """Where a SuperLink listens, and the keys that this party has for it."""

    host: str
    port: int
    keys: Keys

    @property
    def address(self) -> str:
        """`host:port`."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def start(
        self,
        launcher: Launcher,
        *options: str,
        public: tuple[str, int] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Start it with these options of Flower's. On a `public` address it serves only nodes."""
        places = json.dumps([(self.host, self.port), *filter(None, [public])])
        program = sys.executable, "-m", "fedsim.federation.engines.flower.superlink_process"
        launcher.start(
            "superlink", *program, self.keys.folder, places, *options, variables=variables
        )

    def start_node(self, launcher: Launcher, client: int) -> None:
        """Start a client that joins it."""
        place = self.host, str(self.port), self.keys.folder
        program = sys.executable, "-m", "fedsim.federation.engines.flower.supernode"
        launcher.start(f"client-{client}", *program, *place, str(client), launcher.logs)

    def wait(self, failure: Callable[[], str | None]) -> None:
        """Return once it listens. `failure` gives its program's error, once that has ended."""
        deadline = time.monotonic() + _START_SECONDS
        while not listening(self.host, self.port):
            if error := failure():
                raise RunError(f"The server could not start on {self.address}: {error}")
            if time.monotonic() > deadline:
                raise RunError(f"Nothing listens on {self.address} after {_START_SECONDS} s.")
            time.sleep(0.2)

    def submit(
        self, launcher: Launcher, run_config: Mapping[str, str | Path], *options: str
    ) -> Callable[[], bool]:
        """Submit the apps, and return a function that says whether Flower still runs them."""
        from fedsim.federation.flower_internals import store_login  # which imports Flower

        home = launcher.home("server")
        store_login(home, self.address, self.keys.control_token.read_bytes())
        here = {"address": self.address, "root-certificates": str(self.keys.certificate)}
        settings = {"superlink": {"default": "here", "here": here}}
        write_text(home / "config.toml", tomli_w.dumps(settings))
        write_text((bundle := home / "fedsim-run") / "pyproject.toml", _bundle(run_config))

        stream = launcher.start("server", "flwr", "run", bundle, "here", "--stream", *options)
        return lambda: stream.poll() is None and listening(self.host, self.port)


def start_superlink(
    launcher: Launcher, *options: str, clients: int = 0, variables: Mapping[str, str] | None = None
) -> SuperLink:
    """Start a SuperLink on a free loopback port, with keys that last as long as the launcher."""
    link = SuperLink(LOOPBACK, free_port(), Keys(launcher.scratch / "keys"))
    link.keys.create(host=LOOPBACK, clients=clients)
    link.start(launcher, *options, variables=variables)
    link.wait(lambda: launcher.failures().get("superlink"))
    return link


def _bundle(run_config: Mapping[str, str | Path]) -> str:
    """Only a pointer to the installed package, since a user's folder could hold private files."""
    project = {"name": "fedsim-run", "version": "1.0.0", "description": "One fedsim run"}
    config = {key: str(value) for key, value in run_config.items()}
    app = {"publisher": "fedsim", "components": _APPS, "config": config}
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
