"""A tuning, from a config to a folder with the settings that were found."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fedsim.core.config.load import load_config, naming_file
from fedsim.core.config.schema import Config
from fedsim.core.errors import InputError
from fedsim.core.io import write_text
from fedsim.defenses.dp.accounting import calibrate_noise
from fedsim.defenses.dp.dp_sgd import DpSgd
from fedsim.evaluation.report.charts import COLORS, drawing
from fedsim.evaluation.scoring.base import Metric
from fedsim.evaluation.scoring.scorer import metric_for
from fedsim.experiments.prepare import prepare
from fedsim.experiments.tune.search import Outcome, Search, Settings
from fedsim.experiments.tune.space import Trial
from fedsim.federation.engines.plan import Plan
from fedsim.runs.paths import claimed, fresh_path, require_unused

_EPSILONS = (1.0, 3.0, 8.0)
_FOR_TRIALS = 0.5  # of the time. The rest is for loading, a head's features and the figure
_HELD_OUT = {"held_out": 0.15, "max_held_out": 2000}
_MOST_HELD_OUT_TO_WRITE = 256  # a language model takes long over each
_KEPT = ("delta", "unit", "tuning_epsilon")
_NO_NOISE = 1e-6


@dataclass(frozen=True)
class Tuning:
    """What was found.

    Attributes:
        spent: The ε that the search spent on the user's records, unless those are public.
        outcomes: Every trial's, which no ε covers.
        curve: The held-out figure of the best settings by ε, with infinity for no noise.
    """

    path: Path
    settings: Settings
    spent: float | None
    outcomes: list[Outcome]
    metric: Metric
    curve: dict[float, float]


def tune(
    source: Path,
    *,
    epsilon: float,
    overrides: Iterable[str] = (),
    out: Path | None = None,
    seconds: float = 600,
    public: bool = False,
    on_step: Callable[[str], None] = lambda _: None,
) -> Tuning:
    """Search for settings that learn at this ε, and write them with a figure.

    Args:
        source: A config. Its data, model, clients and other defenses stay as they are.
        epsilon: The ε of the training that the settings are for, and of each trial.
        overrides: Settings such as `clients.count=5`.
        out: A new or empty folder. The default is a new one under `runs/`.
        seconds: The time to aim for.
        public: Whether the config's records are public, so that the search spends nothing.
        on_step: Called with what is going on.
    """
    config, path = load_config(source, overrides), out or fresh_path(f"{source.stem}-tuned")
    require_unused(path)
    given = config.model_dump(mode="json", exclude_unset=True)
    options = {k: v for k, v in config.defenses.get("dp_sgd", {}).items() if k in _KEPT}
    given["defenses"] = config.defenses | {"dp_sgd": options | {"epsilon": epsilon}}
    with naming_file(source):
        units = _units(prepare(load_config(given)))
        plan = prepare(_for_trials(config, given))
    trainer = plan.defenses.trainer
    assert isinstance(trainer, DpSgd)
    search = Search(plan, trainer, seconds * _FOR_TRIALS)
    outcomes = search.run(on_step)
    # With no trial, which the accounting needs to be possible, the usual settings stand.
    best = Trial(max(search.space.trials, key=lambda shape: shape.seconds), "sgd", 1, 1)
    if outcomes:
        best = max(outcomes, key=lambda outcome: outcome.score).trial
    curve = {}
    for level in (*sorted({*_EPSILONS, epsilon}), math.inf):
        on_step(f"The best settings at ε = {level:g}")
        noise = {"epsilon": None, "noise_multiplier": _NO_NOISE}
        changed = trainer.model_copy(update={"epsilon": level} if level < math.inf else noise)
        curve[level] = search.attempt(best, changed).quality
    spent = None if public or not config.data.is_users else math.ceil(search.epsilon() * 100) / 100
    # The run has other records than the trials had, and samples the same share of them.
    batch = math.ceil(best.shape.batch_size * max(units) / max(search.units))
    settings = search.settings(best, trainer).with_batch(batch)
    done = Tuning(path, settings, spent, outcomes, metric_for(config.model.task), curve)
    with claimed(path, resume=False):
        write_text(path / "config.yaml", _config_text(given, done))
        write_text(path / "opacus.yaml", _opacus_text(settings, units))
        _draw(done, epsilon)
    return done


def _units(plan: Plan) -> list[int]:
    return [plan.defenses.count(shard.examples) for shard in plan.dataset.shards]


def _for_trials(config: Config, given: dict[str, Any]) -> Config:
    """The user's test file has no part in the choice, so that it still tests what is chosen."""
    if config.strategy.name != "fedavg" or config.adversaries or config.engine == "remote":
        raise InputError("Only FedAvg among honest clients with their records here can be tuned.")
    data = _HELD_OUT | {k: v for k, v in given.get("data", {}).items() if k != "test"}
    if config.model.task == "causal_lm" and "max_held_out" not in config.data.model_fields_set:
        data["max_held_out"] = _MOST_HELD_OUT_TO_WRITE
    return load_config(
        given | {"data": data, "engine": "local", "attacks": [], "eavesdrop": {}, "faults": {}}
    )


def _config_text(given: dict[str, Any], done: Tuning) -> str:
    config, trainer = done.settings.config, done.settings.trainer
    options = given["defenses"]["dp_sgd"] | {"clip": trainer.clip}
    if done.spent:  # beside what any earlier search spent
        options["tuning_epsilon"] = round(done.spent + (options.get("tuning_epsilon") or 0), 2)
    values: dict[str, Any] = given | {
        "rounds": config.rounds,
        "model": config.model.model_dump(mode="json", exclude_defaults=True),
        "clients": config.clients.model_dump(mode="json", exclude_unset=True),
        "defenses": given["defenses"] | {"dp_sgd": options},
    }
    values.get("eavesdrop", {}).pop("rounds", None)  # both name the old rounds
    values.get("faults", {}).pop("dropouts", None)
    return f"# Settings that learn at ε = {trainer.budget:g}, from fedsim tune.\n{_yaml(values)}"


def _opacus_text(settings: Settings, units: list[int]) -> str:
    """Opacus samples at 1 / len(loader), so the noise is calibrated for that, by client size."""
    config, trainer, clients = settings.config, settings.trainer, settings.config.clients
    steps = config.rounds * clients.local_steps

    def noise(records: int) -> float:
        rate = 1 / math.ceil(records / clients.batch_size)
        least = calibrate_noise(
            epsilon=trainer.budget, delta=trainer.delta, sample_rate=rate, steps=steps
        )
        return math.ceil(least * 1e3) / 1e3

    lora, model = config.model.lora, config.model
    values = {
        "train": "one linear layer"
        if model.head_only
        else f"LoRA of rank {lora.rank}"
        if lora
        else "all",
        "rounds": config.rounds,
        "steps_per_round": clients.local_steps,
        "optimizer": {"sgd": "torch.optim.SGD", "adamw": "torch.optim.AdamW"}[clients.optimizer],
        "lr": clients.lr,
        "batch_size": clients.batch_size,
        "max_grad_norm": trainer.clip,
        "noise_multiplier": max(map(noise, {min(units), max(units)})),
        "target_epsilon": trainer.budget,
        "target_delta": trainer.delta,
    }
    notes = [
        f"For Opacus's make_private, on clients with {min(units):,} to {max(units):,} rows.",
        "Make a new optimizer each round, take each row's own mean loss, and do not seed torch.",
    ]
    if model.pooled or model.head_only:
        notes.append("The last layer starts at zero, and reads the pooled states scaled to √width.")
    if trainer.unit == "person":
        notes.append("Opacus protects rows, so one row must hold all of a person's records.")
    return "".join(f"# {note}\n" for note in notes) + _yaml(values)


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _draw(done: Tuning, epsilon: float) -> None:
    *noisy, (_, noiseless) = done.curve.items()
    with drawing(height=4) as (figure, axes):
        axes.plot(*zip(*noisy, strict=True), "o-", color=COLORS[1], label="With DP-SGD")
        axes.plot(
            epsilon, done.curve[epsilon], "o", color=COLORS[0], markersize=12, label="Tuned for"
        )
        axes.axhline(noiseless, linestyle=":", color="black", label="No noise")
        unit = done.settings.trainer.unit
        axes.set(xscale="log", xlabel=f"ε of a {unit}", ylabel=f"Held-out {done.metric.name}")
        axes.set_xticks([level for level, _ in noisy], [f"{level:g}" for level, _ in noisy])
        axes.minorticks_off()
        figure.legend(loc="outside upper center", ncols=3)
        figure.savefig(done.path / "quality.png", dpi=150)
