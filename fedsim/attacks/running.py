"""Choosing attacks by name, and running one without side effects."""

import random
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

from fedsim import plugins
from fedsim.attacks.base import Attack, NotApplicable, Observation
from fedsim.config import Choice
from fedsim.errors import RunError
from fedsim.guess import Finding, Guess, Target
from fedsim.validation import validate

AttackLike: TypeAlias = Attack | Choice | str | Mapping[str, Any]


def choose_attacks(attacks: Iterable[AttackLike]) -> dict[str, Attack]:
    """Return attacks by the name that their scores carry. Repeats get `#2` and so on."""
    chosen: dict[str, Attack] = {}
    for attack in attacks:
        if isinstance(attack, str):
            attack = Choice(name=attack)
        elif isinstance(attack, Mapping):
            attack = validate(Choice, attack, under="attacks")
        if isinstance(attack, Choice):
            name = plugins.short_name(attack.name)
            attack = plugins.create("attacks", attack.name, attack.options, Attack)
        else:
            name = type(attack).__name__
        earlier = sum(label.partition("#")[0] == name for label in chosen)
        chosen[f"{name}#{earlier + 1}" if earlier else name] = attack
    return chosen


def attempt(
    name: str,
    attack: Attack,
    observation: Observation,
    *,
    server_round: int,
    target: Target,
    masked: bool = False,
) -> Finding:
    """Run an attack. The same observation gives the same finding, in any process."""
    guess: Guess | None = None
    texts: tuple[str, ...] = ()
    skipped = ""
    start = time.process_time()
    try:
        with _own_random_state(), torch.no_grad():
            guess = attack.run(observation)
        if not isinstance(guess, Guess):
            raise TypeError(f"run() must return a Guess, not {type(guess).__name__}")
        texts = tuple(observation.model.decode([token]) for token in guess.tokens or ())
    except NotApplicable as reason:
        skipped = str(reason) or "it gave no reason"
    except Exception as error:
        raise RunError(f"The attack '{name}' failed. {type(error).__name__}: {error}") from error
    return Finding(
        round=server_round,
        attack=name,
        target=target,
        contributors=observation.contributors,
        masked=masked,
        guess=guess,
        token_texts=texts,
        skipped=skipped,
        granted=attack.granted,
        cpu_seconds=time.process_time() - start,
    )


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Seed the global generators for an attack, and hand them back to training untouched."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
