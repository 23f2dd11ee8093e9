"""Many clients: from 20 to 200 on the `local` engine, or 1,000 on Ray."""

import argparse
import multiprocessing
import resource
import time
from tempfile import TemporaryDirectory

import fedsim


def measure(clients: int) -> tuple[float, float, int]:
    """Return the seconds of the one round and of the whole run, and the process's peak memory."""
    config = {
        "rounds": 1,
        "data": {"max_records": 2000},  # a full batch for every client
        "clients": {"count": clients},
        "attacks": [],
        "eavesdrop": {"keep": "none"},
    }
    run, marks = fedsim.run, [time.perf_counter()]
    with TemporaryDirectory() as out:
        run(config, out=out, on_round=lambda *_: marks.append(time.perf_counter()))
    whole = time.perf_counter() - marks[0]
    return marks[2] - marks[1], whole, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def locally() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        few, many = pool.map(measure, (20, 200), chunksize=1)
    for index, part in enumerate(("The round", "The whole run")):
        ratio = many[index] / few[index]
        print(f"{part}: {few[index]:.1f} s to {many[index]:.1f} s, {ratio:.1f} times")
    print(f"Peak memory: {many[2] / few[2]:.2f} times")


def on_ray() -> None:
    config = {
        "engine": "ray",
        "data": {"max_records": 8200},
        "clients": {"count": 1000, "fraction": 0.05},
        "attacks": ["embedding_tokens"],
        "eavesdrop": {"keep": "none"},
    }
    start = time.perf_counter()
    with TemporaryDirectory() as out:
        run = fedsim.run(config, out=out)
        for log in run.server.rounds()[1:]:
            print(f"Round {log.round}: {len(log.contributors)} clients, {log.seconds:.0f} s")
        print(f"{run.manifest.status} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true")
    (on_ray if parser.parse_args().ray else locally)()
