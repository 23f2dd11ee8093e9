"""DP-SGD (Abadi et al., 2016): sample, clip each example's gradient, add Gaussian noise."""

from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, model_validator

from fedsim.config import ClientsConfig, PublicConfig
from fedsim.defenses.accounting import calibrate_noise, guarantee
from fedsim.defenses.base import LocalTrainer
from fedsim.defenses.clipping import clipped_gradient_sum
from fedsim.defenses.randomness import Cryptographic, Randomness, Seeded
from fedsim.errors import RunError
from fedsim.ledger import Charge, Trained
from fedsim.seeds import derive_seed
from fedsim.training.job import Job

_DEFAULT_EPSILON = 8.0


class DpSgd(LocalTrainer):
    """Train with differential privacy for each record, accounted over all of a client's rounds."""

    epsilon: PositiveFloat | None = None
    """Each client's budget for the whole run; 8 if `noise_multiplier` is unset too."""
    noise_multiplier: PositiveFloat | None = None
    """The noise's standard deviation over `clip`, in place of `epsilon`."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The δ at which ε is given."""
    clip: PositiveFloat = 1.0
    """The largest L2 norm of one record's gradient."""
    noise: Literal["seeded", "cryptographic"] = "seeded"
    """`seeded` repeats with the seed; `cryptographic` is unpredictable."""

    @model_validator(mode="after")
    def _one_level(self) -> Self:
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("'epsilon' and 'noise_multiplier' both set the noise; set one to null")
        return self

    @property
    def budget(self) -> float | None:
        """The ε that no client may pass, unless the noise is given instead."""
        return None if self.noise_multiplier else self.epsilon or _DEFAULT_EPSILON

    def check_client(self, config: PublicConfig, *, records: int) -> None:
        self._charge(config.clients, rounds=config.rounds, records=records)

    def claim(self, config: PublicConfig) -> str:
        source = {
            "seeded": "Sampling and noise are seeded, so ε holds only against someone who cannot "
            "guess the seed. Real use needs noise: cryptographic.",
            "cryptographic": "Sampling and noise come from a cryptographic generator.",
        }
        return (
            f"All of a client's updates together are (ε, {self.delta:g})-differentially private "
            "for adding or removing one of its records, against the server and everyone else. "
            "The client's number of records is taken as public. A secret that is repeated in "
            f"several records is protected less. {source[self.noise]}"
        )

    def train(self, job: Job) -> Trained:
        records = len(job.examples)
        charge = self._charge(job.settings, rounds=job.rounds, records=records)
        if self.budget is not None and len(job.history) >= job.rounds:
            raise RunError(f"its privacy budget of ε = {self.budget:g} is spent")

        parameters, optimizer = job.parameters, job.optimizer()
        used: set[int] = set()
        for step in job.steps:
            draws = self._randomness(job, step)
            batch = np.flatnonzero(draws.uniform(records) < charge.sample_rate).tolist()
            examples = [job.examples[index] for index in batch]
            sums = clipped_gradient_sum(job.model, parameters, examples, clip=self.clip)
            for parameter, total in zip(parameters, sums, strict=True):
                noise = torch.from_numpy(draws.normal(total.numel())).view_as(total)
                total.add_(noise.to(total.device), alpha=charge.noise_multiplier * self.clip)
                # By the expected size, since the real one is private.
                parameter.grad = total.div_(charge.sample_rate * records)
            optimizer.step()
            optimizer.zero_grad()
            used.update(batch)

        earlier = [entry.charge for entry in job.history if entry.charge]
        spent = guarantee([*earlier, charge], delta=self.delta)
        return Trained(used=tuple(sorted(used)), charge=charge, guarantee=spent)

    def _charge(self, settings: ClientsConfig, *, rounds: int, records: int) -> Charge:
        """Return one round's cost. The budget must last if the client is sampled every round."""
        rate = min(1.0, settings.batch_size / records)
        noise = self.noise_multiplier or calibrate_noise(
            epsilon=self.budget,
            delta=self.delta,
            sample_rate=rate,
            steps=rounds * settings.local_steps,
        )
        return Charge(sample_rate=rate, noise_multiplier=noise, steps=settings.local_steps)

    def _randomness(self, job: Job, step: int) -> Randomness:
        if self.noise == "cryptographic":
            return Cryptographic()
        return Seeded(derive_seed(job.seed, "dp_sgd", step))
