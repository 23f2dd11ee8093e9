"""Where the containers of `docker compose up` find each other."""

import shutil
from contextlib import suppress
from pathlib import Path

from fedsim.federation.engines.flower.keys import Keys
from fedsim.federation.engines.flower.superlink import SuperLink

VOLUMES = Path("/parties")
"""Holds `server` and each `client-N`. The runner has them all, and a party only its own."""
PROJECT = Path("/project")
"""The user's clone. Only the runner has it."""
MODELS = Path("/models")
"""The runner's cache of downloaded models."""
ADDRESS = "server", 9092
"""The SuperLink's host and port."""
ERROR = ".error"
"""The suffix of the file in which a party says why its program ended."""


def superlink(party: str) -> SuperLink:
    """Return the SuperLink, with the keys in a party's volume."""
    return SuperLink(*ADDRESS, Keys(VOLUMES / party / "keys"))


def deal_keys() -> None:
    """Give the server new keys, and each client only the certificate and its own node key."""
    for stale in VOLUMES.glob("*/keys"):
        shutil.rmtree(stale)
    keys = superlink("server").keys
    keys.create(host=ADDRESS[0], clients=client_count())
    for client in range(client_count()):
        (folder := superlink(f"client-{client}").keys.folder).mkdir()
        for file in (keys.certificate, keys.node_key(client)):
            shutil.copy(file, folder)
    for folder in VOLUMES.glob("*/keys"):
        open_up(folder)


def open_up(folder: Path) -> None:
    """Let a party use a folder in its volume. It runs as another user, and nobody else has that."""
    for path in (folder, *folder.rglob("*")):
        with suppress(PermissionError):  # the party's own files, which are open already
            path.chmod(0o777 if path.is_dir() else 0o666)


def client_count() -> int:
    """Return the number of client containers, which is 0 outside Compose."""
    return len(list(VOLUMES.glob("client-*")))


def failures() -> dict[str, str]:
    """Return the error that each party has left in its volume, by the name of its program."""
    return {path.stem: path.read_text(encoding="utf-8") for path in VOLUMES.glob(f"*/*{ERROR}")}
