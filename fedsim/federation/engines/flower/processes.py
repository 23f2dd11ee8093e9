"""Starting programs that call nobody and cannot outlive us."""

import os
import re
import secrets
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

LOOPBACK = "127.0.0.1"
WATCHDOG = sys.executable, str(Path(__file__).with_name("watchdog.py"))
NO_RAY_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # `ray start` reports even that reports are off
}
_COLOR = re.compile(r"\x1b\[[\d;]*m")
# A traceback's last line, or a logged error. Flower's "Exit Code" follows the real cause.
_ERROR = re.compile(
    r"^Traceback .*\n(?:[ \t].*\n)+(.+)|\bERROR\b(?: \[[\w.]+\]|\s*:) +(?!Exit Code| )(.+)", re.M
)

Process: TypeAlias = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Launcher:
    """Starts programs, each with a log in `logs` and a home in `scratch`."""

    scratch: Path
    logs: Path
    _stack: ExitStack
    _started: dict[str, tuple[Process, int]] = field(default_factory=dict)

    def home(self, name: str) -> Path:
        """Return a program's own home, so that the user's is never read or changed."""
        (home := self.scratch / name).mkdir(exist_ok=True)
        return home

    def log(self, name: str) -> Path:
        """Return the file that takes a program's output."""
        return self.logs / f"{name}.log"

    def start(
        self,
        name: str,
        *command: str | Path,
        variables: Mapping[str, str] | None = None,
        grace: float = 0,
    ) -> Process:
        """Start a program under the watchdog. At the end it gets `grace` seconds to tidy up."""
        watchdog = [*WATCHDOG, str(grace)]
        self.logs.mkdir(parents=True, exist_ok=True)
        with self.log(name).open("ab") as output:
            earlier = output.tell()  # a resumed run's log goes on
            process = subprocess.Popen(
                list(map(str, [*watchdog, *command])),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=self._environment(name) | dict(variables or {}),
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        self._stack.callback(process.communicate)  # closes its input, and waits
        self._started[name] = process, earlier
        return process

    def failures(self) -> dict[str, str]:
        """Return the own error of each program that has ended."""
        return {
            name: last_error(self.log(name).read_bytes()[earlier:].decode(errors="replace"))
            for name, (process, earlier) in self._started.items()
            if process.poll() is not None
        }

    def _environment(self, name: str) -> dict[str, str]:
        home = self.home(name)
        # With this file in its home, Ray does not probe cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        return os.environ | {
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONSAFEPATH": "1",
            "HOME": str(home),
            "USERPROFILE": str(home),
            "FLWR_HOME": str(home),
            "OMP_WAIT_POLICY": "PASSIVE",  # parties share cores, so idle threads must not spin
            **NO_RAY_REPORTS,
        }


def private_ray(scratch: Path) -> dict[str, str]:
    """Return the variables for a Ray cluster that serves only the program that starts it."""
    return {
        "RAY_TMPDIR": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps its listeners on loopback
        "RAY_AUTH_MODE": "token",  # or they run code for any user of the machine
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }


def last_error(output: str) -> str:
    """Return the last exception or logged error in a program's output, or else its last line."""
    output = _COLOR.sub("", output)
    if errors := _ERROR.findall(output):
        cause = "".join(errors[-1]).strip()
        return f"{cause}, perhaps for lack of memory" if cause.endswith("SIGKILL") else cause
    if "All logs for run" in output or not output.strip():  # `flwr run` saw its ServerApp vanish
        return "it left no error, as when it is killed for lack of memory"
    return output.strip().splitlines()[-1]


@contextmanager
def launching(logs: Path) -> Iterator[Launcher]:
    """Yield a launcher. Leaving the block ends all that it started."""
    bypass_proxy(LOOPBACK)
    with TemporaryDirectory(prefix="fedsim-") as scratch, ExitStack() as stack:
        yield Launcher(Path(scratch), logs, stack)


def bypass_proxy(host: str) -> None:
    """Keep traffic to a host away from any HTTP proxy, here and in the programs we start."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if listed != "*" and host not in listed.split(","):
        listed = f"{listed},{host}".lstrip(",")
    os.environ.update(no_proxy=listed, NO_PROXY=listed)


def free_port() -> int:
    """Return a loopback port that nothing listens on."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def listening(host: str, port: int) -> bool:
    """Whether a port takes connections."""
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError:
        return False
    return True


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on an IPv4 or IPv6 address, or on a name's first."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    return listener
