"""Whether a config's engine can run here."""

import sys
from importlib.util import find_spec

from fedsim.core.config.schema import Config, FaultsConfig
from fedsim.core.errors import InputError
from fedsim.federation.engines.compose.containers import client_count
from fedsim.federation.engines.flower.processes import listen
from fedsim.models.load import pick_device


def check_engine(config: Config) -> None:
    """Raise `InputError` if it cannot."""
    if config.engine == "ray" and find_spec("ray") is None:
        raise InputError("engine: ray is not installed. Install fedsim with its [ray] extra.")
    if config.eavesdrop.jobs > 1 and (
        sys.platform != "linux" or pick_device(config.device).type != "cpu"
    ):
        raise InputError("eavesdrop.jobs: needs Linux, and device: cpu. Remove it.")
    if config.engine == "compose":
        _check_containers(config.clients.count)
    if config.engine == "remote":
        _check_remote(config)


def _check_containers(clients: int) -> None:
    if not client_count():
        raise InputError(
            "engine: compose runs only inside its containers. Set FEDSIM_CONFIG to the config's "
            "path, and run docker compose up."
        )
    if clients > client_count():
        raise InputError(
            f"clients.count: is {clients}, but there are {client_count()} client containers. "
            f"Lower it, or run fedsim compose --clients {clients}."
        )


def _check_remote(config: Config) -> None:
    for key, used in (
        ("faults", config.faults != FaultsConfig()),
        ("adversaries", config.adversaries),
        ("data.plant", config.data.plant),
    ):
        if used:
            raise InputError(f"{key}: cannot reach clients on other machines. Remove it.")
    remote = config.remote
    if remote.host in ("0.0.0.0", "::"):
        raise InputError(
            "remote.host: goes into the invitations. Give an address that clients can reach."
        )
    host = remote.listen or remote.host
    try:
        listen(host, remote.port).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"remote: cannot listen on {host}, port {remote.port} ({error}). Set remote.host to "
            "one of this machine's addresses and remote.port to a free port, or, behind a router, "
            "set remote.listen."
        ) from None
