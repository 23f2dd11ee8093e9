"""What each container of `docker compose up` runs: `runner`, `server` or `client-N`.

The runner holds a lock in every party's volume. The lock ends with it, however it ends, and so do
the parties.
"""

import fcntl
import os
import shlex
import signal
import sys
import time
from pathlib import Path

from fedsim import cli
from fedsim.federation.engines.containers import MODELS, PROJECT, SUPERLINK, VOLUMES, client_count
from fedsim.federation.engines.launcher import bypass_proxy, launching, listening
from fedsim.federation.engines.superlink import SUPERLINK_COMMAND

_LOCK = "runner.lock"
_RUNNER_SECONDS = 20


def main(role: str) -> None:
    if role == "runner":
        _runner()
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.umask(0)  # the runner is another user
    bypass_proxy(SUPERLINK.host)
    volume, deadline = VOLUMES / role, time.monotonic() + _RUNNER_SECONDS
    while not _runner_lives(volume):
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)
    for log in volume.glob("*.log"):
        log.unlink()
    if not (_server(volume) if role == "server" else _client(volume)):
        sys.exit("Flower stopped. See the logs in the run folder.")


def _runner() -> None:
    for volume in VOLUMES.iterdir():
        volume.chmod(0o777)
        fcntl.flock(os.open(volume / _LOCK, os.O_RDONLY | os.O_CREAT, 0o644), fcntl.LOCK_EX)
    _become_owner()
    os.chdir(PROJECT)
    try:
        options = shlex.split(os.environ.get("FEDSIM_OPTIONS", ""))
    except ValueError as error:
        print(f"Error: FEDSIM_OPTIONS: {error}. Quote it as a shell would.", file=sys.stderr)
        sys.exit(2)
    if config := os.environ.get("FEDSIM_CONFIG"):
        sys.argv = ["fedsim", "run", config, *options, "--set", "engine=compose"]
    else:
        clients = str(client_count())
        sys.argv = ["fedsim", "demo", "--clients", clients, *options, "--engine", "compose"]
    cli.main()


def _become_owner() -> None:
    """Docker makes a missing ./runs as root, and cannot tell us who the user is."""
    owner = PROJECT.stat()
    if os.getuid() != 0 or owner.st_uid == 0:
        return
    for path in (PROJECT / "runs", MODELS, *MODELS.rglob("*")):
        if path.lstat().st_uid == 0:
            os.lchown(path, owner.st_uid, owner.st_gid)
    os.setgroups([])
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)


def _server(volume: Path) -> bool:
    with launching(volume) as launcher:
        place = ("--host", "0.0.0.0", "--port", str(SUPERLINK.port))
        superlink = launcher.start("superlink", *SUPERLINK_COMMAND, "--insecure", *place)
        while _runner_lives(volume) and superlink.poll() is None:
            time.sleep(0.5)
        return superlink.poll() is None


def _client(volume: Path) -> bool:
    from fedsim.federation.engines.node import run_node

    # A SuperNode that finds nobody waits longer and longer between its tries.
    while _runner_lives(volume) and not listening(SUPERLINK.host, SUPERLINK.port):
        time.sleep(0.2)
    client = int(volume.name.removeprefix("client-"))
    return run_node(SUPERLINK, client, logs=volume, over=lambda: not _runner_lives(volume))


def _runner_lives(volume: Path) -> bool:
    try:
        with (volume / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


if __name__ == "__main__":
    main(sys.argv[1])
