"""A random search for DP-SGD's settings, in which every record is covered by an ε.

Each trial is private for the records that it trains on, and its score is noised for those that it
is scored on. The trials must be independent, so no sampler may learn from the earlier ones.
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from fedsim.core.config.schema import ClientsConfig, Config, PublicConfig
from fedsim.core.privacy import DpEvent
from fedsim.core.seeds import derive_seed, new_secret
from fedsim.defenses.dp.accounting import calibrate_noise
from fedsim.defenses.dp.dp_sgd import DpSgd
from fedsim.defenses.dp.noise import Cryptographic
from fedsim.experiments.defaults import private_rate, scale_of, two_digits
from fedsim.experiments.tune.accounting import search_epsilon
from fedsim.experiments.tune.space import Part, Shape, Space, Trial, model_settings
from fedsim.experiments.tune.trial import train
from fedsim.federation.engines.plan import Plan
from fedsim.models.load import clone, load_model, pick_device
from fedsim.models.model import Model
from fedsim.models.training.evaluate import Outcomes

_LARGEST_GAIN = 3.0  # nats a token that one unit can add to a language model's score, or take


@dataclass(frozen=True)
class Settings:
    """A trial at one ε, in a config's terms."""

    config: PublicConfig
    trainer: DpSgd

    def with_batch(self, size: int) -> "Settings":
        """Return them with another batch size."""
        clients = self.config.clients.model_copy(update={"batch_size": size})
        return Settings(self.config.model_copy(update={"clients": clients}), self.trainer)


@dataclass(frozen=True)
class Outcome:
    """A trial's result. Only `score` is private; `quality` is the plain held-out figure."""

    trial: Trial
    score: float
    quality: float


class Search:
    """Runs trials on a plan's clients, and scores them on its held-out records."""

    def __init__(self, plan: Plan, trainer: DpSgd, seconds: float) -> None:
        self._plan, self.trainer, config = plan, trainer, plan.config
        self._shards = [shard.examples for shard in plan.dataset.shards]
        self.units = [len(trainer.units(examples)) for examples in self._shards]
        self._parts = model_settings(config)
        self._models = {part: self._load(config, part) for part in self._parts}
        self.space = Space.of(
            config, self._models, self.units, seconds=seconds, people=trainer.unit == "person"
        )
        self._untrained = Outcomes(plan.model, plan.dataset.held_out) if self._writes else None

    @property
    def _writes(self) -> bool:
        return self._plan.model.task == "causal_lm"

    def _load(self, config: Config, part: Part) -> Model:
        source = self._plan.model
        labels = None if self._writes else list(source.network.config.id2label.values())
        seed = derive_seed(self._plan.server_seed, "head")
        model = load_model(**dict(self._parts[part]), labels=labels, seed=seed)
        return clone(model, device=pick_device(config.device), share=True)

    def run(self, on_step: Callable[[str], None]) -> list[Outcome]:
        """Return the outcomes of a secret number of trials, which may be none."""
        secret = int.from_bytes(new_secret())
        generator, outcomes = random.Random(secret), list[Outcome]()
        trials = [
            self.space.draw(generator)
            for _ in range(np.random.default_rng(secret).poisson(self.space.mean))
        ]
        start, planned = time.monotonic(), sum(trial.shape.seconds for trial in trials)
        for number, trial in enumerate(trials):
            done = sum(outcome.trial.shape.seconds for outcome in outcomes)
            pace = (time.monotonic() - start) / done if done else 1
            on_step(
                f"Trial {number + 1} of {len(trials)}, about {pace * (planned - done):.0f} s left"
            )
            outcomes.append(self.attempt(trial, self.trainer))
        return outcomes

    def epsilon(self) -> float:
        """Return what making the best trial known spends."""
        trials = [
            self._charge(shape, self.trainer, units).model_copy(update={"steps": shape.steps})
            for shape in self.space.trials
            for units in set(self.units)
        ]
        scoring = DpEvent(sample_rate=1, noise_multiplier=self._score_noise, steps=1)
        return search_epsilon([*trials, scoring], mean=self.space.mean, delta=self.trainer.delta)

    def settings(self, trial: Trial, trainer: DpSgd) -> Settings:
        """Return a trial's settings. Its rate follows the noise, as a run's own choice would."""
        shape, public = trial.shape, self._plan.config.public()
        kept = {key: getattr(public.clients, key) for key in ("count", "fraction", "frozen")}
        sizes = {"batch_size": shape.batch_size, "local_steps": shape.local_steps}
        clients = ClientsConfig(**kept, **sizes, optimizer=trial.optimizer)
        changes = {"model": self._parts[shape.part], "rounds": shape.rounds, "clients": clients}
        config = public.model_copy(update=changes)
        scale = scale_of(config, self._models[shape.part])
        trainer = trainer.model_copy(update={"clip": two_digits(scale.clip * trial.clip)})
        units = round(sum(self.units) / len(self.units))
        # Less noise than the trials had could allow a higher rate, but none has been tried.
        noise = max(self._charge(shape, t, units).noise_multiplier for t in (trainer, self.trainer))
        level = {"epsilon": None, "noise_multiplier": noise}
        rate = trial.rate * private_rate(config, scale, trainer.model_copy(update=level), units)
        clients = clients.model_copy(update={"lr": two_digits(rate)})
        return Settings(config.model_copy(update={"clients": clients}), trainer)

    def attempt(self, trial: Trial, trainer: DpSgd) -> Outcome:
        """Train from the start, and score the result."""
        settings, shape = self.settings(trial, trainer), trial.shape
        model, held_out = self._models[shape.part], self._plan.dataset.held_out
        start = model.weights(model.trainable(settings.config.clients.frozen))
        train(
            model,
            self._shards,
            settings.trainer,
            settings.config.clients,
            rounds=shape.rounds,
            charge=lambda units: self._charge(shape, trainer, units),
        )
        outcomes = Outcomes(model, held_out)
        model.set_weights(start)
        (quality,) = outcomes.utility().values()
        return Outcome(trial, self._score(outcomes), quality)

    def _charge(self, shape: Shape, trainer: DpSgd, units: int) -> DpEvent:
        rate, steps = min(1.0, shape.batch_size / units), shape.steps
        noise = trainer.noise_multiplier or _noise(
            trainer.budget, trainer.delta, round(rate, 2), steps
        )
        return DpEvent(sample_rate=rate, noise_multiplier=noise, steps=shape.local_steps)

    @property
    def _score_noise(self) -> float:
        return self.trainer.multiplier(rate=1.0, steps=1)

    def _score(self, outcomes: Outcomes) -> float:
        """Return the noised sum of the held-out units' merits, each of which is from −1 to 1."""
        merits = outcomes.totals
        if self._untrained:
            merits = (self._untrained.totals - merits) / outcomes.counts / _LARGEST_GAIN
        merits = torch.nan_to_num(merits, nan=-1.0).clamp(-1, 1)
        total = sum(
            float(merits[unit].mean()) for unit in self.trainer.units(self._plan.dataset.held_out)
        )
        return total + self._score_noise * float(Cryptographic().normal(1)[0])


@cache
def _noise(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """A trial takes the quicker Rényi bound's noise, and the search is charged for that."""
    return calibrate_noise(
        epsilon=epsilon, delta=delta, sample_rate=max(rate, 0.01), steps=steps, discrete=rate < 1
    )
