"""A config's adversaries, checked against the rest of it."""

from collections.abc import Sequence
from typing import Literal

from fedsim.attacks.poisoning.base import Adversary, create_adversary
from fedsim.core.config.schema import Config
from fedsim.core.errors import InputError, blaming
from fedsim.core.registry import short_name
from fedsim.models.model import Model


def require_among(
    key: str, named: Sequence[int] | None, noun: Literal["round", "client"], config: Config
) -> None:
    """Refuse rounds or clients that the run does not have."""
    last = config.rounds if noun == "round" else config.clients.count - 1
    if named and max(named) > last:
        raise InputError(f"{key}: names {noun} {max(named)}, but the last is {last}. Remove it.")


def choose_adversaries(config: Config) -> tuple[Adversary, ...]:
    """Return them, or raise `InputError` for clients and rounds that do not fit."""
    chosen, owners = tuple(map(create_adversary, config.adversaries)), dict[int, str]()
    for choice, adversary in zip(config.adversaries, chosen, strict=True):
        key = f"adversaries.{short_name(choice.name)}"
        require_among(f"{key}.clients", adversary.clients, "client", config)
        require_among(f"{key}.rounds", adversary.rounds, "round", config)
        for client in adversary.clients:
            if client in owners:
                raise InputError(
                    f"{key}.clients: client {client} already belongs to {owners[client]}. "
                    "Name each client once."
                )
            owners[client] = short_name(choice.name)
    return chosen


def check_adversaries(adversaries: tuple[Adversary, ...], config: Config, model: Model) -> None:
    """Let each adversary refuse the model or the settings."""
    for choice, adversary in zip(config.adversaries, adversaries, strict=True):
        with blaming(f"adversaries.{short_name(choice.name)}"):
            adversary.check(model, config.public())
