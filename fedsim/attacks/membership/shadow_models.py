"""Shadow models: the run's training, repeated on random halves of the candidates."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedsim.attacks.base import ModelAttack, Published
from fedsim.attacks.membership.signals import Signals, measure
from fedsim.core.errors import NotApplicable
from fedsim.core.update import fingerprint, write_arrays

_log = logging.getLogger("fedsim")


class Shadow(NamedTuple):
    """Which candidates a shadow model had, and how it predicts all of them."""

    inside: NDArray[np.bool_]
    signals: Signals


class WithShadows(ModelAttack):
    """The options and the models that the attacks with shadows share."""

    tests_membership = True
    every_round = False

    models: int = Field(4, ge=2, multiple_of=2)
    """Shadow models. Each takes as long to train as the run did."""
    cache: Path | None = None
    """A folder in which several runs share their shadows. Unset: the run's own."""

    def shadows(self, published: Published) -> list[Shadow]:
        """Return the shadows, training those that are not cached. Each candidate is in half."""
        if published.recipe is None:
            raise NotApplicable("it needs the settings of a run to train shadow models")
        start = fingerprint(published.initial.weights())
        key = hashlib.sha256(repr((published.recipe.key, start, published.candidates)).encode())
        names = [f"{key.hexdigest()[:24]}-{index}.safetensors" for index in range(self.models)]
        for index, name in enumerate(names):
            if name not in published.memo:
                published.memo[name] = self._shadow(published, index, name)
        return [published.memo[name] for name in names]

    def _shadow(self, published: Published, index: int, name: str) -> Shadow:
        assert published.recipe
        candidates, folder = published.candidates, self.cache or published.cache
        pair, side = divmod(index, 2)
        inside = np.random.default_rng(pair).permutation(len(candidates)) % 2 == side
        if folder:
            with suppress(OSError, SafetensorError, TypeError):  # missing or damaged
                return Shadow(inside, Signals(**load_file(folder / name)))
        _log.info(" Training shadow model %d of %d", index + 1, self.models)
        model = published.recipe.train([candidates[row] for row in np.flatnonzero(inside)], index)
        signals = measure(model, candidates)
        if not np.isfinite(signals.log_p[:, 0]).all():
            raise NotApplicable("a shadow model diverged")
        if folder:
            try:
                write_arrays(folder / name, signals._asdict())
            except OSError as error:
                _log.warning(" %s: %s. The shadow model is not cached.", folder, error.strerror)
        return Shadow(inside, signals)


def standardized(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Give each column mean 0 and variance 1, so that a shadow need not fit exactly as hard."""
    return (values - values.mean(0)) / (values.std(0) + 1e-12)
