"""Ordinary minibatch training."""

from fedsim.core.client_log import Trained
from fedsim.models.training.job import Job


def train_minibatches(job: Job) -> Trained:
    """Take the round's steps on the mean loss of each batch."""
    optimizer = job.optimizer()
    used: set[int] = set()
    for step in job.steps:
        batch = [index for index in job.batch(step) if job.examples[index].ids]
        losses, counts = job.model.losses([job.examples[index] for index in batch])
        (losses.sum() / counts.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        used.update(batch)
    return Trained(used=tuple(sorted(used)))
