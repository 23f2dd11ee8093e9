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
from fedsim.core.io import write_text
from fedsim.federation.engines.compose import containers
from fedsim.federation.engines.flower.processes import bypass_proxy, launching, listening

_LOCK = "runner.lock"
_RUNNER_SECONDS = 20


def main(role: str) -> None:
    if role == "runner":
        _runner()
    else:
        _party(containers.VOLUMES / role)


def _runner() -> None:
    containers.deal_keys()
    for volume in containers.VOLUMES.iterdir():
        volume.chmod(0o777)
        for stale in (*volume.glob("*.log"), *volume.glob(f"*{containers.ERROR}")):
            stale.unlink()
        fcntl.flock(os.open(volume / _LOCK, os.O_RDONLY | os.O_CREAT, 0o644), fcntl.LOCK_EX)
    _become_owner()
    os.chdir(containers.PROJECT)
    try:
        options = shlex.split(os.environ.get("FEDSIM_OPTIONS", ""))
    except ValueError as error:
        print(f"Error: FEDSIM_OPTIONS: {error}. Quote it as a shell would.", file=sys.stderr)
        sys.exit(2)
    if config := os.environ.get("FEDSIM_CONFIG"):
        sys.argv = ["fedsim", "run", config, *options, "--set", "engine=compose"]
    else:
        clients = str(containers.client_count())
        sys.argv = ["fedsim", "demo", "--clients", clients, *options, "--engine", "compose"]
    cli.main()


def _become_owner() -> None:
    """Docker makes a missing ./runs as root, and cannot tell us who the user is."""
    project, models = containers.PROJECT, containers.MODELS
    owner = project.stat()
    if os.getuid() != 0 or owner.st_uid == 0:
        return
    for path in (project / "runs", models, *models.rglob("*")):
        if path.lstat().st_uid == 0:
            os.lchown(path, owner.st_uid, owner.st_gid)
    os.setgroups([])
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)


def _party(volume: Path) -> None:
    """Run a party's program for as long as the runner lives.

    If the program ends first, its error goes to the runner and the container stays. Under
    `--exit-code-from`, a container that ends stops the runner before it can say why.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.umask(0)  # the runner is another user
    link, deadline = containers.superlink(volume.name), time.monotonic() + _RUNNER_SECONDS
    bypass_proxy(link.host)
    while not _runner_lives(volume):
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)
    with launching(volume) as launcher:
        if volume.name == "server":
            link.start(launcher)
        else:
            # A SuperNode that finds nobody waits longer and longer between its tries.
            while _runner_lives(volume) and not listening(link.host, link.port):
                time.sleep(0.2)
            link.start_node(launcher, int(volume.name.removeprefix("client-")))
        while _runner_lives(volume) and not launcher.failures():
            time.sleep(0.5)
        for name, error in launcher.failures().items():
            write_text(volume / f"{name}{containers.ERROR}", error)
    while _runner_lives(volume):
        time.sleep(0.5)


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
