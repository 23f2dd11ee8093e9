"""Cheap defenses that people try. None of them gives a guarantee."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from fedsim.core.update import Arrays
from fedsim.defenses.base import Compression, Freezer, UpdateTransform
from fedsim.defenses.dp.options import NoiseSource


class TopK(UpdateTransform):
    """Send only each parameter's largest entries. No guarantee."""

    display_name = "Top-k pruning"

    keep: float = Field(0.1, gt=0, le=1)
    """The share of entries to keep."""

    def transform(self, update: Arrays, generator: np.random.Generator) -> Arrays:
        return {name: self._prune(array) for name, array in update.items()}

    def compressed_size(self, before: Compression) -> Compression:
        return before._replace(share=min(before.share, self.keep))

    def _prune(self, array: NDArray[np.float32]) -> NDArray[np.float32]:
        dropped = array.size - max(1, round(self.keep * array.size))
        pruned = array.flatten()
        pruned[np.abs(pruned).argpartition(dropped)[:dropped]] = 0
        return pruned.reshape(array.shape)


class Quantize(UpdateTransform):
    """Round each parameter's entries to a few evenly spaced levels. No guarantee."""

    display_name = "Quantization"

    bits: int = Field(8, ge=1, le=24)
    """Bits for each entry. One keeps only the sign."""

    def transform(self, update: Arrays, generator: np.random.Generator) -> Arrays:
        return {name: self._round(array) for name, array in update.items()}

    def compressed_size(self, before: Compression) -> Compression:
        return before._replace(bits=min(before.bits, self.bits))

    def _round(self, array: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.bits == 1:
            return np.sign(array) * np.abs(array).mean()
        step = np.abs(array).max() / np.float32(2 ** (self.bits - 1) - 1)
        return np.rint(array / step) * step if step else array


class GaussianNoise(NoiseSource, UpdateTransform):
    """Add noise without clipping. No guarantee, since nothing bounds a record's effect."""

    display_name = "Unclipped noise"

    std: PositiveFloat = 1e-4
    """The noise's standard deviation in each entry of Δθ."""

    def transform(self, update: Arrays, generator: np.random.Generator) -> Arrays:
        draws = self.randomness(int.from_bytes(generator.bytes(32)))
        return {
            name: array + self.std * draws.normal(array.size).reshape(array.shape)
            for name, array in update.items()
        }


class FrozenEmbeddings(Freezer):
    """Leave the embeddings untrained, so that their rows show no tokens. No guarantee."""

    display_name = "Frozen embeddings"
    frozen = ("embeddings",)
