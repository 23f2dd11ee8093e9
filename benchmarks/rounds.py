"""A round on `local`: against the training alone, against Flower's simulation, and among many."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import fedsim
from fedsim.experiments.prepare import prepare
from fedsim.federation.engines.flower.processes import launching, private_ray
from fedsim.models.load import clone

ROUNDS, CLIENTS, BATCH, HELD_OUT = 5, 50, 8, 48


def config(clients: int, cohort: int, rounds: int = ROUNDS) -> dict[str, Any]:
    records = BATCH * clients + HELD_OUT  # one batch for each client
    return {
        "rounds": rounds,
        "data": {"max_records": records, "held_out": HELD_OUT / records},
        "clients": {"count": clients, "fraction": cohort / clients, "batch_size": BATCH},
        "attacks": [],
        "eavesdrop": {"keep": "none"},
    }


def rounds_of(settings: dict[str, Any], between: Callable[[], None] = lambda: None) -> list[float]:
    """Return each round's wall time, with its checkpoint, its evaluation and its scoring."""
    marks: list[tuple[float, float]] = []

    def on_round(*_: object) -> None:
        end = time.perf_counter()
        between()
        marks.append((end, time.perf_counter()))

    with TemporaryDirectory() as out:
        fedsim.run(settings, out=out, on_round=on_round)
    return [end - start for (_, start), (end, _) in pairwise(marks)]


def against_bare_loop() -> None:
    """The two take turns, so that a change in the machine's load meets both."""
    plan = prepare(fedsim.load_config(settings := config(CLIENTS, CLIENTS)))
    model, bare = clone(plan.model), []
    model.network.train().requires_grad_()

    def loop() -> None:
        start = time.perf_counter()
        for shard in plan.dataset.shards:
            losses, counts = model.losses(shard.examples)
            (losses.sum() / counts.sum()).backward()
            model.network.zero_grad()
        bare.append(time.perf_counter() - start)

    ours, theirs = median(rounds_of(settings, loop)), median(bare)
    print(f"A round: {ours:.2f} s. Its passes alone: {theirs:.2f} s. Ratio: {ours / theirs:.2f}")


def against_flower() -> None:
    ours = median(rounds_of(config(CLIENTS, CLIENTS)))
    with TemporaryDirectory() as folder, launching(Path(folder)) as launcher:
        program = sys.executable, Path(__file__).with_name("stock_fedavg.py")
        times = Path(folder, "seconds")
        launcher.start("flower", *program, times, variables=private_ray(launcher.scratch)).wait()
        if not times.exists():
            sys.exit(launcher.log("flower").read_text())
        theirs = median(map(float, times.read_text().split()[1:]))  # the first starts Ray's actors
    print(f"A round: {ours:.2f} s. On Flower: {theirs:.2f} s. Ratio: {theirs / ours:.2f}")


def among(clients: int) -> tuple[float, float]:
    seconds = median(rounds_of(config(clients, 100, rounds=3)))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def among_many() -> None:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        few, many = pool.map(among, (1_000, 10_000))
    for name, one, other in zip(("A round, s", "Peak memory, GB"), few, many, strict=True):
        print(f"{name}: {one:.2f} among 1,000, {other:.2f} among 10,000. Ratio: {other / one:.2f}")


if __name__ == "__main__":
    parts = {"bare": against_bare_loop, "flower": against_flower, "many": among_many}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
