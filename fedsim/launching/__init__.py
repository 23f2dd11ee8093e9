"""Running a plan's apps on its engine. Each engine has a module here."""

from collections.abc import Callable

from fedsim.launching import compose, local, loopback, remote
from fedsim.preflight import Plan
from fedsim.runs.folder import Run

_ENGINES = {
    "local": local.federate,
    "processes": loopback.on_supernodes,
    "ray": loopback.on_ray,
    "compose": compose.federate,
    "remote": remote.federate,
}


def federate(plan: Plan, run: Run, catch_up: Callable[[], None]) -> None:
    """Play a run's remaining rounds. `catch_up` is called whenever one may have finished."""
    _ENGINES[plan.config.engine](plan, run, catch_up)
