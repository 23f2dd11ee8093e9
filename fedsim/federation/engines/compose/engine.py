"""`engine: compose`: the parties are containers, each of which sees one volume."""

import shutil
from collections.abc import Generator

from fedsim.federation.engines.compose import containers
from fedsim.federation.engines.compose.volumes import mounted
from fedsim.federation.engines.flower.processes import bypass_proxy, launching, listening
from fedsim.federation.engines.flower.provision import provision_clients, provision_server
from fedsim.federation.engines.flower.supervision import follow
from fedsim.federation.engines.plan import Plan
from fedsim.runs.folder import Run
from fedsim.runs.server_files import RoundLog


def federate(plan: Plan, run: Run) -> Generator[RoundLog, None, None]:
    """Put each party's folder in its volume, and submit the run to the server's container."""
    root, link, logs = containers.VOLUMES, containers.superlink("server"), run.path / "logs"
    bypass_proxy(link.host)
    try:
        with (
            mounted(run, root, clients=plan.config.clients.count) as name,
            provision_clients(plan, run),
            provision_server(plan, run),
            launching(logs) as launcher,
        ):
            run.server.guesses.mkdir(exist_ok=True)  # both the server and we will write there
            for folder in root.glob(f"*/{name}"):
                containers.open_up(folder)
            link.wait(lambda: containers.failures().get("superlink"))
            places = {"run": root / "server" / name, "clients": root}
            running = link.submit(launcher, {**places, "inside": name})

            def failures() -> dict[str, str]:
                own = launcher.failures()
                if own and not listening(link.host, link.port):
                    own = {}  # `flwr run` only lost its connection
                return containers.failures() | own

            yield from follow(run, running=running, failures=failures)
    finally:
        logs.mkdir(exist_ok=True)
        for log in root.glob("*/*.log"):
            shutil.copyfile(log, logs / log.name)
