"""The settings that a search draws from. They depend on nothing private but each client's size."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from typing import Any, Literal, Self, TypeAlias

import torch

from fedsim.core.config.schema import Config, ModelConfig
from fedsim.core.errors import InputError
from fedsim.data.messages import generate_messages
from fedsim.defenses.dp.clipping import clipped_gradient_sum, clipped_person_sum
from fedsim.models.load import clone
from fedsim.models.model import Example, Model

Part: TypeAlias = Literal["head", "lora", "all"]
_STEPS = (3, 10, 30, 100, 200)
_BATCHES_AN_EPOCH = (1, 4, 16, 64)
_SMALLEST_BATCH = 16
_LONGEST_TRIAL = 1 / 8  # of the time
_MOST_TRIALS = 5  # for each part, on average. More find little, and each costs ε
_NOISE_A_SECOND = 3e7  # values
_PROBE, _OF_A_PERSON = 8, 4  # records


def model_settings(config: Config) -> dict[Part, ModelConfig]:
    """Return the model's settings for each part that could be trained."""
    model, classifies = config.model, config.model.task == "classification"
    pretrained = model.name != "tiny"
    plain = model.model_dump(exclude_unset=True) | {"lora": None, "head_only": False}
    plain |= {"pooled": True} if classifies and pretrained else {}
    parts: dict[Part, dict[str, Any]] = {} if model.quantize else {"all": plain}
    if model.lora or (pretrained and find_spec("peft")):
        parts["lora"] = plain | {"lora": model.lora or {}}
    if classifies and not model.quantize:
        parts["head"] = plain | {"head_only": True, "dropout": 0}
    return {part: ModelConfig.model_validate(values) for part, values in parts.items()}


@dataclass(frozen=True)
class Shape:
    """What a trial trains and for how long, which decides its cost in time and in privacy."""

    part: Part
    batch_size: int
    rounds: int
    local_steps: int
    seconds: float

    @property
    def steps(self) -> int:
        """Over all rounds."""
        return self.rounds * self.local_steps

    def covers(self, other: Self) -> bool:
        """Whether it trains the same part, with no smaller batch and no fewer steps."""
        larger = self.batch_size >= other.batch_size and self.steps >= other.steps
        return self.part == other.part and larger


@dataclass(frozen=True)
class Trial:
    """A shape, with its rate and clip as factors on those that a run would pick."""

    shape: Shape
    optimizer: Literal["sgd", "adamw"]
    rate: float
    clip: float


@dataclass(frozen=True)
class Space:
    """Shapes, each with the number of trials that it gets on average."""

    trials: dict[Shape, float]

    @classmethod
    def of(
        cls,
        config: Config,
        models: dict[Part, Model],
        units: Sequence[int],
        *,
        seconds: float,
        people: bool,
    ) -> Self:
        """Share the time among the parts. `people` says whether the units are people."""
        every = [
            shape
            for part, model in models.items()
            for shape in _shapes(config, part, units, *_seconds(config, model, people))
        ]
        quick = [shape for shape in every if shape.seconds <= seconds * _LONGEST_TRIAL]
        if not quick:
            times = min(shape.seconds for shape in every) / (seconds * _LONGEST_TRIAL)
            raise InputError(
                "--seconds: leaves no time for a search. "
                f"Give at least {math.ceil(2 * times)} times as much."
            )
        # At one ε, a larger batch or more steps at a rate to suit them rarely do worse.
        shapes = [a for a in quick if not any(b != a and b.covers(a) for b in quick)]
        trials, parts = {}, {shape.part for shape in shapes}
        for shape in shapes:
            alike = [other.seconds for other in shapes if other.part == shape.part]
            trials[shape] = min(seconds / len(parts) / sum(alike), _MOST_TRIALS / len(alike))
        return cls(trials)

    @property
    def mean(self) -> float:
        """The number of trials, on average."""
        return sum(self.trials.values())

    def draw(self, generator: random.Random) -> Trial:
        """Return a trial, independent of all others."""
        (shape,) = generator.choices(list(self.trials), list(self.trials.values()))
        # The rate and clip of a head are known closely. Those of a whole network are not.
        reach, adamw = (1.4, 0) if shape.part == "head" else (3, 0.25)
        rate, clip = (reach ** generator.uniform(-1, 1) for _ in range(2))
        return Trial(shape, "adamw" if generator.random() < adamw else "sgd", rate, clip)


def _shapes(
    config: Config, part: Part, units: Sequence[int], a_unit: float, a_step: float
) -> Iterator[Shape]:
    most = max(units)
    sizes = {min(max(math.ceil(most / n), _SMALLEST_BATCH), most) for n in _BATCHES_AN_EPOCH}
    for steps, size in product(_STEPS, sorted(sizes)):
        rounds = min(steps, 10)
        seconds = steps * config.clients.cohort_size * (a_step + size * a_unit)
        yield Shape(part, size, rounds, steps // rounds, seconds)


def _seconds(config: Config, model: Model, people: bool) -> tuple[float, float]:
    """Time a record's or a person's gradient on made-up text, and estimate the rest of a step."""
    text = " ".join(record.text for record in generate_messages(64, seed=0))
    ids = model.cut(model.encode(text), max(config.data.max_tokens // 2, model.min_length))
    count = 1024 if model.head_only and not people else _PROBE
    batch = [Example(ids, label=0)] * count
    copy = clone(model, share=True, device=model.network.device)
    parameters = list(copy.trainable(config.clients.frozen).values())
    copy.network.requires_grad_(False).train()
    for parameter in parameters:
        parameter.requires_grad_()
    with torch.enable_grad():
        for _ in range(2):  # the first has things to set up
            start = time.perf_counter()
            if people:
                clipped_person_sum(copy, parameters, [batch[:_OF_A_PERSON]] * count, clip=1)
            else:
                clipped_gradient_sum(copy, parameters, batch, clip=1)
    noise = sum(parameter.numel() for parameter in parameters) / _NOISE_A_SECOND
    return (time.perf_counter() - start) / count, noise + 0.002
