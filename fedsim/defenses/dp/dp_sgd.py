"""DP-SGD: sample records, clip each one's gradient, and add Gaussian noise to their sum.

Abadi, Chu, Goodfellow, McMahan, Mironov, Talwar and Zhang, "Deep Learning with Differential
Privacy", CCS 2016, https://arxiv.org/abs/1607.00133. Each client runs it on its own records and
accounts over all its rounds, with the accountants of `accounting.py` in place of the moments
accountant.
"""

import numpy as np
import torch
from pydantic import Field

from fedsim.core.client_log import Trained
from fedsim.core.config.schema import ClientsConfig, PublicConfig
from fedsim.core.errors import RunError
from fedsim.core.privacy import DpEvent, Guarantee, Protection
from fedsim.core.seeds import derive_seed
from fedsim.defenses.base import LocalTrainer
from fedsim.defenses.dp.accounting import guarantee
from fedsim.defenses.dp.clipping import clipped_gradient_sum
from fedsim.defenses.dp.options import NoiseSettings
from fedsim.models.training.job import Job

_NOISE_AT_ONCE = 1 << 18  # values; small enough to stay in the cache


class DpSgd(NoiseSettings, LocalTrainer):
    """Train with differential privacy for each record, accounted over all of a client's rounds."""

    display_name = "DP-SGD"

    clip: float = Field(1.0, ge=1e-10, le=1e10)  # or float32 would not hold the noise
    """The largest L2 norm of one record's gradient."""

    def check_client(self, config: PublicConfig, *, records: int) -> None:
        self.charge(config.clients, rounds=config.rounds, records=records)

    def claim(self, config: PublicConfig) -> str:
        return (
            f"All of a client's updates together are (ε, {self.delta:g})-differentially private "
            "for adding or removing one of its records, against the server and everyone else. "
            "The client's number of records is taken as public. A secret that is repeated in "
            "several records is protected less."
        )

    def protection(self, config: PublicConfig) -> Protection:
        return self.protects("record")

    def own_guarantee(self, config: PublicConfig, *, records: int) -> Guarantee:
        charge = self.charge(config.clients, rounds=config.rounds, records=records)
        steps = charge.steps * config.rounds
        return self.spend(charge.noise_multiplier, rate=charge.sample_rate, steps=steps)

    def train(self, job: Job) -> Trained:
        records = len(job.examples)
        charge = self.charge(job.settings, rounds=job.rounds, records=records)
        if self.budget is not None and len(job.history) >= job.rounds:
            raise RunError(f"its privacy budget of ε = {self.budget:g} is spent")

        parameters, optimizer = job.parameters, job.optimizer()
        used: set[int] = set()
        for step in job.steps:
            draws = self.randomness(derive_seed(job.seed, "dp_sgd", step))
            batch = np.flatnonzero(draws.uniform(records) < charge.sample_rate).tolist()
            examples = [job.examples[index] for index in batch]
            # As secret as the noise, and from a stream of its own.
            key = self.randomness(derive_seed(job.seed, "dp_sgd dropout", step)).key()
            sums = clipped_gradient_sum(
                job.model,
                parameters,
                examples,
                clip=self.clip,
                dropout_key=key,
                untrusted=job.untrusted,
            )
            for parameter, total in zip(parameters, sums, strict=True):
                for part in total.view(-1).split(_NOISE_AT_ONCE):
                    noise = torch.from_numpy(draws.normal(len(part))).to(part.device)
                    part.add_(noise, alpha=charge.noise_multiplier * self.clip)
                # By the expected size, since the real one is private.
                parameter.grad = total.div_(charge.sample_rate * records).to(parameter.dtype)
            optimizer.step()
            optimizer.zero_grad()
            used.update(batch)

        earlier = [entry.charge for entry in job.history if entry.charge]
        spent = guarantee([*earlier, charge], delta=self.delta)
        return Trained(used=tuple(sorted(used)), charge=charge, guarantee=spent)

    def charge(self, settings: ClientsConfig, *, rounds: int, records: int) -> DpEvent:
        """Return one round's cost. The budget must last if the client is sampled every round."""
        rate = min(1.0, settings.batch_size / records)
        noise = self.multiplier(rate=rate, steps=rounds * settings.local_steps)
        return DpEvent(sample_rate=rate, noise_multiplier=noise, steps=settings.local_steps)
