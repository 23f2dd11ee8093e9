"""One training with DP-SGD's own steps and FedAvg, and no messages, logs or attacks."""

import secrets
from collections.abc import Callable, Sequence

import numpy as np
import torch

from fedsim.core.config.schema import ClientsConfig
from fedsim.core.privacy import DpEvent
from fedsim.defenses.dp.dp_sgd import DpSgd
from fedsim.models.model import Example, Model
from fedsim.models.training.job import Job


def train(
    model: Model,
    shards: Sequence[Sequence[Example]],
    trainer: DpSgd,
    settings: ClientsConfig,
    *,
    rounds: int,
    charge: Callable[[int], DpEvent],
) -> None:
    """Train `model` in place. `charge` gives a round's steps for a client with so many units."""
    trainable = model.trainable(settings.frozen)
    for name, parameter in model.network.train().named_parameters():
        parameter.requires_grad_(name in trainable)
    weights, generator = model.weights(trainable), np.random.default_rng(0)
    for number in range(1, rounds + 1):
        cohort = generator.permutation(len(shards))[: settings.cohort_size]
        total = {name: np.zeros_like(array) for name, array in weights.items()}
        for examples in (shards[client] for client in cohort):
            model.set_weights(weights)
            job = Job(model, examples, settings, rounds, secrets.randbits(128), round=number)
            with torch.enable_grad():
                trainer.take_steps(job, charge(len(trainer.units(examples))))
            for name, array in model.weights(trainable).items():
                total[name] += array
        weights = {name: array / np.float32(len(cohort)) for name, array in total.items()}
    model.set_weights(weights)
