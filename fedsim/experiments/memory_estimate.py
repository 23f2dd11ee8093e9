"""Estimating a run's peak memory, to warn before it starts."""

import logging
from contextlib import suppress
from pathlib import Path

import psutil

from fedsim.core.config.schema import Config
from fedsim.data.dataset import Dataset
from fedsim.defenses.dp.clipping import EXAMPLES_AT_ONCE
from fedsim.defenses.dp.dp_sgd import DpSgd
from fedsim.federation.defense_stack import Defenses
from fedsim.models.model import Model

_log = logging.getLogger("fedsim")
_PROCESS = 0.75e9  # Python, torch and transformers


def estimate(
    config: Config, model: Model, dataset: Dataset, defenses: Defenses, known: int = 0
) -> dict[str, float]:
    """Return the bytes that each part needs, keyed by the advice that would shrink it.

    The factors are fitted to runs on the CPU; `benchmarks/memory.py` checks them. `known`
    counts the honest updates that adversaries work out.
    """
    clients, shape = config.clients, model.network.config.get_text_config()
    weights = 4 * sum(p.numel() for p in model.network.parameters())
    update = 4 * sum(p.numel() for p in model.trainable(clients.frozen).values())
    examples = [example for shard in dataset.shards for example in shard.examples]
    batch = min(clients.batch_size, max(len(shard.examples) for shard in dataset.shards))
    if model.head_only or isinstance(defenses.trainer, DpSgd):  # both take a batch in parts
        batch = min(batch, EXAMPLES_AT_ONCE)
    outputs = len(model.parameter(model.adapter.head)) * (model.task == "causal_lm")
    token = 4 * (3 * outputs + 34 * shape.num_hidden_layers * shape.hidden_size)
    step = batch * max(len(example.ids) for example in examples) * token

    held = config.strategy.name != "fedavg" or bool(defenses.protocol)
    processes = {"local": 0, "remote": 1, "ray": 1 + (psutil.cpu_count() or 1)}
    others = processes.get(config.engine, 1 + clients.count)
    tested = sum(len(candidate.ids) for candidate in dataset.candidates)
    tested *= any(attack.name == "membership_update" for attack in config.attacks)
    copies = 4 + 2 * (clients.optimizer == "adamw") + 2 * bool(config.attacks)
    return {
        "choose a smaller model.name": _PROCESS + 7 * weights + copies * update,
        "lower clients.batch_size or data.max_tokens": step * max(1, others - 1),
        "lower clients.count or clients.fraction": held * 2 * clients.cohort_size * update,
        "let the adversaries know less": 3 * known * update,
        "use engine: local": others * (_PROCESS + 3 * weights + 2 * update),
        "lower data.candidates": tested * 4 * 5 * shape.hidden_size,
    }


def warn_if_short_of_memory(
    config: Config, model: Model, dataset: Dataset, defenses: Defenses, known: int = 0
) -> float:
    """Return the bytes that a run needs. If it may not fit, warn and name the setting to change."""
    parts, room = estimate(config, model, dataset, defenses, known), available()
    if (needed := sum(parts.values())) > room:
        _log.warning(
            "This run needs about %.1f GB of memory, and %.1f GB is free. If it fails, %s.",
            *(needed / 1e9, room / 1e9, max(parts, key=parts.__getitem__)),
        )
    return needed


def available() -> float:
    """Return the bytes that this process could grow to, within any container's limit."""
    room = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    with suppress(OSError, ValueError):  # not Linux, or no limit
        room = min(room, int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return room
