"""`engine: processes` and `engine: ray`: Flower's own runtimes, started for one run."""

import math
import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fedsim.core.config.schema import Config
from fedsim.federation.engines.flower.processes import Launcher, launching, private_ray
from fedsim.federation.engines.flower.provision import provision_clients, provision_server
from fedsim.federation.engines.flower.superlink import SuperLink, start_superlink
from fedsim.federation.engines.flower.supervision import follow
from fedsim.federation.engines.plan import Plan
from fedsim.models.load import pick_device
from fedsim.runs.folder import Run
from fedsim.runs.server_files import RoundLog


@dataclass
class _Parties:
    """A SuperLink and its SuperNodes, which serve any run that has so many clients."""

    stack: ExitStack
    started: dict[int, tuple[Launcher, SuperLink]] = field(default_factory=dict)

    def of(self, clients: int, logs: Path) -> tuple[Launcher, SuperLink]:
        if clients not in self.started:
            launcher = self.stack.enter_context(launching(logs))
            link = start_superlink(launcher, clients=clients)
            for client in range(clients):
                link.start_node(launcher, client)
            self.started[clients] = launcher, link
        return self.started[clients]


_shared = ContextVar[_Parties | None]("parties", default=None)


@contextmanager
def sharing_parties() -> Iterator[None]:
    """Have the runs in this block start their processes once. Each gets the logs so far."""
    with ExitStack() as stack:
        before = _shared.set(_Parties(stack))
        try:
            yield
        finally:
            _shared.reset(before)


def on_supernodes(plan: Plan, run: Run) -> Generator[RoundLog, None, None]:
    """Start a SuperLink, and a SuperNode for each client."""
    logs = (run.path / "logs").resolve()
    with provision_clients(plan, run), provision_server(plan, run), ExitStack() as stack:
        parties = _shared.get() or _Parties(stack)
        launcher, link = parties.of(plan.config.clients.count, logs)
        running = link.submit(launcher, _run_config(run))
        try:
            yield from follow(run, running=running, failures=launcher.failures)
        except BaseException:
            parties.stack.close()  # before their folders go
            parties.started.clear()
            raise
        finally:
            if launcher.logs != logs:
                shutil.copytree(launcher.logs, logs, dirs_exist_ok=True)


def on_ray(plan: Plan, run: Run) -> Generator[RoundLog, None, None]:
    """Start Flower's simulation engine, on the cluster at `RAY_ADDRESS` or on one of its own."""
    size = _ray_resources(plan.config)
    with (
        provision_clients(plan, run),
        provision_server(plan, run),
        launching(run.path / "logs") as launcher,
    ):
        variables = _ray_variables(launcher.scratch)
        if ":" in plan.config.device:  # or Ray renumbers the GPUs, and `cuda:1` names none
            variables["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        link = start_superlink(launcher, "--simulation", variables=variables)
        running = link.submit(launcher, _run_config(run), "--federation-config", size)
        yield from follow(run, running=running, failures=launcher.failures)


def _ray_resources(config: Config) -> str:
    """Ray hides the GPUs from a client that asks for none, so each gets an equal share of one."""
    count, gpus = config.clients.count, 0.0
    if pick_device(config.device).type == "cuda":
        sharing = math.ceil(min(count, os.cpu_count() or 1) / torch.cuda.device_count())
        gpus = math.floor(1000 / sharing) / 1000
    return f"num-supernodes={count} client-resources-num-cpus=1 client-resources-num-gpus={gpus}"


def _run_config(run: Run) -> dict[str, str | Path]:
    clients = run.private.client_folder(0).parent
    return {"run": run.path.resolve(), "clients": clients.resolve(), "inside": ""}


def _ray_variables(scratch: Path) -> dict[str, str]:
    if os.environ.get("RAY_ADDRESS", "") in ("", "local"):
        return private_ray(scratch)
    token = Path.home() / ".ray" / "auth_token"  # which Ray would not find from a scratch home
    wanted = token.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if wanted else {}
