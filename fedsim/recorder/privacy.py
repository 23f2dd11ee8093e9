"""What Opacus really did in a turn, step by step. Its own accountant believes what it is told."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

_GHOST = "DPOptimizerFastGradientClipping"
# Others adapt their clip to the data or share the noise among processes, which is not accounted.
_ACCOUNTED = ("DPOptimizer", "DPPerLayerOptimizer", _GHOST)
_UNSEEDED = torch.Generator().initial_seed()  # every new generator's
_SMALL = 2**16


class Draw(NamedTuple):
    """A Poisson batch, and the pass over the data that it belongs to."""

    size: int
    rate: float
    guessable: bool
    epoch: object


draws: deque[Draw] = deque(maxlen=4096)
"""Those that no step has used yet."""
accountants = WeakKeyDictionary[Any, Any]()
"""Opacus's own, by the optimizer that it counts for."""


def is_guessable(generator: Any) -> bool:
    """Whether a generator's numbers follow from a seed that someone chose."""
    high, low = divmod(seed := generator.initial_seed(), 2**32)  # a CPU uses the low half alone
    return not high or low < _SMALL or seed == _UNSEEDED


class Noise(NamedTuple):
    """Noise that Opacus's optimizer is about to add, and a hash of its generator's state."""

    optimizer: Any
    guessable: bool
    state: str

    @classmethod
    def of(cls, optimizer: Any) -> Noise:
        """Look at the generator that it will draw from."""
        if optimizer.secure_mode and optimizer.generator:  # the system's own randomness
            return cls(optimizer, False, "")
        device, usual = optimizer.params[0].device, torch.default_generator
        if device.type == "cuda":
            usual = torch.cuda.default_generators[device.index]
        generator = optimizer.generator or usual
        state = hashlib.sha256(generator.get_state().numpy().data).hexdigest()[:16]
        return cls(optimizer, is_guessable(generator), state)


class Ledger:
    """Pairs each optimizer step with the noise that was added and the batch that was drawn.

    Attributes:
        rows: Those trained on since the last step.
        charges: The number of steps, by noise multiplier and sample rate.
        flaws: Why the charges do not bound the update, in the names of `fedsim.core.privacy.Flaw`.
    """

    def __init__(self) -> None:
        self.rows = self.expected_batch_size = 0
        self.charges, self.flaws = Counter[tuple[float, float]](), set[str]()
        self._covered: set[int] = set()
        self._facts: dict[str, Any] = {}

    def charge(self, stepping: Any, noise: Noise | None, *, mixed: bool, ghost: bool) -> None:
        """Note a step of the optimizer that Opacus's wraps, or of any other.

        `mixed` is whether its loss mixed records, and `ghost` whether Opacus's loss clipped them.
        """
        rows, self.rows = self.rows, 0
        noisy: Any = noise and noise.optimizer
        if not (noise and noisy.original_optimizer is stepping and noisy.noise_multiplier > 0):
            self.flaws.add("update_without_noise")
            return
        passed = []  # a loader draws ahead, and an app may leave an epoch early
        while draws and draws[0].size != rows:
            passed.append(draws.popleft())
        draw = draws.popleft() if draws else None
        kind, rate = type(noisy).__name__, draw.rate if draw else 1.0
        adaptive = hasattr(noisy, "_adjusted_noise_multiplier")
        flaws = {
            "update_without_noise": kind == _GHOST and not ghost,
            "mechanism_not_accounted": kind not in _ACCOUNTED or adaptive,
            "not_poisson_sampled": not draw or any(each.epoch is draw.epoch for each in passed),
            "loss_mixes_records": mixed,
            "epsilon_simulated": noise.guessable or (draw and draw.guessable),
        }
        self.flaws.update(flaw for flaw, applies in flaws.items() if applies)
        self._facts.setdefault("noise_state", noise.state)
        self.charges[float(noisy.noise_multiplier), float(rate)] += 1
        self._covered.update(map(id, noisy.params))
        self.expected_batch_size = round(noisy.expected_batch_size or 0)
        self._facts["clip"] = float(noisy.max_grad_norm)
        if (accountant := accountants.get(noisy)) is not None:
            self._facts["steps_in_accountant"] = sum(steps for *_, steps in accountant.history)

    def covers(self, parameter: torch.Tensor) -> bool:
        """Whether a parameter was trained with noise."""
        return id(parameter) in self._covered

    def summary(self) -> dict[str, Any] | None:
        """Return what the accounting needs, or None if no step had noise."""
        charges = [
            {"noise_multiplier": noise, "sample_rate": rate, "steps": steps}
            for (noise, rate), steps in self.charges.items()
        ]
        return self._facts | {"charges": charges, "flaws": sorted(self.flaws)} if charges else None
