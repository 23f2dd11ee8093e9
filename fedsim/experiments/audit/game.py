"""One trial: a fresh client, with or without the canary, answers two rounds.

The auditor plays the server and picks the weights. They make the canary's gradient far longer than
the clip, and point it another way in each round, so that noise used twice cancels. The client has
other records too, and trains with the configured dropout. The auditor knows the client's seed and
all its records, so only what the defense itself draws can hide the canary.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fedsim.core.client_log import ClientLog
from fedsim.core.config.schema import ClientsConfig, ModelConfig, PublicConfig
from fedsim.core.seeds import derive_seed
from fedsim.core.update import Arrays, flatten
from fedsim.data.dataset import Shard
from fedsim.defenses.dp.dp_sgd import DpSgd
from fedsim.defenses.dp.noise import Randomness
from fedsim.federation.client.client import Client
from fedsim.federation.defense_stack import Defenses
from fedsim.models import tiny
from fedsim.models.load import quiet
from fedsim.models.model import Example, Model

ROUNDS = 2
_TIMES_THE_CLIP = 100
_CANARY = Example((3, 1, 4, 1, 5, 9), label=1, person=0)
_RECORDS_OF_A_PERSON = 6  # all alike, so that clipping each alone lets six times the clip through
# Longer than the canary, so that a batch sorted by length gives each another row without it.
_OTHERS = tuple(Example(tuple((3 * n + k * k) % 15 for k in range(7)), n % 2) for n in range(7))
_KNOWN_SEED = 0
_FAINT_NOISE = 1e-4


class Game:
    """Plays on a miniature GPT-2, since a trainer's guarantee must hold for any model."""

    def __init__(self, trainer: DpSgd, settings: ModelConfig) -> None:
        """`trainer` has the noise multiplier to test."""
        self._trainer, self._model = trainer, _miniature(settings)
        generator = np.random.default_rng(0)
        self._weights = [self._trap(generator, trainer.clip) for _ in range(ROUNDS)]
        # All that the canary changes, by the client's own code: its gradient, and any side effect.
        quiet_trainer = trainer.model_copy(
            update={"noise_multiplier": _FAINT_NOISE, "noise": "seeded"}
        )
        without, with_it = (self._sums(quiet_trainer, canary=c, seed=0) for c in (False, True))
        effects = with_it - without
        self._directions = effects / np.linalg.norm(effects, axis=1, keepdims=True)

    def play(self, *, canary: bool, seed: int) -> NDArray[np.float64]:
        """Return each round's update along each round's effect of the canary."""
        return (self._sums(self._trainer, canary=canary, seed=seed) @ self._directions.T).ravel()

    def _sums(self, trainer: DpSgd, *, canary: bool, seed: int) -> NDArray[np.float64]:
        """Return each round's update. `seed` stands for the defense's secret."""
        planted = (_CANARY,) * (_RECORDS_OF_A_PERSON if trainer.unit == "person" else 1)
        records = (*planted, *_OTHERS) if canary else _OTHERS
        # The number of units is public, so the rate undoes the division by it.
        units = len(trainer.units(records))
        clients = ClientsConfig(batch_size=units, lr=0.01 * units / trainer.clip)
        config = PublicConfig(rounds=ROUNDS, clients=clients)
        defenses = Defenses(_with_secret(trainer, seed), (), None, None, {}, {})
        with TemporaryDirectory() as disk:
            log = ClientLog(Path(disk))
            client = Client(config, defenses, self._model, Shard(records), _KNOWN_SEED, log)
            updates = [client.update(n + 1, weights) for n, weights in enumerate(self._weights)]
        return np.stack([flatten(update) for update in updates]).astype(np.float64)

    def _trap(self, generator: np.random.Generator, clip: float) -> Arrays:
        """Return random weights at which the canary's gradient is very long."""
        model, size = self._model, 0.0
        weights = {
            name: generator.standard_normal(array.shape, dtype=np.float32)
            for name, array in model.weights().items()
        }
        while size < _TIMES_THE_CLIP * clip:
            weights["transformer.ln_f.weight"] *= 2 if size else 10
            model.set_weights(weights)
            if model.task == "classification":  # the canary must be one that it gets wrong
                with torch.no_grad():
                    if model.predict([_CANARY])[0].argmax() == _CANARY.label:
                        weights[model.adapter.head] *= -1
                        model.set_weights(weights)
            names, parameters = zip(*model.network.named_parameters(), strict=True)
            with torch.enable_grad():
                losses, counts = model.losses([_CANARY])
                parts = torch.autograd.grad(losses[0] / counts[0], parameters)
            gradient = flatten({k: part.numpy() for k, part in zip(names, parts, strict=True)})
            size = float(np.linalg.norm(gradient.astype(np.float64)))
        return weights


def _with_secret(trainer: DpSgd, secret: int) -> DpSgd:
    """Return a copy whose own draws depend on `secret`, beside the seeds that it is given."""

    def randomness(seed: int) -> Randomness:
        return trainer.randomness(derive_seed(secret, seed))

    copy = trainer.model_copy()
    object.__setattr__(copy, "randomness", randomness)  # settings are frozen
    return copy


def _miniature(settings: ModelConfig) -> Model:
    config = tiny.architecture()
    config.update({"n_embd": 16, "n_inner": 16, "n_head": 1, "n_layer": 1, "n_positions": 8})
    config.update({"vocab_size": 16, "tie_word_embeddings": settings.tied is not False})
    config.update(dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), settings.any_dropout))
    config.update(dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 15))
    predicts = settings.task == "causal_lm"
    kind = AutoModelForCausalLM if predicts else AutoModelForSequenceClassification
    with quiet(), torch.random.fork_rng(devices=[]):
        return Model(kind.from_config(config).eval(), tiny.tokenizer())
