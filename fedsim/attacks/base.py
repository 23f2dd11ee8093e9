"""What an attack is given, and the classes that attacks derive from."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.core.config.schema import PublicConfig, Settings
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess
from fedsim.models.model import Example, Model


class Hints(Settings):
    """Training settings that a server hands out, and so knows. Any of them may be unknown."""

    batch_size: PositiveInt | None = None
    lr: PositiveFloat | None = None
    local_steps: PositiveInt | None = None
    dropout: float | None = Field(None, ge=0, lt=1)
    optimizer: str | None = None
    weight_decay: float | None = Field(None, ge=0)
    max_grad_norm: PositiveFloat | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    defenses: dict[str, dict[str, Any]] = {}

    @classmethod
    def from_config(cls, config: PublicConfig) -> Self:
        """Return the hints of a fedsim run."""
        clients, model = config.clients, config.model
        one_rate = clients.schedule == "constant" and not clients.warmup
        return cls(
            batch_size=clients.batch_size,
            lr=clients.lr if one_rate else None,
            local_steps=clients.local_steps,
            dropout=model.any_dropout,
            optimizer=clients.optimizer,
            weight_decay=clients.weight_decay,
            max_grad_norm=clients.max_grad_norm,
            dtype=model.dtype,
            defenses=config.defenses,
        )


@dataclass(frozen=True)
class Observation:
    """All that an attack sees. Attacks share it, so they must not change it.

    Attributes:
        model: The global model that the clients started from. It is on the CPU, unless the attack
            sets `follows_device`.
        update: Trained minus initial weights, by parameter name. Frozen ones may be absent.
        contributors: The clients whose training the update holds: several for a secure sum.
        hints: The public training settings.
        candidates: Records to test, shuffled and unlabelled. Only membership attacks get them.
        memo: Scratch space that lasts while the global weights stay the same.
        from_strategy: What a strategy that crafted the weights says about them, in its attribute
            `for_attacks`.
    """

    model: Model
    update: Mapping[str, Tensor]
    contributors: tuple[int, ...] = (0,)
    hints: Hints = field(default_factory=Hints)
    candidates: tuple[Example, ...] = ()
    memo: dict[Hashable, Any] = field(default_factory=dict)
    from_strategy: Mapping[str, Any] = field(default_factory=dict)

    def require(self, name: str, *, part: str) -> Tensor:
        """Return one parameter's update, or raise `NotApplicable` if `part` is frozen."""
        if name not in self.update:
            raise NotApplicable(f"{part} is frozen, or missing from the update")
        return self.update[name]


class BaseAttack(Settings):
    """What an attack declares, whether it reads an update or the model. Fields are its options."""

    granted: ClassVar[tuple[str, ...]] = ()
    """Anything that it uses beyond the observation, in words. Printed beside its scores."""
    tests_membership: ClassVar[bool] = False
    """Whether it is given the candidates, and answers with `evidence` for each."""
    follows_device: ClassVar[bool] = False
    """Whether it can run on a GPU. Its model, its update and every new tensor are then there."""


class Attack(BaseAttack):
    """Turns an observation into a guess. A subclass's fields are its options."""

    @abstractmethod
    def run(self, observation: Observation) -> Guess:
        """Attack one update. Gradients are off unless the attack turns them on."""


@dataclass(frozen=True)
class ShadowTrainer:
    """The run's public training settings, as something that an attacker can carry out.

    Attributes:
        key: The same for two recipes only if they train alike.
        train: Returns the initial model after all rounds on these records, with this seed.
    """

    key: str
    train: Callable[[Sequence[Example], int], Model]


@dataclass(frozen=True)
class Published:
    """All that an attack on the model sees. Attacks share it, so they must not change it.

    Attributes:
        model: The global model after a round.
        initial: The model before the first round.
        round: That round.
        candidates: Records to test, shuffled and unlabelled. Only membership attacks get them.
        prefixes: The words before each canary's secret, shuffled, if it sets `reads_prefixes`.
        recipe: How to train a shadow model.
        cache: A folder for results that are worth keeping.
        memo: Scratch space that lasts for the run.
    """

    model: Model
    initial: Model
    round: int = 1
    candidates: tuple[Example, ...] = ()
    prefixes: tuple[str, ...] = ()
    recipe: ShadowTrainer | None = None
    cache: Path | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict)


class ModelAttack(BaseAttack):
    """Attacks the global model, which no secure aggregation hides."""

    every_round: ClassVar[bool] = True
    """Whether it runs after each attacked round, or only after the last."""
    reads_prefixes: ClassVar[bool] = False
    """Whether it is given the canaries' prefixes, which is then printed beside its scores."""

    @abstractmethod
    def inspect(self, published: Published) -> Guess:
        """Attack the model. Gradients are off unless the attack turns them on."""
