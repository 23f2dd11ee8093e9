"""The same training without DP, or without adversaries, which shows what those cost."""

import math
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedsim.core.config.load import load_config, set_key
from fedsim.core.config.schema import Config
from fedsim.core.errors import InputError, RunError, blaming
from fedsim.core.update import fingerprint
from fedsim.evaluation.scoring.scorer import metric_for
from fedsim.experiments.describe import describe
from fedsim.experiments.prepare import prepare
from fedsim.experiments.published_model import PublishedModels
from fedsim.federation.aggregation.secagg.plugin import Masking
from fedsim.federation.engines.dispatch import federate
from fedsim.federation.engines.plan import Plan
from fedsim.models.model import Example
from fedsim.runs.folder import Run
from fedsim.runs.private_files import Reference
from fedsim.runs.server_files import step_seconds

_FREE_KEYS = ("clients.lr", "clients.optimizer", "clients.batch_size", "clients.local_steps")
_UNWATCHED: dict[str, Any] = {
    "engine": "local",
    "attacks": [],
    "eavesdrop": {"keep": "none", "rounds": []},
}
# A sweep's cells often share a baseline. It is kept by the triggered records that it was scored on.
_known: dict[tuple[str, str], dict[tuple[Example, ...], Reference]] = {}


def baseline_configs(plan: Plan) -> list[Config]:
    """Return the settings to try without DP: none, or the run's own and then those at a usual rate.

    Whatever the run picked for DP is picked again, to suit training without it.
    """
    config, private = plan.config, plan.defenses.private
    changes = config.reference if isinstance(config.reference, dict) else {}
    if isinstance(nested := changes.get("clients"), dict):  # as --set reference.clients.lr gives
        changes = {k: v for k, v in changes.items() if k != "clients"}
        changes |= {f"clients.{key}": value for key, value in nested.items()}
    if unknown := sorted(changes.keys() - {*_FREE_KEYS}):
        raise InputError(f"reference: cannot change '{unknown[0]}'. Use {', '.join(_FREE_KEYS)}.")
    if not private or config.reference is False or config.engine == "remote":
        return []
    values = config.model_dump() | _UNWATCHED
    values["defenses"] = {k: v for k, v in config.defenses.items() if k not in private}
    if isinstance(plan.defenses.protocol, Masking) and plan.defenses.protocol_name in private:
        # A client that misses a stage of masking sends no update.
        lost = (d for d in values["faults"]["dropouts"] if d["stage"] != "unmask")
        values["faults"]["dropouts"] = [dropout | {"stage": "upload"} for dropout in lost]
    picked = plan.chosen.get("clients", {})
    values["clients"] = {k: v for k, v in values["clients"].items() if k not in picked}
    for key, value in changes.items():
        set_key(values, key, value)
    tries = [values]
    if plan.defenses.trainer and "lr" in values["clients"] and "clients.lr" not in changes:
        # A rate that suits clipped gradients can be far too high for whole ones.
        usual = {k: v for k, v in values["clients"].items() if k not in ("lr", "min_lr")}
        tries.append(values | {"clients": usual})
    with blaming("reference"):
        return list(map(load_config, tries))


def train_without_dp(configs: list[Config], beside: Plan, private: float) -> Reference:
    """Return the best of the baselines, trying no more once one beats the `private` figure."""
    sign = 1 if metric_for(beside.model.task).higher_is_better else -1

    def merit(reference: Reference) -> float:
        return -math.inf if reference.error else sign * reference.utility[-1]

    tried = []
    for config in configs:
        tried.append(train_baseline(config, beside))
        if merit(tried[-1]) >= sign * private:
            break
    return max(tried, key=merit)


def honest_config(plan: Plan) -> Config | None:
    """Return the settings with no adversary, or None if the run has none or wants no baseline."""
    if not plan.adversaries or plan.config.reference is False:
        return None
    return load_config(plan.config.model_dump() | _UNWATCHED | {"adversaries": []})


def train_baseline(config: Config, beside: Plan, triggered: tuple[Example, ...] = ()) -> Reference:
    """Train a baseline in a folder that is then deleted, and return its held-out figures."""
    key = config.model_dump_json(), beside.dataset.sha256 + fingerprint(beside.model.weights())
    known = _known.setdefault(key, {})
    if not triggered and known:
        return next(iter(known.values()))
    if triggered not in known:
        known[triggered] = _train(prepare(config), triggered)
    return known[triggered]


def _train(plan: Plan, triggered: tuple[Example, ...]) -> Reference:
    figures, error, logs = defaultdict[str, list[float]](list), "", []
    with TemporaryDirectory() as folder:
        describe(plan, run := Run.create(Path(folder), model_sha256=""))
        models = PublishedModels(plan, run, triggered)
        try:
            with closing(federate(plan, run)) as rounds:
                for log in rounds:
                    logs.append(log)
                    models.examine(log.round)
                    for name, value in run.private.utility(log.round).items():
                        figures[name].append(value)
        except RunError as failure:
            error = str(failure)
    utility = figures.pop(metric_for(plan.model.task).name, [])
    others = {name: tuple(values) for name, values in figures.items()}
    return Reference(
        utility=tuple(utility),
        error=error,
        others=others,
        batch_size=plan.config.clients.batch_size,
        step_seconds=step_seconds(logs, plan.config.clients.local_steps),
    )
